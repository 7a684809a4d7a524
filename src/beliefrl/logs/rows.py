"""The rows of one or more tables as arrays, in the order in which they were read."""

import bisect
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from beliefrl.errors import UsageError
from beliefrl.logs import cells
from beliefrl.logs.columns import Roles
from beliefrl.logs.csv_file import unescaped
from beliefrl.logs.source import Source, check_logs_version
from beliefrl.machine import free_memory

_SHARED = ("obs", "action", "next_obs", "step", "task_param")
# Sorting needs an order and a copy of one array, beside the keys.
_SORTING_BYTES = 48


class Rows:
    def __init__(self, tables: Sequence[tuple[Source, Roles]], decimal: str) -> None:
        self._tables, self._decimal = tables, decimal
        self._file_starts: list[int] = []
        self.tasks: dict[str, int] = {}
        self.episodes: dict[str, int] = {}
        self.task_names: list[str] = []
        self.episode_names: list[str] = []
        """These two are in the order of their numbers, once the rows are sorted."""
        self.about_tasks: dict[str, dict[int, Any]] = {"task_param": {}, "split": {}}
        self.count = self._last_line = 0
        self.arrays = self._allocate()

    def read(self, source: Source, roles: Roles) -> None:
        self._file_starts.append(offset := self._last_line)
        numbers, before = cells.Numbers(self._decimal, source.usual_decimal), self.count
        for lines, block in source.blocks(sorted({at for group in roles.values() for at in group})):
            if not len(lines):
                continue
            rows = slice(self.count, self.count + len(lines))
            if rows.stop > len(self.arrays["line"]):
                raise UsageError(f"{source.name} has more rows than it had when it was opened.")
            self.arrays["line"][rows] = offset + lines
            self.count, self._last_line = rows.stop, offset + int(lines[-1])
            if "task" not in roles:
                name = (
                    Path(source.name).name if Path(source.name).is_dir() else Path(source.name).stem
                )
                self.arrays["task"][rows] = self.tasks.setdefault(name, len(self.tasks))
            for role, positions in roles.items():
                for entry, position in enumerate(positions):
                    where = partial(self._place_in, rows.start, role, entry)
                    self._store(source, role, entry, rows, block[position], where, numbers)
        numbers.finish()
        if self.count == before:
            raise UsageError(f"{source.name} has no rows.")

    def place(self, row: int, role: str, entry: int = 0) -> str:
        """The file, row and column of a value. It follows the rows when they are sorted."""
        line = int(self.arrays["line"][row])
        index = bisect.bisect_left(self._file_starts, line) - 1
        source, roles = self._tables[index]
        column = f", column {source.header[roles[role][entry]].strip()}" if role in roles else ""
        return f"{source.name}, row {line - self._file_starts[index]}{column}"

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
                self.arrays[role][rows] = cells.flags(column, where)
            case "step":
                wanted = "a finite number or a time such as 2026-03-01 08:00"
                self.arrays[role][rows] = numbers.read(cells.seconds(column), where, wanted)
            case "reward":
                self.arrays[role][rows] = numbers.read(column, where)
            case "split":
                held_out = cells.choice(column, where, {"test"}, {"train"}, "train or test")
                self._of_task(role, entry, rows, held_out, where)
            case "task_param":
                self._of_task(role, entry, rows, numbers.read(column, where).astype("f4"), where)
            case "format_version":
                check_logs_version(source.name, numbers.read(column, where).max())
            case _:
                self.arrays[role][rows, entry] = numbers.read(column, where)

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
        needed = total * (4 * (3 * observation + action + 1) + 22 + _SORTING_BYTES)
        if needed > (free := free_memory()):
            raise UsageError(
                f"{first.name}{' and the files beside it' * (len(self._tables) > 1)}: {total:,} "
                f"rows need {needed / 1e9:,.1f} GB of memory, and {free / 1e9:.1f} GB is free. "
                "Use fewer episodes or columns."
            )
        kinds = {
            "line": np.dtype(np.uint32),
            "task": np.dtype(np.int32),
            "episode": np.dtype(np.int32),
            "obs": np.dtype((np.float32, (observation,))),
            "action": np.dtype((np.float32, (action,))),
            "reward": np.dtype(np.float32),
            "terminated": np.dtype(bool),
            "truncated": np.dtype(bool),
        }
        optional = {"next_obs": kinds["obs"], "step": np.dtype(float)}
        kinds |= {role: kind for role, kind in optional.items() if role in roles}
        return {role: np.empty(total, kind) for role, kind in kinds.items()}
