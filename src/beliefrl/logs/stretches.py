"""From a historian's table to the stretches in which each unit was logged without a gap."""

import datetime
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from beliefrl.errors import UsageError
from beliefrl.logs.config import DataConfig
from beliefrl.logs.rows import Rows

_JITTER, _MOST_UNEVEN, _HOUR = 0.5, 0.2, 3600
_FROZEN_ROWS, _MOST_REPEATS = 30, 0.05
_MARKER = 30
"""A value this many usual ranges outside the usual range may stand for a missing one."""
_ONE_PERIOD = "Export all units at one fixed period, that of the controller."
_ONE_CLOCK = "Export all tags at the same times, and at one fixed period, that of the controller."


def split_at_gaps(rows: Rows, config: DataConfig) -> tuple[Any, list[str], list[str]]:
    """Turns sorted rows into steps, in place. Returns (borders, notes, how it was understood).

    A row is a step if the same unit has a whole row one period later, which is its outcome.
    """
    arrays, notes = rows.arrays, _drop_repeats(rows)
    follows, period = arrays["task"][1:] == arrays["task"][:-1], None
    if "step" in arrays:
        period, follows = _one_period_apart(rows, follows)
        del arrays["step"]
    if config.action_row == "next":
        arrays["action"][:-1] = arrays["action"][1:]
    notes += _drop_markers(rows) + _drop_frozen(rows, follows)
    seen = ~np.isnan(arrays["obs"]).any(axis=1)
    is_step = np.append(follows, False) & seen & np.roll(seen, -1)
    for role in arrays.keys() & {"action", "reward", "next_obs"}:
        is_step &= ~np.isnan(arrays[role].reshape(rows.count, -1)).any(axis=1)
    if rows.holes:
        notes.append(
            f"{rows.holes:,} cells hold no number or are marked as bad, and are taken as gaps. "
            f"The first: {rows.first_hole}."
        )
    if rows.has_tag_rows and 2 * is_step.sum() < rows.count:
        notes.append(_ONE_CLOCK)
    if not is_step.any():
        raise UsageError(" ".join([f"{rows.name} has no two whole rows in a row.", *notes]))
    ends = (is_step & ~np.roll(is_step, -1))[is_step]
    outcomes = arrays["next_obs"][is_step] if "next_obs" in arrays else None
    if outcomes is None:
        outcomes = arrays["obs"][1:][is_step[:-1]]
    rows.keep(is_step)
    arrays |= {"next_obs": outcomes, "terminated": np.zeros_like(ends), "truncated": ends}
    borders = np.append(0, np.flatnonzero(ends) + 1)
    rate = "in their own order" if period is None else f"every {_span(period, rows.times.found)}"
    acted = "row before" if config.action_row == "next" else "same row"
    return (
        borders,
        notes,
        [f"rows come {rate}", f"an action answers the observation in the {acted}"],
    )


