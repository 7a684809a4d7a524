"""Which worker plays which trials. Each batch waits for the slowest, so their loads must match."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Int

Share = Int[np.ndarray, " trial"]
# A class stays with its worker unless moving helps this much, since simulators are slow to build.
_WORTH_MOVING = 0.95


class Dealer:
    def __init__(self, workers: int, group: int | None = None) -> None:
        """The trials of a `group` are stepped by one batched simulator, and so stay together."""
        self._workers, self._group = workers, group
        self._seconds: dict[str, float] = {}
        self._last: dict[tuple[str, ...], list[Share]] = {}

    def deal(self, count: int, classes: Sequence[str] | None) -> list[Share]:
        if self._group is not None:
            groups = np.arange(count) // self._group
            owned = np.array_split(np.unique(groups), self._workers)
            return [np.flatnonzero(np.isin(groups, own)) for own in owned]
        if classes is None or self._workers == 1:
            return np.array_split(np.arange(count), self._workers)
        order = np.argsort(classes, kind="stable")
        names = tuple(classes[trial] for trial in order)
        typical = np.mean([*self._seconds.values()] or 1)
        costs = np.array([self._seconds.get(name, typical) for name in names])
        shares, kept = _balanced(costs, self._workers), self._last.get(names)
        if kept and _slowest(costs, shares) > _WORTH_MOVING * _slowest(costs, kept):
            shares = kept
        self._last = {names: shares}
        return [order[share] for share in shares]

    def learn(self, seconds: Mapping[str, float]) -> None:
        """What a trial of each class has just taken."""
        for name, taken in seconds.items():
            self._seconds[name] = (self._seconds.get(name, taken) + taken) / 2


def _balanced(costs: np.ndarray, workers: int) -> list[Share]:
    """The longest first, each to the worker with the least so far."""
    loads, owners = np.zeros(workers), np.zeros(len(costs), int)
    for trial in np.argsort(-costs, kind="stable"):
        owners[trial] = loads.argmin()
        loads[owners[trial]] += costs[trial]
    return [np.flatnonzero(owners == worker) for worker in range(workers)]


def _slowest(costs: np.ndarray, shares: list[Share]) -> float:
    return max(costs[share].sum() for share in shares)
