"""The candidates of a grid or random search."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from beliefrl.errors import UsageError
from beliefrl.studies.definition import Search, Settings, read_table

_MOST_CANDIDATES = 10_000
TASK_COUNTS = ("run.train_tasks", "run.test_tasks")


@dataclass(frozen=True, kw_only=True)
class Span:
    low: float
    high: float
    log: bool = False

    def at(self, share: float, whole: bool) -> float:
        low, high = self.low - whole / 2, self.high + whole / 2
        value = low * (high / low) ** share if self.log else low + share * (high - low)
        value = round(value) if whole else float(f"{value:.3g}")
        return (int if whole else float)(min(max(value, self.low), self.high))


Space = dict[str, list[Any] | Span]


def read_space(search: Search | None) -> Space:
    if search is None:
        return {}
    if not isinstance(search.settings, Mapping) or not search.settings:
        raise UsageError("search.settings must be a table, with a list of values for each setting.")
    space = _flattened(search.settings, "")
    for name, values in space.items():
        key = f"search.settings.{name}"
        if not isinstance(values, Span):
            continue
        if changes_the_task(name):
            raise UsageError(f"{key} makes another environment of each value, so list its values.")
        if not search.samples:
            raise UsageError(f"{key} is a range, which needs search.samples. Or list its values.")
        if values.low >= values.high or (values.log and values.low <= 0):
            raise UsageError(f"{key} must have low below high, and above 0 with log.")
    return space


def changes_the_task(name: str) -> bool:
    """A value of such a setting must not be chosen for the return that it gives."""
    return name.startswith("env.") or name in TASK_COUNTS


def grid(space: Space) -> list[Settings]:
    lists: Any = space.values()
    if (count := math.prod(map(len, lists))) > _MOST_CANDIDATES:
        raise UsageError(f"search.settings has {count:,} combinations. Set search.samples.")
    return [dict(zip(space, values, strict=True)) for values in itertools.product(*lists)]


def candidates(space: Space, samples: int | None, whole: set[str]) -> list[Settings]:
    """`whole` names the settings that take whole numbers. Every method gets the same draws."""
    listed: Any = [x for x in space.values() if isinstance(x, list)]
    if not samples or (len(listed) == len(space) and math.prod(map(len, listed)) <= samples):
        return grid(space)
    streams = {name: np.random.default_rng(list(name.encode())) for name in space}

    def value(name: str) -> Any:
        values, share = space[name], streams[name].random()
        if isinstance(values, Span):
            return values.at(share, name in whole)
        return values[int(share * len(values))]

    drawn = ({name: value(name) for name in space} for _ in range(20 * samples))
    return list({repr(candidate): candidate for candidate in drawn}.values())[:samples]


def _flattened(table: Mapping[str, Any], prefix: str) -> Space:
    space: Space = {}
    for key, value in table.items():
        name = prefix + str(key).strip().replace("-", "_")
        if isinstance(value, Mapping) and value.keys() & {"low", "high"}:
            space[name] = read_table(Span, value, f"search.settings.{name}")
        elif isinstance(value, Mapping):
            space |= _flattened(value, f"{name}.")
        elif isinstance(value, list | tuple) and value:
            space[name] = list({repr(x): x for x in value}.values())
        else:
            raise UsageError(
                f"search.settings.{name} must be a list of values, or {{ low = ..., high = ... }}. "
                "A fixed value goes under [settings]."
            )
    return space
