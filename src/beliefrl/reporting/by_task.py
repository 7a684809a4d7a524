"""Figures of an evaluation along each parameter of the task."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from beliefrl.controllers.baselines import NO_ADAPTATION
from beliefrl.evaluation.findings import Along, Slice
from beliefrl.evaluation.results import Evaluation
from beliefrl.reporting.drawing import WIDTH, Picture, colour, shared_legend

_COLUMNS, _UPRIGHT_TICKS = 3, 8


def returns(evaluation: Evaluation, along: list[Along]) -> Picture | None:
    if not along:
        return None
    names = [x.name for x in evaluation.baselines or ()]
    # Beside a real baseline, an agent that forgets would only squeeze the scale.
    names = [x for x in names if x != NO_ADAPTATION] or names
    figure, panels = _panels(along, 1 + bool(names))
    for each, (top, *below) in zip(along, panels, strict=True):
        parts = [x for x in each.slices if x.interval]
        means = np.array([x.trial_return for x in parts])
        lows = [x.interval[0] for x in parts if x.interval]
        _dots(top, each, parts, means, means - lows, 0, "agent")
        for index, name in enumerate(names, 1):
            others = [next(x for x in part.baselines if x.name == name) for part in parts]
            _dots(top, each, parts, [x.trial_return for x in others], None, index, name)
            leads = np.array([x.difference for x in others])
            margins = leads - [x.difference_interval[0] for x in others]
            _dots(below[0], each, parts, leads, margins, index, name)
            below[0].axhline(0, color="0.3", linewidth=1)
            below[0].set_ylabel("the agent's lead")
        top.set_ylabel("trial return")
    shared_legend(figure)
    caption = "Means over slices of the trials, with 95% intervals."
    caption += " Leads are paired: both played the same tasks with the same seeds." * bool(names)
    return Picture("Return by task", caption, figure)


def label_rates(evaluation: Evaluation, along: list[Along]) -> Picture | None:
    if not (along and evaluation.labels):
        return None
    labels = list(evaluation.labels)[:_COLUMNS]
    others = [x.name for x in evaluation.baselines or () if x.name != NO_ADAPTATION]
    figure, panels = _panels(along, len(labels))
    for each, column in zip(along, panels, strict=True):
        parts = [x for x in each.slices if x.interval]
        for label, axes in zip(labels, column, strict=True):
            rates = [x.labels[label] for x in parts]
            shares = np.array([x.share for x in rates])
            margins = np.abs(np.reshape([x.interval for x in rates], (-1, 2)).T - shares)
            _dots(axes, each, parts, shares, margins, 0, "agent")
            for index, name in enumerate(others, 1):
                theirs = [
                    x.labels[label].share for y in parts for x in y.baselines if x.name == name
                ]
                _dots(axes, each, parts, theirs, None, index, name)
            axes.set_ylabel(label)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    shared_legend(figure)
    caption = "The share of trials in which a label ever holds, with 95% intervals."
    return Picture("Labels by task", caption, figure)


def _panels(along: list[Along], each: int) -> tuple[Figure, list[Any]]:
    """A column of `each` panels for every parameter."""
    columns = min(len(along), _COLUMNS)
    rows = each * math.ceil(len(along) / columns)
    figure = Figure(figsize=(WIDTH, 0.5 + 2.0 * rows), layout="constrained")
    grid, panels = figure.add_gridspec(rows, columns), []
    for index, parameter in enumerate(along):
        row, column = divmod(index, columns)
        panels.append([figure.add_subplot(grid[each * row + x, column]) for x in range(each)])
        panels[-1][-1].set_xlabel(parameter.name)
    return figure, panels


def _dots(
    axes: Axes, along: Along, parts: list[Slice], means: Any, margins: Any, index: int, name: str
) -> None:
    discrete = all(x.low == x.high for x in along.slices)
    places = list(range(len(parts))) if discrete else [(x.low + x.high) / 2 for x in parts]
    look = "o" if discrete else "o-"
    axes.errorbar(places, means, margins, fmt=look, ms=4, lw=1.2, color=colour(index), label=name)
    if discrete:
        turned = 90 * (len(parts) > _UPRIGHT_TICKS)
        axes.set_xticks(places, [x.title for x in parts], rotation=turned)
        axes.set_xlim(-0.5, len(parts) - 0.5)
    else:
        axes.locator_params("x", nbins=5)
