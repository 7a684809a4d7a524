"""The rows of one or more tables as arrays, in the order in which they were read."""

import bisect
import unicodedata
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from beliefrl.errors import UsageError
from beliefrl.logs import cells
from beliefrl.logs.columns import Roles
from beliefrl.logs.config import DataConfig
from beliefrl.logs.csv_file import unescaped
from beliefrl.logs.source import Block, Source, check_logs_version, require_memory
from beliefrl.logs.tag_rows import at_own_times
from beliefrl.logs.times import Times

_SIGNALS = ("obs", "action", "reward", "next_obs")
_SHARED = (*_SIGNALS, "step", "task_param", "episode", "terminated", "truncated")
# Sorting needs an order and a copy of one array, beside the keys.
_SORTING_BYTES = 48
_UNIT_ROWS = 3
_A_STEP = "a finite number or a time such as 2026-03-01 08:00"


class Rows:
    def __init__(
        self, tables: Sequence[tuple[Source, Roles]], config: DataConfig, lenient: bool
    ) -> None:
        """If `lenient`, a signal's cell that holds no number becomes NaN. Otherwise only an empty
        action or reward does, which a final observation's row has."""
        self._tables, self._lenient, self.config = tables, lenient, config
        self.name = tables[0][0].name + " and the files beside it" * (len(tables) > 1)
        self.has_tag_rows = tables[0][0].has_tag_rows
        self._file_starts: list[int] = []
        self.tasks: dict[str, int] = {}
        self.episodes: dict[str, int] = {}
        self.task_names: list[str] = []
        self.episode_names: list[str] = []
        """These two are in the order of their numbers, once the rows are sorted."""
        self.about_tasks: dict[str, dict[int, Any]] = {"task_param": {}, "split": {}}
        self.count = self._last_line = self.holes = 0
        self.first_hole = self._first_bad = ""
        self._odd_quality: list[str] = []
        self.times = Times(config.dates)
        self._precision: dict[tuple[str, int], cells.Precision] = {}
        self.arrays = self._allocate()

    def read(self, source: Source, roles: Roles) -> None:
        self._file_starts.append(offset := self._last_line)
        numbers, before = cells.Numbers(self.config.decimal, source.usual_decimal), self.count
        for lines, block in source.blocks(sorted({at for group in roles.values() for at in group})):
            if source.has_tag_rows:
                lines, block = at_own_times((lines, block), roles)
            elif self._lenient and self.count == before:
                lines, block = _without_units((lines, block), roles)
            if not len(lines):
                continue
            rows = slice(self.count, self.count + len(lines))
            if rows.stop > len(self.arrays["line"]):
                raise UsageError(f"{source.name} has more rows than it had when it was opened.")
            self.arrays["line"][rows] = offset + lines
            self.count, self._last_line = rows.stop, offset + int(lines[-1])
            if "task" not in roles:
                name = unicodedata.normalize("NFC", str(source.task))
                self.arrays["task"][rows] = self.tasks.setdefault(name, len(self.tasks))
            for role, positions in roles.items():
                for entry, position in enumerate(positions):
                    where = partial(self._place_in, rows.start, role, entry)
                    self._store(source, role, entry, rows, block[position], where, numbers)
        numbers.finish()
        if self.count == before:
            raise UsageError(f"{source.name} has no rows.")

    def finish(self) -> list[str]:
        """After the last table. Returns notes on odd marks of quality, and on columns that float32
        cannot hold."""
        for role in self.arrays:
            self.arrays[role] = self.arrays[role][: self.count]
        if (step := self.arrays.get("step")) is not None:
            self.times.finish(step, self.name)
            if (wrong := np.isnan(step)).any():
                raise UsageError(
                    f"{self.place(int(wrong.argmax()), 'step')} is no date that exists."
                )
        source, roles = self._tables[0]
        return self._odd_quality + [
            f"The column {source.header[roles[role][entry]].strip()} runs from {x.low:.15g} to "
            f"{x.high:.15g}, and as float32 it is off by up to {x.error:.3g}, which hides how it "
            "varies. Subtract a constant from it, or leave it out."
            for (role, entry), x in self._precision.items()
            if x.is_lost and role != "next_obs"
        ]

    def keep(self, kept: Bool[np.ndarray, " row"]) -> None:
        for role in self.arrays:
            self.arrays[role] = self.arrays[role][kept]
        self.count = len(self.arrays["line"])

    def require_no_holes(self) -> None:
        if self._first_bad:
            raise UsageError(
                f"{self._first_bad}, and an episode can have no gap. Remove that episode, or give "
                "--data.columns.quality none."
            )
        for role in (x for x in _SIGNALS if x in self.arrays and self.holes):
            if (wrong := np.isnan(self.arrays[role].reshape(self.count, -1))).any():
                row, entry = np.argwhere(wrong)[0]
                place = self.place(row, role, entry)
                known = self.first_hole.startswith(f"{place} is")
                found = self.first_hole if known else f"{place} is empty"
                raise UsageError(f"{found}, not a finite number. Correct it.")

    def place(self, row: int, role: str, entry: int = 0) -> str:
        """The file, row and column of a value. It follows the rows when they are sorted."""
        line = int(self.arrays["line"][row])
        index = bisect.bisect_left(self._file_starts, line) - 1
        source, roles = self._tables[index]
        column = f", column {source.header[roles[role][entry]].strip()}" if role in roles else ""
        joined = "the time of " * source.has_tag_rows
        return f"{source.name}, {joined}row {line - self._file_starts[index]}{column}"

    def episode_at(self, row: int) -> str:
        task = self.task_names[self.arrays["task"][row]]
        return f"episode {self.episode_names[self.arrays['episode'][row]]} of task {task!r}"

    def _place_in(self, start: int, role: str, entry: int, row: int) -> str:
        return self.place(start + row, role, entry)

    def _store(
        self,
        source: Source,
        role: str,
        entry: int,
        rows: slice,
        column: Any,
        where: cells.Where,
        numbers: cells.Numbers,
    ) -> None:
        match role:
            case "task" | "episode":
                known = self.tasks if role == "task" else self.episodes
                texts, codes = cells.names(column, where)
                texts = [*map(unescaped, texts)] if source.escapes_names else texts
                numbered = np.array([known.setdefault(text, len(known)) for text in texts])
                self.arrays[role][rows] = numbered[codes]
            case "terminated" | "truncated":
                final = np.isnan(self.arrays["action"][rows, 0])
                self.arrays[role][rows] = cells.flags(column, where, may_be_empty=final)
            case "step":
                dated, seconds = self.times.had_dates, self.times.read(column, rows)
                if entry and dated and self.times.had_dates:
                    raise UsageError(
                        f"{where(0)} has a date, as another column does. "
                        "Name one with --data.columns.time."
                    )
                values = numbers.parse(column, where) if seconds is None else seconds
                cells.require_finite(values, column, where, _A_STEP)
                # A date and a time of day may have a column each.
                self.arrays[role][rows] = values + (self.arrays[role][rows] if entry else 0)
            case "split":
                held_out = cells.choice(column, where, {"test"}, {"train"}, "train or test")
                self._of_task(role, entry, rows, held_out, where)
            case "task_param":
                self._of_task(role, entry, rows, numbers.read(column, where).astype("f4"), where)
            case "format_version":
                check_logs_version(source.name, numbers.read(column, where).max())
            case "quality":
                self._mark_bad(rows, column, where)
            case "reward":
                self.arrays[role][rows] = self._signal(role, entry, column, where, numbers)
            case "obs" | "action" | "next_obs":
                self.arrays[role][rows, entry] = self._signal(role, entry, column, where, numbers)

    def _mark_bad(self, rows: slice, column: Any, where: cells.Where) -> None:
        """Quality is the last role, so the observations are there."""
        bad, odd = cells.bad_quality(column, where)
        self.arrays["obs"][rows][bad] = np.nan
        self.holes += int(bad.sum())
        if bad.any() and not self._first_bad:
            self._first_bad = cells.described(column, int(bad.argmax()), where)
            self.first_hole = self.first_hole or self._first_bad
        self._odd_quality = self._odd_quality or odd

    def _signal(
        self, role: str, entry: int, column: Any, where: cells.Where, numbers: cells.Numbers
    ) -> Float[np.ndarray, " row"]:
        values = numbers.parse(column, where)
        if (holes := np.isnan(values)).any():
            if not self._lenient:
                allowed = cells.are_empty(column) & (role != "obs")
                cells.require_finite(np.where(allowed, 0, values), column, where)
            self.holes += int(holes.sum())
            self.first_hole = self.first_hole or cells.described(column, int(holes.argmax()), where)
        self._precision.setdefault((role, entry), cells.Precision()).add(values[~holes])
        return values

    def _of_task(self, role: str, entry: int, rows: slice, values: Any, where: cells.Where) -> None:
        tasks, first, back = np.unique(self.arrays["task"][rows], True, True)
        known = self.about_tasks[role].setdefault(entry, {})
        expected = [known.setdefault(int(x), y) for x, y in zip(tasks, values[first], strict=True)]
        if (odd := np.array(expected)[back] != values).any():
            raise UsageError(
                f"{where(int(odd.argmax()))} differs from earlier rows of its task. "
                "It must be the same throughout a task."
            )

    def _allocate(self) -> dict[str, Any]:
        (first, roles), total = self._tables[0], sum(x.most_rows for x, _ in self._tables)
        for source, theirs in self._tables:
            for role in _SHARED:
                one, other = len(roles.get(role, ())), len(theirs.get(role, ()))
                if one != other:
                    raise UsageError(
                        f"{source.name} has {other} {role} columns, but {first.name} has {one}."
                    )
        observation, action = len(roles["obs"]), len(roles["action"])
        require_memory(self.name, total, 4 * (3 * observation + action + 1) + 22 + _SORTING_BYTES)
        kinds = {
            "line": np.dtype(np.uint32),
            "task": np.dtype(np.int32),
            "episode": np.dtype(np.int32),
            "obs": np.dtype((np.float32, (observation,))),
            "action": np.dtype((np.float32, (action,))),
            "reward": np.dtype(np.float32),
            "terminated": np.dtype(bool),
            "truncated": np.dtype(bool),
            "next_obs": np.dtype((np.float32, (observation,))),
            "step": np.dtype(float),
        }
        return {
            x: np.empty(total, kind) for x, kind in kinds.items() if x in {"line", "task", *roles}
        }


def _without_units(block: Block, roles: Roles) -> Block:
    """Historians put rows of units and descriptions below the header."""
    lines, columns = block
    top = [columns[at][:_UNIT_ROWS] for x in ("obs", "action", "step") for at in roles.get(x, ())]
    skipped = int(np.cumprod(np.all([cells.are_words(x) for x in top], axis=0)).sum())
    return lines[skipped:], {at: column[skipped:] for at, column in columns.items()}
