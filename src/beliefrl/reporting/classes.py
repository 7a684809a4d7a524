"""How an agent does on each class of tasks."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from beliefrl.evaluation.results import CLASS_HEADER, ClassScore, class_rows
from beliefrl.reporting import html
from beliefrl.reporting.drawing import WIDTH, Picture, colour
from beliefrl.reporting.source import RunData

SPLIT_COLOURS = {"train": colour(0), "test": colour(1)}


def section(run: RunData) -> Iterator[str]:
    if run.evaluation is None or not run.evaluation.classes:
        return
    yield html.picture(_by_class(run, run.evaluation.classes))
    yield html.table(CLASS_HEADER, class_rows(run.evaluation.classes))
    yield html.note("Returns are per episode. Final means the last episode of a trial.")


def label_rows(axes: Axes, classes: tuple[ClassScore, ...]) -> None:
    axes.set_yticks(range(len(classes)), [score.name[:40] for score in classes])
    for label, score in zip(axes.get_yticklabels(), classes, strict=True):
        label.set_color(SPLIT_COLOURS[score.split])
    axes.set_ylim(len(classes) - 0.5, -0.5)


def _by_class(run: RunData, classes: tuple[ClassScore, ...]) -> Picture:
    figure = Figure(figsize=(WIDTH, max(3.0, 1 + 0.2 * len(classes))), layout="constrained")
    bars, curve = figure.subplots(1, 2)
    succeeds = classes[0].success is not None
    fields = ("success", "final_success") if succeeds else ("episode_return", "final_return")
    means, finals = ([getattr(score, field) for score in classes] for field in fields)
    rows, shades = range(len(classes)), [SPLIT_COLOURS[score.split] for score in classes]
    bars.barh(rows, means, color=shades, alpha=0.45)
    bars.scatter(finals, rows, c=shades, s=18, clip_on=False, zorder=3)
    label_rows(bars, classes)
    measure = "success" if succeeds else "return"
    for split, shade in SPLIT_COLOURS.items():
        values = run.metrics.get(f"eval_{split}/{measure}", np.full(0, np.nan))
        measured = np.flatnonzero(np.isfinite(values))
        frames = run.metrics["frames"][measured]
        curve.plot(frames, values[measured], "o-", ms=3, color=shade, label=split, clip_on=False)
    bars.set_xlabel(measure)
    curve.set(xlabel="frames", ylabel=measure if succeeds else "trial return")
    curve.xaxis.set_major_formatter(EngFormatter(sep=""))
    curve.legend()
    if succeeds:
        bars.set_xlim(0, 1)
        curve.set_ylim(0, 1)
        for axis in (bars.xaxis, curve.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
    caption = (
        "Blue classes were trained on; orange ones are held out, or have held-out tasks. A bar is "
        "the mean over a trial's episodes, and a dot the last episode."
    )
    return Picture(f"{measure.capitalize()} by class", caption, figure)
