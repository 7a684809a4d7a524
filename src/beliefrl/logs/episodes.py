"""From rows in any order to whole episodes, or to the row where one is broken."""

import itertools
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from beliefrl.errors import UsageError
from beliefrl.logs.rows import Rows
from beliefrl.logs.source import BLOCK_ROWS
from beliefrl.logs.times import in_time_order

_NUMBER = re.compile(r"[+\N{MINUS SIGN}-]?[0-9]{1,30}(\.[0-9]*)?([eE][+-]?[0-9]{1,3})?")


def natural_order(names: Iterable[str]) -> list[str]:
    """With numbers by their value, so that site 2 comes before site 10."""

    def key(name: str) -> Any:
        parts = re.split(r"([0-9]{1,18})", name)
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], name

    return sorted(names, key=key)


def sort_rows(rows: Rows, by_step: bool) -> Int[np.ndarray, " episode_plus_1"]:
    """Sorts in place, numbers tasks in their natural order, and returns the episodes' borders."""
    arrays = rows.arrays
    rows.task_names, rows.episode_names = natural_order(rows.tasks), _episode_order(rows)
    for role, known, names in (
        ("task", rows.tasks, rows.task_names),
        ("episode", rows.episodes, rows.episode_names),
    ):
        rank = np.argsort([known[name] for name in names]).astype(np.int32)
        for start in range(0, rows.count * (role in arrays), BLOCK_ROWS):
            block = arrays[role][start : start + BLOCK_ROWS]
            block[:] = rank[block]
    keys = [role for role in ("step", "episode", "task")[not by_step :] if role in arrays]
    if not _is_sorted([arrays[role] for role in keys]):
        order = np.lexsort([arrays[role] for role in keys])
        for role in arrays:
            arrays[role] = arrays[role][order]
    task, episode = arrays["task"], arrays.get("episode", arrays["task"])
    changes = (task[1:] != task[:-1]) | (episode[1:] != episode[:-1])
    return np.concatenate([[0], np.flatnonzero(changes) + 1, [rows.count]])


def _episode_order(rows: Rows) -> list[str]:
    """As numbers or as dates, if all names are such."""
    names = natural_order(rows.episodes)
    if all(map(_NUMBER.fullmatch, names)):
        values = {Decimal(name.replace("\N{MINUS SIGN}", "-")): name for name in names}
        # Beside 1.1, an episode 1.10 is the tenth of its kind.
        return [values[x] for x in sorted(values)] if len(values) == len(names) else names
    return in_time_order(names, rows.config.dates, rows.name) or names


def check_episodes(rows: Rows, borders: Int[np.ndarray, " episode_plus_1"]) -> list[str]:
    """Returns notes on what is odd but does no harm."""
    notes: list[str] = []
    arrays, last = rows.arrays, np.zeros(rows.count, bool)
    last[borders[1:] - 1] = True
    hint = "" if "step" in arrays else " If the rows are not in order, add a step column."
    if "step" in arrays:
        _check_steps(rows, arrays["step"], last)
        notes += _late_starts(rows, arrays.pop("step"), borders[:-1])
    if (wrong := (arrays["terminated"] | arrays["truncated"]) != last).any():
        row = int(wrong.argmax())
        if last[row]:
            raise UsageError(
                f"{rows.place(row, 'truncated')}: {rows.episode_at(row)} stops here, but is "
                f"neither terminated nor truncated. Mark it as truncated if it was cut off.{hint}"
            )
        role = "terminated" if arrays["terminated"][row] else "truncated"
        raise UsageError(
            f"{rows.place(row, role)} ends the episode, but it goes on at "
            f"{rows.place(row + 1, '')}. Give each episode of a task its own number.{hint}"
        )
    if "next_obs" in arrays:
        _check_continuity(rows, last, hint)
    del arrays["episode"]
    return notes


def _is_sorted(keys: list[Any]) -> bool:
    """By the last key first, as `np.lexsort` sorts."""
    in_order = np.ones(len(keys[0]) - 1, bool)
    for key in keys:
        in_order = (key[1:] > key[:-1]) | ((key[1:] == key[:-1]) & in_order)
    return bool(in_order.all())


def _check_steps(rows: Rows, step: Any, last: Bool[np.ndarray, " row"]) -> None:
    """Steps may be times, so a gap is a stride well above the usual one."""
    inner = ~last[:-1]
    if (repeated := (step[1:] == step[:-1]) & inner).any():
        row = int(repeated.argmax())
        raise UsageError(
            f"{rows.place(row + 1, 'step')} repeats step {step[row]:.15g} of "
            f"{rows.episode_at(row)}, from {rows.place(row, '')}. Give each episode of a task its "
            "own number, or remove the row if it is a copy."
        )
    borders = np.searchsorted(rows.arrays["task"], np.arange(len(rows.tasks) + 1, dtype=np.int32))
    for start, stop in itertools.pairwise(borders):
        strides, counted = np.diff(step[start:stop]), inner[start : stop - 1]
        usual = np.quantile(strides[counted], 0.5, method="lower") if counted.any() else np.inf
        if (gap := (strides > 1.5 * usual) & counted).any():
            row = start + int(gap.argmax())
            raise UsageError(
                f"{rows.place(row + 1, 'step')} jumps from step {step[row]:.15g} to "
                f"{step[row + 1]:.15g}. Restore the missing rows, or start a new episode there."
            )


def _late_starts(rows: Rows, step: Any, starts: Int[np.ndarray, " episode"]) -> list[str]:
    late = starts[step[starts] > step[starts].min()]
    if step[starts].min() not in (0, 1) or not 0 < len(late) < len(starts) / 2:
        return []
    return [
        f"Rows may be missing from the start of {len(late)} of the episodes: "
        f"{rows.place(late[0], 'step')} begins one at step {step[late[0]]:.15g}."
    ]


def breaks(rows: Rows) -> Bool[np.ndarray, " row"]:
    """Where the next row does not go on from a row's `next_obs`."""
    found = np.zeros(rows.count, bool)
    for start, apart in _discontinuities(rows):
        found[start : start + len(apart)] = apart.any(axis=1)
    return found


def _discontinuities(rows: Rows) -> Iterator[tuple[int, Bool[np.ndarray, "row entry"]]]:
    for start in range(0, rows.count - 1, BLOCK_ROWS):
        block = slice(start, min(start + BLOCK_ROWS, rows.count - 1))
        promised, found = rows.arrays["next_obs"][block], rows.arrays["obs"][1:][block]
        # The two may have been rounded differently.
        limit = 1e-3 * np.ptp(found, axis=0) + 1e-6 * np.abs(found)
        yield start, np.abs(promised - found) > limit


def _check_continuity(rows: Rows, last: Bool[np.ndarray, " row"], hint: str) -> None:
    for start, apart in _discontinuities(rows):
        if (wrong := apart & ~last[start : start + len(apart), None]).any():
            row, entry = np.argwhere(wrong)[0] + (start, 0)
            promised, found = (
                rows.arrays["next_obs"][row, entry],
                rows.arrays["obs"][row + 1, entry],
            )
            raise UsageError(
                f"{rows.place(row, 'next_obs', entry)} is {promised:g}, but the episode goes on "
                f"from {found:g} at {rows.place(row + 1, 'obs', entry)}. "
                f"A row may be missing.{hint}"
            )
