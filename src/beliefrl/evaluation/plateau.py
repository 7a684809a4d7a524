"""Noticing that the return no longer rises, and annealing to an early end.

It reads only the returns of training and counts of frames, so a run decides alike on any machine.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

_MOST_BLOCKS, _LEAST_ITERATIONS, _LEAST_SHARE, _LOOKS = 64, 48, 1 / 50, 5
_FIRST_ITERATIONS, _FEW_SUCCEED, _ALL_ALIKE, _COLLAPSE = 3, 0.05, 0.02, 0.1
_CLEAR, _OF_SPREAD, _RARE_SUCCESSES = 6.0, 0.25, 1.5
ANNEALING = 1.0
"""The frames of annealing, as a share of those before it."""
_AT_THE_LIMIT = {
    "unlearned": "the return has not clearly risen yet",
    "rising": "more frames may still help",
    "flat": "the return is flat",
}


class _Returns(NamedTuple):
    mean: float
    spread: float
    error: float
    """The standard error of the mean."""
    skew: float

    @staticmethod
    def of(blocks: list[list[float]]) -> "_Returns":
        count, *sums = np.sum(blocks, axis=0)
        mean, squares, cubes = (x / count for x in sums)
        spread = math.sqrt(max(squares - mean**2, 0))
        third = cubes - 3 * mean * squares + 2 * mean**3
        skew = third / spread**3 if spread > 1e-4 * abs(mean) else 0
        return _Returns(mean, spread, spread / math.sqrt(count), skew)


@dataclass
class Plateau:
    """Running sums of training returns, and when they went flat. Checkpoints store it."""

    blocks: list[list[float]] = field(default_factory=list)
    """For each `span` iterations: the trials, and the sums of their returns' first three powers."""
    first: list[float] = field(default_factory=lambda: [0.0] * 4)
    """The same sums for the first iterations, from which the gain is measured."""
    span: int = 1
    iterations: int = 0
    centre: float = 0.0
    """Returns are counted from the first mean, so that a large offset costs no precision."""
    flat_looks: int = 0
    """How many times in a row the return has looked flat."""
    reached: int | None = None
    """The frames at which the return was found to be flat."""
    least_rise: float = 0.03
    """A smaller rise from one quarter to the next is flat, as a share of the gain so far."""

    def end(self, most: int) -> int:
        """The frames at which the run stops."""
        return most if self.reached is None else min(most, round((1 + ANNEALING) * self.reached))

    def progress(self, frames: int, most: int) -> float:
        """How far the schedules are, from 0 to 1. They speed up once the plateau is reached."""
        if self.reached is None or (end := self.end(most)) == most:
            return frames / most
        before = self.reached / most
        return before + (1 - before) * (frames - self.reached) / (end - self.reached)

    def add(
        self, returns: Float[np.ndarray, " trial"], frames: int, most: int, success: float = 1.0
    ) -> None:
        """`success` is the share of these trials that succeeded, if the family says so."""
        if self.reached is not None or not len(returns):
            return
        if not self.iterations:
            self.centre = float(returns.mean())
        if self.iterations == _MOST_BLOCKS * self.span:
            self.blocks = np.add(self.blocks[::2], self.blocks[1::2]).tolist()
            self.span *= 2
        sums = np.sum((returns - self.centre) ** np.arange(4)[:, None], axis=1)
        if self.iterations < _FIRST_ITERATIONS:
            self.first = (sums + self.first).tolist()
        earlier = self.blocks.pop() if self.iterations % self.span else 0
        self.blocks.append((sums + earlier).tolist())
        self.iterations += 1
        due = self.iterations >= _LEAST_ITERATIONS and not self.iterations % (4 * self.span)
        if due and frames >= _LEAST_SHARE * most:
            flat = self.verdict() == "flat" and success >= _FEW_SUCCEED
            self.flat_looks = self.flat_looks + 1 if flat else 0
            self.reached = frames if self.flat_looks == _LOOKS else None

    def account(self, frames: int) -> str:
        """A sentence on why the run ended."""
        if self.reached is not None:
            return (
                f"Stopped at {frames:,} frames: the return had reached a plateau by "
                f"{self.reached:,}, and the rest was annealing."
            )
        how = _AT_THE_LIMIT[self.verdict()]
        return f"Stopped at its limit, after {frames:,} frames: {how}."

    def verdict(self) -> str:
        """`unlearned`, `rising` or `flat`, by the last quarter against the one before."""
        if not (quarter := len(self.blocks) // 4):
            return "rising"
        start = _Returns.of([self.first])
        before, now = map(
            _Returns.of, (self.blocks[-2 * quarter : -quarter], self.blocks[-quarter:])
        )
        if (gain := now.mean - start.mean) <= _CLEAR * math.hypot(start.error, now.error):
            return "unlearned"
        # Trials that all lose the same may only have learned to save the cost of acting.
        if now.mean + self.centre <= 0 and now.spread < _ALL_ALIKE * gain:
            return "rising"
        # A few trials far above the rest have found a reward that the others have yet to learn of.
        if _Returns.of(self.blocks[-2 * quarter :]).skew > _RARE_SUCCESSES:
            return "rising"
        rise, noise = now.mean - before.mean, math.hypot(before.error, now.error)
        # Large steps make the return wander, which annealing ends. It does not mend a collapse.
        if rise < -_COLLAPSE * gain:
            return "rising"
        # A rise that noise could hide is no plateau either.
        change = max(rise, noise)
        return (
            "flat" if change <= min(self.least_rise * gain, _OF_SPREAD * now.spread) else "rising"
        )