def _drop_markers(rows: Rows) -> list[str]:
    """Some historians write a number such as -9999 where they have none."""
    notes = []
    for role in ("obs", "action"):
        for entry, column in enumerate(rows.arrays[role].T):
            if np.isnan(some := column[:: 1 + len(column) // 100_000]).all():
                continue
            low, high = np.nanquantile(some, [0.02, 0.98])
            far = _MARKER * max(high - low, abs(low) / 10, abs(high) / 10)
            wild = (column < low - far) | (column > high + far)
            # A real excursion passes through many values.
            if high > low and 0 < len(np.unique(column[wild])) <= 2:
                notes.append(
                    f"{rows.place(row := int(wild.argmax()), role, entry)} is {column[row]:g}, far "
                    f"from the usual values. {wild.sum():,} such cells are taken as gaps."
                )
                column[wild] = np.nan
    return notes


def _drop_frozen(rows: Rows, follows: Bool[np.ndarray, " pair"]) -> list[str]:
    """A historian that has lost its link repeats the last row."""
    same = follows.copy()
    for role in rows.arrays.keys() & {"obs", "action", "reward"}:
        for column in rows.arrays[role].reshape(rows.count, -1).T:
            same &= column[1:] == column[:-1]
    starts, ends = np.flatnonzero(np.diff(same, prepend=False, append=False)).reshape(-1, 2).T
    if not (long := ends - starts >= _FROZEN_ROWS).any():
        return []
    count = (ends - starts)[long].sum()
    found = f"Nothing changes in {count:,} rows, first from {rows.place(starts[long][0], '')}."
    if same.sum() - count > _MOST_REPEATS * rows.count or 2 * count > rows.count:
        return [f"{found} Rows often repeat, so they are kept. Remove them if the link was down."]
    for start, end in zip(starts[long], ends[long], strict=True):
        rows.arrays["obs"][start + 1 : end + 1] = np.nan
    return [f"{found} They are taken as gaps."]


def _one_period_apart(rows: Rows, same_unit: Bool[np.ndarray, " pair"]) -> tuple[float, Any]:
    strides = np.diff(rows.arrays["step"])
    if not same_unit.any():
        raise UsageError(f"{rows.name} has only one row for each unit.")
    period = float(np.quantile(strides[same_unit], 0.5, method="lower", overwrite_input=True))
    even = same_unit & (strides >= (1 - _JITTER) * period) & (strides <= (1 + _JITTER) * period)
    task = rows.arrays["task"][1:]
    uneven, pairs = (
        np.bincount(task[x], minlength=len(rows.tasks)) for x in (same_unit & ~even, same_unit)
    )
    if (odd := uneven > np.maximum(_MOST_UNEVEN * pairs, 5)).any():
        row = int((same_unit & ~even & (task == odd.argmax())).argmax())
        apart, usual = (_span(x, rows.times.found) for x in (strides[row], period))
        raise UsageError(
            f"{rows.place(row + 1, 'step')} comes {apart} after the row before, and most rows "
            f"{usual}. So do {uneven[odd.argmax()]:,} rows of {rows.task_names[odd.argmax()]!r}. "
            + (_ONE_CLOCK if rows.has_tag_rows else _ONE_PERIOD)
        )
    return period, even


def _drop_repeats(rows: Rows) -> list[str]:
    """Exports that overlap repeat rows, and local time repeats an hour each autumn."""
    arrays = rows.arrays
    if "step" not in arrays or not (again := _repeats(rows)).any():
        return []
    pairs, notes = np.flatnonzero(again), []
    alike = np.ones(len(pairs), bool)
    for role in ("obs", "action"):
        one, other = arrays[role][pairs], arrays[role][pairs + 1]
        alike &= ((one == other) | (np.isnan(one) & np.isnan(other))).all(axis=1)
    dropped = np.zeros(rows.count, bool)
    dropped[pairs + 1] = True
    if alike.any():
        first = rows.place(pairs[alike][0] + 1, "")
        notes.append(f"{alike.sum():,} rows repeat others and are read once. The first: {first}.")
    if len(clashes := pairs[~alike]):
        where = f"{rows.place(clashes[0] + 1, 'step')} has the time of {rows.place(clashes[0], '')}"
        if not (rows.times.found and _within_an_hour(rows, clashes)):
            raise UsageError(
                f"{where}, with other values. If the table holds several units, name their column "
                "with --data.columns.task. If a spreadsheet cut the times short, export them again."
            )
        dropped[clashes] = True
        notes.append(
            f"{where}, with other values, as when clocks go back. The {2 * len(clashes):,} rows "
            "with such times are left out. Times in UTC have no such hour."
        )
    rows.keep(~dropped)
    return notes


def _repeats(rows: Rows) -> Bool[np.ndarray, " pair"]:
    task, time = rows.arrays["task"], rows.arrays["step"]
    return (task[1:] == task[:-1]) & (time[1:] == time[:-1])


def _within_an_hour(rows: Rows, clashes: Int[np.ndarray, " clash"]) -> bool:
    times = np.unique(rows.arrays["step"][clashes])
    groups = np.split(times, np.flatnonzero(np.diff(times) > 24 * _HOUR) + 1)
    return 4 * len(clashes) <= rows.count and all(np.ptp(x) < _HOUR for x in groups)


def _span(size: float, is_time: bool) -> str:
    if is_time and size >= 60:
        return f"{datetime.timedelta(seconds=round(size))} h"
    return f"{size:.3g}" + " s" * is_time
