"""Claims that stay valid however often they are looked at, so that playing can stop early."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float
from scipy.optimize import brentq
from scipy.special import betaln, xlog1py, xlogy

from beliefrl.verify.certificate import Claim
from beliefrl.verify.intervals import bernstein
from beliefrl.verify.properties import Property

_FIRST_LOOK, _TINY = 16, 1e-15


def anytime_interval(hits: int, count: int, risk: float) -> tuple[float, float]:
    """A confidence sequence: valid at all counts at once, except with `risk` (Robbins, 1970).

    It has each p for which the likelihood, averaged over Jeffreys' prior, is less than 1 / risk
    times that of p. Under the true p that ratio is a martingale, and Ville's inequality bounds it.
    """
    misses = count - hits
    least = betaln(hits + 0.5, misses + 0.5) - betaln(0.5, 0.5) + math.log(risk)

    def spare(p: float) -> float:
        return xlogy(hits, p) + xlog1py(misses, -p) - least

    def end(side: float) -> float:
        if spare(near := float(np.clip(side, _TINY, 1 - _TINY))) >= 0:
            return side
        return brentq(spare, near, np.clip(hits / count, _TINY, 1 - _TINY), xtol=1e-14)

    return end(0.0), end(1.0)


@dataclass
class Tally:
    """The running count and interval of one property, on all trials or on a region's."""

    asked: Property
    region: str | None
    risk: float
    precision: float
    hits: int = 0
    count: int = 0
    low: float = 0.0
    high: float = 1.0

    def add(self, outcomes: Bool[np.ndarray, " trial"]) -> None:
        """A settled claim stays as it is, so that more trials for others cannot reopen it."""
        if len(outcomes) and not self.settled:
            self.hits, self.count = self.hits + int(outcomes.sum()), self.count + len(outcomes)
            self.low, self.high = anytime_interval(self.hits, self.count, self.risk)

    @property
    def settled(self) -> bool:
        """A threshold near 0 or 1 needs a narrower interval before it is left undecided."""
        if self.asked.verdict(self.low, self.high) in ("holds", "fails"):
            return True
        limit = self.asked.threshold[1] if self.asked.threshold else 0
        width = min(self.precision, min(limit, 1 - limit) / 2 or self.precision)
        return self.high - self.low <= width

    def claim(self) -> Claim:
        return Claim(
            formula=self.asked.text,
            latent=None,
            low=self.low,
            high=self.high,
            observed=self.hits / max(self.count, 1),
            verdict=self.asked.verdict(self.low, self.high),
            region=self.region,
            episodes=self.count,
        )


def mean_return(
    returns: Float[np.ndarray, " trial"], ends: Sequence[float], risk: float, formula: str
) -> Claim:
    """From the first 16, 32, 64, ... returns. Each such count has its own share of the risk."""
    look = max(0, int(math.log2(len(returns) / _FIRST_LOOK)))
    first = returns[: _FIRST_LOOK << look]
    low, high = ends
    if len(returns) >= _FIRST_LOOK:
        low, high = bernstein(first, low, high, risk / (2 * (look + 1) * (look + 2)))
    observed = float(first.mean())
    return Claim(
        formula=formula, latent=None, low=low, high=high, observed=observed, episodes=len(first)
    )
