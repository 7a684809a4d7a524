"""Figures of a trial in MiniGrid, on the map that the agent's own views add up to."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Int
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import NullFormatter, ScalarFormatter

from beliefrl.envs.host.family import POSES
from beliefrl.evaluation.scoring import EXAMPLES
from beliefrl.reporting.drawing import WIDTH, Picture, colour
from beliefrl.reporting.source import RunData

Cells = dict[tuple[int, int], tuple[int, int]]
"""(object, colour) by (column, row), in MiniGrid's codes."""
_HEADINGS = np.array([(1, 0), (0, 1), (-1, 0), (0, -1)])
_COLOURS = ("#d62728", "#2ca02c", "#1f4fd6", "#7f3c8d", "#d9b400", "#8c8c8c")
_UNSEEN, _EMPTY = 0, 1
_FILLS = {2: "#4d4d4d", 8: "#9fe09f", 9: "#ff9147"}
_MARKERS = {4: "s", 5: "P", 6: "o", 7: "D"}
_MOST_EPISODES = 6


def section(run: RunData) -> Iterator[Picture]:
    if POSES not in run.examples.info:
        return
    row, trials = EXAMPLES.index("typical"), run.examples
    length, shape = int(trials.valid[row].sum()), run.record.spec.observation_space["shape"]
    poses = np.asarray(trials.info[POSES][row, :length], int)
    sides = (trials.steps.observation, trials.steps.next_observation)
    views = np.stack([x[row, :length] for x in sides], axis=1).reshape(-1, *shape).astype(int)
    cells = seen_cells(views, poses.reshape(-1, 3))
    ends = np.flatnonzero(trials.steps.episode_end[row]) + 1
    episodes = np.split(np.arange(length), ends[:-1])[:_MOST_EPISODES]
    paths = [np.vstack([poses[times[0], 0], poses[times, 1]]) for times in episodes]
    returns = [float(trials.steps.reward[row, times].sum()) for times in episodes]
    yield _paths(cells, paths, returns)
    yield _visits(cells, paths)


def seen_cells(views: Int[np.ndarray, "n across ahead 3"], poses: Int[np.ndarray, "n 3"]) -> Cells:
    """Each cell as it was first seen. The agent's own shows what it carries, so it is left out."""
    side = views.shape[1]
    cells: Cells = {}
    for view, (x, y, direction) in zip(views, poses, strict=True):
        ahead, right = _HEADINGS[direction], _HEADINGS[(direction + 1) % 4]
        for i, j in np.argwhere(view[..., 0] != _UNSEEN):
            column, row = (x, y) + ahead * (side - 1 - j) + right * (i - side // 2)
            if (column, row) != (x, y):
                cells.setdefault((int(column), int(row)), (int(view[i, j, 0]), int(view[i, j, 1])))
    return {(int(x), int(y)): (_EMPTY, 0) for x, y, _ in poses} | cells


def _paths(cells: Cells, paths: list[np.ndarray], returns: list[float]) -> Picture:
    figure, panels = _panels(cells, len(paths))
    for number, (axes, path, total) in enumerate(zip(panels, paths, returns, strict=True), 1):
        axes.plot(*path[:, :2].T, color=colour(0), linewidth=2, zorder=3)
        axes.plot(*path[0, :2], ">v<^"[path[0, 2]], color=colour(0), markersize=9, zorder=4)
        axes.plot(*path[-1, :2], "x", color="black", markersize=8, markeredgewidth=2, zorder=4)
        axes.set_title(f"Episode {number}: {len(path) - 1} steps, return {total:.2f}")
    caption = (
        "A trial with a typical return, from the arrow to the cross. The map has only what the "
        "agent saw in it, as first seen: squares are doors, plus signs keys, circles balls and "
        "diamonds boxes; green is the goal, and orange lava."
    )
    return Picture("The episodes of a trial", caption, figure)


def _visits(cells: Cells, paths: list[np.ndarray]) -> Picture:
    figure, panels = _panels(cells, len(paths))
    counts = [Counter(map(tuple, path[:, :2].tolist())) for path in paths]
    scale = LogNorm(0.7, max(4, *(max(count.values()) for count in counts)))
    low, high = np.min([*cells], axis=0), np.max([*cells], axis=0)
    edges = [np.arange(start, stop + 2) - 0.5 for start, stop in zip(low, high, strict=True)]
    for number, (axes, count) in enumerate(zip(panels, counts, strict=True), 1):
        table = np.full(high - low + 1, np.nan)
        table[*(np.array([*count]) - low).T] = [*count.values()]
        mesh = axes.pcolormesh(*edges, table.T, cmap="Blues", norm=scale, zorder=1.5)
        axes.set_title(f"Episode {number}: {len(count)} cells")
    ticks = [x for x in 2 ** np.arange(12) if x in range(int(scale.vmax or 0) + 1)]
    bar = figure.colorbar(mesh, ax=panels, label="steps", ticks=ticks, format=ScalarFormatter())
    bar.ax.yaxis.set_minor_formatter(NullFormatter())
    caption = "Steps spent in each cell in that trial. A dark cell is where the agent was stuck."
    return Picture("Visits", caption, figure)


def _panels(cells: Cells, count: int) -> tuple[Figure, Any]:
    columns, rows = np.ptp([*cells], axis=0) + 1
    height = min(4, WIDTH / count * rows / columns)
    figure = Figure(figsize=(WIDTH, 0.5 + height), layout="constrained")
    panels = figure.subplots(1, count, squeeze=False)[0]
    for axes in panels:
        _draw(axes, cells)
    return figure, panels


def _draw(axes: Axes, cells: Cells) -> None:
    for (x, y), (kind, shade) in cells.items():
        fill = _FILLS.get(kind, "#f4f4f4")
        axes.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=fill, edgecolor="white"))
        if kind in _MARKERS:
            axes.plot(x, y, _MARKERS[kind], color=_COLOURS[shade], markersize=8, zorder=2)
    (left, top), (right, bottom) = np.min([*cells], axis=0), np.max([*cells], axis=0)
    axes.set(xlim=(left - 0.5, right + 0.5), ylim=(bottom + 0.5, top - 0.5), aspect="equal")
    axes.set_axis_off()
