"""Trial by trial: against baselines on the same tasks and seeds, and along each parameter."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from beliefrl.envs.parameters import Parameter, find_parameters, within_limit
from beliefrl.evaluation.findings import Along, Comparison, Interval, Rate, Slice, WorstTask
from beliefrl.evaluation.results import Evaluation
from beliefrl.evaluation.scoring import Scored, margins
from beliefrl.verify.intervals import clopper_pearson

_MOST_SLICES, _SLICE_TRIALS, _WORST = 8, 30, 5
Rows = Int[np.ndarray, " trial"]


def compared(own: Scored, name: str, other: Scored, rows: Rows | None = None) -> Comparison:
    """The paired difference in return from a baseline, on all trials or on `rows`."""
    strata, rows = (own.strata, np.arange(len(own.returns))) if rows is None else (1, rows)
    differences = (own.returns - other.returns)[rows]
    # Two controllers that act alike may still differ by rounding.
    differences *= np.abs(differences) > 1e-6 * np.abs(own.returns[rows])
    return Comparison(
        name=name,
        trial_return=float(other.returns[rows].mean()),
        difference=float(differences.mean()),
        difference_interval=_interval(differences, strata),
        ahead=float((differences > 0).mean()),
        behind=float((differences < 0).mean()),
        worst_tenth=_worst_tenth(other.returns[rows]),
        labels=_rates(other.labels, rows),
    )


def in_detail(own: Scored, baselines: Mapping[str, Scored], whole: str) -> Evaluation:
    """Adds baselines and results by task. `own` must keep its tasks; `whole` names a non-dict."""
    parameters = within_limit(find_parameters(own.tasks, whole))
    varying = [x for x in parameters if not x.options or len(x.options) > 1]
    worst = tuple(
        WorstTask(
            task=own.drawn[row].task,
            trial_return=float(own.returns[row]),
            seed=own.drawn[row].seed,
            trial=row,
            baselines={name: float(x.returns[row]) for name, x in baselines.items()},
        )
        for row in _worst_rows(own)
    )
    return dataclasses.replace(
        own.evaluation,
        baselines=tuple(compared(own, *pair) for pair in baselines.items()) or None,
        labels=_rates(own.labels, np.arange(len(own.returns))) or None,
        by_task=tuple(_along(x, own, baselines) for x in varying) or None,
        worst_tenth=_worst_tenth(own.returns),
        worst_tasks=worst,
    )


def _worst_rows(own: Scored) -> list[int]:
    """The trials with the lowest returns, at most one for each task."""
    found: dict[Any, int] = {}
    for row in np.argsort(own.returns, kind="stable").tolist():
        if len(found) < _WORST:
            found.setdefault(row if own.drawn[row].task is None else repr(own.drawn[row].task), row)
    return list(found.values())


def _along(parameter: Parameter, own: Scored, baselines: Mapping[str, Scored]) -> Along:
    values = [parameter.of(task) for task in own.tasks]
    if parameter.options:
        keys = np.array([parameter.options.index(x) for x in values])
    else:
        count = int(np.clip(len(values) // _SLICE_TRIALS, 2, _MOST_SLICES))
        keys = np.searchsorted(
            np.quantile(np.array(values, float), np.arange(1, count) / count), values
        )
    groups = [np.flatnonzero(keys == key) for key in np.unique(keys)]
    slices = tuple(
        Slice(
            low=min(values[row] for row in rows),
            high=max(values[row] for row in rows),
            trials=len(rows),
            trial_return=float(own.returns[rows].mean()),
            interval=_interval(own.returns[rows], 1) if len(rows) > 1 else None,
            labels=_rates(own.labels, rows),
            baselines=tuple(compared(own, *x, rows) for x in baselines.items() if len(rows) > 1),
        )
        for rows in groups
    )
    within = sum(len(x) * own.returns[x].var() for x in groups) / max(1, len(keys) - len(groups))
    total = own.returns.var(ddof=1)
    explained = max(0.0, float(1 - within / total)) if total else 0.0
    return Along(name=parameter.name, explained=explained, slices=slices)


def _interval(values: Float[np.ndarray, " trial"], strata: int) -> Interval:
    mean, margin = values.mean(), margins(values[:, None], strata)[0]
    return float(mean - margin), float(mean + margin)


def _worst_tenth(returns: Float[np.ndarray, " trial"]) -> float:
    return float(np.sort(returns)[: math.ceil(len(returns) / 10)].mean())


def _rates(labels: Mapping[str, Bool[np.ndarray, " trial"]], rows: Rows) -> dict[str, Rate]:
    hits = {name: int(held[rows].sum()) for name, held in labels.items()}
    return {
        name: Rate(share=count / len(rows), interval=clopper_pearson(count, len(rows), 0.05))
        for name, count in hits.items()
    }
