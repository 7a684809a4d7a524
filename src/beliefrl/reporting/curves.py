"""Figures of returns and training metrics."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from beliefrl.controllers.baselines import NO_ADAPTATION
from beliefrl.envs.spec import References
from beliefrl.evaluation.results import read_evaluation, reference_name
from beliefrl.reporting.drawing import WIDTH, Picture, colour
from beliefrl.reporting.source import RunData

_DASHES: Any = {"oracle": ":", "random": "-.", "thompson": (0, (8, 3))}
_POINTS = 150


def returns(runs: Sequence[RunData]) -> Picture:
    """For runs on one environment."""
    figure = Figure(figsize=(WIDTH, 3.9), layout="constrained")
    curve, by_episode = figure.subplots(1, 2, width_ratios=(3, 2))
    references = runs[0].record.references
    if any(_references_of(run) != references for run in runs):
        references = {}
    episodes = np.arange(1, runs[0].record.spec.episodes_per_trial + 1)
    handles, labels = [], []
    for index, run in enumerate(runs):
        assert run.evaluation is not None
        _learning_curve(curve, run, colour(index))
        means = np.array(run.evaluation.episode_returns)
        margins = means - np.array(run.evaluation.episode_intervals)[:, 0]
        by_episode.errorbar(episodes, means, margins, fmt="o-", ms=4, color=colour(index))
        handles.append(Line2D([], [], color=colour(index), marker="o", ms=3))
        labels.append(run.name)
    for name, values in sorted(references.items(), key=lambda item: -sum(item[1])):
        look = {"color": "0.3", "linestyle": _DASHES.get(name, "--"), "linewidth": 1}
        handles.append(curve.axhline(sum(values), **look))
        edges = np.arange(len(values) + 1) + 0.5
        by_episode.stairs(values, edges, baseline=None, **look)
        labels.append(f"{reference_name(name)} {sum(values):.4g}")
    for index, (name, level) in enumerate(_baselines_of(runs).items(), len(runs)):
        handles.append(curve.axhline(level, color=colour(index), linestyle="--", linewidth=1.2))
        labels.append(f"{name} {level:.4g}")
    curve.set(xlabel="frames", ylabel="trial return", title="Learning curve")
    curve.xaxis.set_major_formatter(EngFormatter(sep=""))
    by_episode.set(xlabel="episode of the trial", ylabel="return", title="Return by episode")
    by_episode.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    columns = 2 if max(map(len, labels)) > 30 else 4
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)
    caption = "Dots are evaluations with deterministic actions, with 95% intervals. "
    if any(not run.record.logs for run in runs):
        caption += "The faint line is the return in training, with exploration noise. "
    if any(run.record.logs for run in runs):
        caption += "Offline, frames are logged steps drawn, and the policy learns only last. "
    caption += "An agent that adapts earns more in later episodes."
    return Picture(f"Returns on {runs[0].record.env_label}", caption, figure)


def metrics(run: RunData, title: str, caption: str, prefixes: tuple[str, ...]) -> Picture | None:
    names = [name for prefix in prefixes for name in run.metrics if name.startswith(prefix)]
    return _panels(run, title, caption, {name: [name] for name in names})


def held_out_losses(run: RunData) -> Picture | None:
    terms = [x.removeprefix("logged/") for x in run.metrics if x.startswith("logged/")]
    caption = (
        "The losses on unmixed trials, of training tasks in blue and of held-out ones in orange. A "
        "wide gap means too few tasks. They say nothing of how well the policy acts."
    )
    pairs = {term: [f"logged/{term}", f"held_out/{term}"] for term in terms}
    return _panels(run, "Held-out tasks", caption, pairs)


def _panels(run: RunData, title: str, caption: str, panels: dict[str, list[str]]) -> Picture | None:
    if not panels:
        return None
    columns = len(panels) if len(panels) <= 5 else 4
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(WIDTH, 1.9 * rows))
    # Fixed margins: an automatic layout would take most of the report's time.
    figure.subplots_adjust(0.06, 0.14 / rows, 0.98, 1 - 0.14 / rows, wspace=0.38, hspace=0.5)
    for index, (heading, names) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, columns, index + 1, title=heading)
        for line, name in enumerate(names):
            axes.plot(*_smoothed(run, name), color=colour(line), linewidth=1.2)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.locator_params(nbins=3)
    return Picture(title, caption, figure)


def estimated_lead(run: RunData) -> Picture | None:
    if "estimate/mean" not in run.metrics:
        return None
    rows = np.isfinite(run.metrics["estimate/mean"])
    names = ("frames", "estimate/mean", "estimate/low", "estimate/high")
    frames, mean, low, high = (run.metrics[name][rows] for name in names)
    figure = Figure(figsize=(WIDTH, 2.6), layout="constrained")
    axes = figure.add_subplot(xlabel="Frames", ylabel="Lead on the logger")
    axes.axhline(0, color="grey", linewidth=1)
    axes.plot(frames, mean, "o-", ms=3, color=colour(0))
    axes.fill_between(frames, low, high, color=colour(0), alpha=0.2, linewidth=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    caption = "In replays of held-out logs, with its 90% interval. The highest lower end is chosen."
    return Picture("Estimated lead", caption, figure)


def _baselines_of(runs: Sequence[RunData]) -> dict[str, float]:
    """The returns of the user's own controllers, as calibration measured them."""
    found = (read_evaluation(run.assessment["evaluation"]) for run in runs if run.assessment)
    baselines = [x for each in found for x in each.baselines or ()]
    return {x.name: x.trial_return for x in baselines if x.name != NO_ADAPTATION}


def _references_of(run: RunData) -> References:
    """The stored reference returns. They are of the test tasks, so none apply to other tasks."""
    record = run.record
    on_others = record.spec.holds_out_tasks and record.settings["run.evaluation_split"] == "train"
    return {} if on_others else record.references


def _learning_curve(axes: Axes, run: RunData, shade: str) -> None:
    if "eval/return" not in run.metrics:
        return
    if "train/return" in run.metrics:
        axes.plot(*_smoothed(run, "train/return"), color=shade, alpha=0.3, linewidth=1)
    rows = np.isfinite(run.metrics["eval/return"])
    frames, mean, low, high = (
        run.metrics[name][rows] for name in ("frames", "eval/return", "eval/low", "eval/high")
    )
    axes.plot(frames, mean, "o-", ms=3, color=shade)
    axes.fill_between(frames, low, high, color=shade, alpha=0.2, linewidth=0)


def _smoothed(run: RunData, name: str) -> Float[np.ndarray, "2 point"]:
    """Frames and values, averaged over equal stretches."""
    points = np.stack([run.metrics["frames"], run.metrics[name]])
    points = points[:, np.isfinite(points[1])]
    if points.shape[1] <= _POINTS:
        return points
    return np.stack([part.mean(axis=1) for part in np.array_split(points, _POINTS, axis=1)], axis=1)
