"""A figure of what the agent and the baselines saw and did, step by step."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from beliefrl.controllers.baselines import AGENT, NO_ADAPTATION
from beliefrl.evaluation.findings import written
from beliefrl.reporting.drawing import WIDTH, Picture, colour, shared_legend

SHOWN = ("A typical trial", "The worst trial")
_WIDEST_TITLE = 64


def over_time(examples: list[dict[str, Any]], surprises: list[list[float]]) -> Picture:
    first = examples[0]["played"]
    names = [AGENT, *([x for x in [*first][1:] if x != NO_ADAPTATION] or [*first][1:])]
    rows = len(first[AGENT]["observations"]) + len(first[AGENT]["actions"]) + 2
    figure = Figure(figsize=(WIDTH, 0.9 + 1.05 * rows), layout="constrained")
    columns = figure.subplots(rows, len(examples), sharex="col", squeeze=False).T
    for title, example, surprise, panels in zip(SHOWN, examples, surprises, columns, strict=True):
        for index, name in enumerate(names):
            played = example["played"][name]
            series = [*played["observations"], *played["actions"], ("reward", played["rewards"])]
            for axes, (label, values) in zip(panels, series, strict=False):
                look: Any = {"color": colour(index), "lw": 1.1, "zorder": 9 - index, "label": name}
                axes.step(np.arange(len(values)), values, where="post", **look)
                axes.set_ylabel(textwrap.fill(label, 14))
        panels[-1].plot(np.arange(len(surprise)) + 1, surprise, color=colour(0), linewidth=1.1)
        panels[-1].axhline(1, color="0.3", linestyle="--", linewidth=1, label="alarm")
        panels[-1].set(ylabel="surprise", xlabel="step", ylim=(0, 1.1 * max(1, *surprise)))
        returns = ", ".join(f"{x} {example['played'][x]['return']:.4g}" for x in names)
        task = "" if example["task"] is None else written(example["task"])
        task = task[:_WIDEST_TITLE] + "…" * (len(task) > _WIDEST_TITLE)
        panels[0].set_title(f"{title}: {returns}\n{task}")
        mark_episodes(panels, example)
    figure.align_ylabels()
    shared_legend(figure)
    caption = (
        "Observations, actions and rewards in their own units, on the same task with the same "
        "seed. A family names them with observation_names and action_names."
    )
    return Picture("What it sees and does", caption, figure)


def mark_episodes(panels: Any, example: dict[str, Any]) -> None:
    ends = example["played"][AGENT]["episode_ends"]
    for axes in panels if len(ends) < 10 else ():
        for end in ends:
            axes.axvline(end, color="0.85", linewidth=1, zorder=0)
