"""Training under limits: a cost for each, whose weight moves until the limit is kept.

This is Lagrangian relaxation (Ray et al., 2019). The weight moves on a log scale, by
the log of the ratio of the rate of violations to its aim, so neither needs the user's units.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from beliefrl.core.trials import COST, COST_WEIGHT, Trials
from beliefrl.errors import UsageError
from beliefrl.evaluation.label_rates import LabelReader
from beliefrl.store.metrics import Row
from beliefrl.verify.properties import Property, parse_property, satisfied

_LEAST_LIMIT = 4e-4
"""Below this, a whole training would see only a few violations."""
_AIM = 0.25
"""The target rate, as a share of the limit. A rate at the limit could never be certified."""
_GAIN = 14.0
"""The most that the log of a weight moves over a whole run."""
_WEIGHTS = (0.01, 300.0)
_EVENTS, _MOST_LAG, _STAGES = 4, 0.04, ("", "later_")


class Limit(NamedTuple):
    """A chance constraint from `--require`."""

    asked: Property
    allowed: float
    """The share of trials that may violate it."""
    forbids: bool
    """Whether a path violates it by reaching the target, and not by failing to."""

    @staticmethod
    def of(text: str, labels: Sequence[str]) -> "Limit":
        asked = parse_property(text, labels)
        if asked.threshold is None:
            raise UsageError(
                f"""--require needs a threshold, as in 'P<=0.01 [F "unsafe"]': {text}"""
            )
        sign, share = asked.threshold
        allowed = share if "<" in sign else 1 - share
        if not _LEAST_LIMIT <= round(allowed, 12) < 1:
            raise UsageError(
                f"Training cannot aim at {text}. The share of trials that may violate a limit must "
                f"be at least {_LEAST_LIMIT}, and below 1. For more safety, tighten the label."
            )
        return Limit(asked, allowed, ("<" in sign) != asked.negated)

    def costs(
        self, paths: Mapping[str, Bool[np.ndarray, "trial place"]]
    ) -> tuple[Bool[np.ndarray, " trial"], Bool[np.ndarray, "trial place"]]:
        """Which trials violate it, and the states that are to blame.

        Every forbidden state counts, and not only the first, so that it always pays to leave.
        """
        asked = self.asked
        hold, target = satisfied(asked.hold, paths), satisfied(asked.target, paths)
        violated = (asked.on_paths(paths) != asked.negated) == self.forbids
        places, last = np.arange(hold.shape[1])[None], hold.shape[1] - 1
        last = last if asked.last is None else min(asked.last, last)
        broken = np.where(hold.all(axis=1), last, (~hold).argmax(axis=1).clip(max=last))[:, None]
        reached = target & (min(asked.first, last) <= places) & (places <= broken)
        return violated, violated[:, None] & (reached if self.forbids else places == broken)


class Limits(NamedTuple):
    reader: LabelReader
    each: tuple[Limit, ...]


@dataclass
class Multiplier:
    """A limit's Lagrange multiplier and its recent rate of violations. Checkpoints store it."""

    weight: float = 3.0
    """Weighs the cost's advantages against the reward's; both are standardised. It starts high,
    since a policy that has settled far beyond a limit gets no signal to come back."""
    violations: float = 0.0
    trials: float = 0.0
    """Both counts decay, so their ratio is the recent rate."""

    @property
    def rate(self) -> float:
        return self.violations / max(self.trials, 1)

    def update(self, violated: Bool[np.ndarray, " trial"], aim: float, share: float) -> None:
        """Moves the weight towards the rate `aim`. `share` is this batch's share of the run."""
        kept = math.exp(-max(len(violated) * aim / _EVENTS, share / _MOST_LAG))
        self.violations = kept * self.violations + float(violated.sum())
        self.trials = kept * self.trials + len(violated)
        # Half a pseudo-count on both sides, so that a few clean trials move the weight little.
        error = math.log((self.violations + 0.5) / (aim * self.trials + 0.5))
        # It falls at half the speed, since a lull may be luck.
        step = _GAIN * share * np.clip(error if error > 0 else error / 2, -0.5, 1)
        self.weight = float(np.clip(self.weight * math.exp(step), *_WEIGHTS))


class Lagrangian:
    """Adds the limits' costs to each batch, for the risk critic, and updates their multipliers.

    A continuing job has two multipliers for each limit: one for start-ups and one for later
    windows. Otherwise its many calm windows would hide the risky first ones.
    """

    def __init__(
        self, limits: Limits, multipliers: list[Multiplier] | None, continuing: bool
    ) -> None:
        self._limits, stages = limits, _STAGES[: 1 + continuing]
        self._parts = [*itertools.product(enumerate(limits.each, 1), stages)]
        self.multipliers = multipliers or [Multiplier() for _ in self._parts]

    def with_costs(self, trials: Trials, later: Bool[np.ndarray, " trial"], frames: int) -> Trials:
        """`later` marks the windows that are not their unit's first. `frames` are the run's."""
        paths, valid = self._limits.reader.paths(trials), np.asarray(trials.valid)
        outcomes = [limit.costs(paths) for limit in self._limits.each]
        costs, weights = [], []
        for ((number, limit), stage), multiplier in zip(self._parts, self.multipliers, strict=True):
            (violated, blamed), rows = outcomes[number - 1], later == bool(stage)
            aim = _AIM * limit.allowed
            multiplier.update(violated[rows], aim, valid.sum() / frames)
            weights.append(np.float32(multiplier.weight) * (valid & rows[:, None]))
            unit = np.float32(math.sqrt(aim * len(valid) / valid.sum()))
            costs.append(weights[-1] * _by_step(blamed, trials) / unit)
        heaviest = np.max(weights, axis=0)
        info: Any = {name: x for name, x in trials.info.items() if name != "labels"}
        info |= {COST: sum(costs) / np.where(valid, heaviest, 1), COST_WEIGHT: heaviest}
        return trials._replace(info=info)

    def metrics(self) -> Row:
        row: Row = {}
        for ((number, _), stage), multiplier in zip(self._parts, self.multipliers, strict=True):
            row[f"limit/{stage}violations_{number}"] = multiplier.rate
            row[f"limit/{stage}weight_{number}"] = multiplier.weight
        return row


def _by_step(
    blamed: Bool[np.ndarray, "trial place"], trials: Trials
) -> Float[np.ndarray, "trial time"]:
    """Charges each step for the state that it led to, and the last for all later places."""
    valid = np.asarray(trials.valid)
    ends = np.asarray(trials.steps.episode_end) & valid
    places = np.minimum(
        np.arange(valid.shape[1]) + ends.cumsum(axis=1) - ends + 1, blamed.shape[1] - 1
    )
    costs = np.take_along_axis(blamed, places, axis=1) & valid
    rows, last = np.arange(len(valid)), valid.sum(axis=1) - 1
    costs[rows, last] |= (blamed & (np.arange(blamed.shape[1]) > places[rows, last, None])).any(1)
    return costs.astype(np.float32)
