"""Confidence limits that hold for every number of independent samples."""

import math
from bisect import bisect_left
from collections.abc import Callable

import numpy as np
from jaxtyping import Float
from scipy.special import betaincinv

MOST_SAMPLES = 10**12


def clopper_pearson(hits: float, count: int, risk: float) -> tuple[float, float]:
    """The exact two-sided interval for a probability, at confidence 1 - `risk`."""
    low = betaincinv(hits, count - hits + 1, risk / 2) if hits > 0 else 0
    high = betaincinv(hits + 1, count - hits, 1 - risk / 2) if hits < count else 1
    return float(low), float(high)


def bernstein(
    samples: Float[np.ndarray, " sample"], least: float, most: float, risk: float
) -> tuple[float, float]:
    """Empirical Bernstein bounds on a mean; each fails with `risk` (Maurer and Pontil, 2009)."""
    count, log = len(samples), math.log(2 / risk)
    margin = math.sqrt(2 * samples.var(ddof=1) * log / count)
    margin += 7 * (most - least) * log / (3 * (count - 1))
    return max(least, float(samples.mean()) - margin), min(most, float(samples.mean()) + margin)


def samples_for(width: float, probability: float, risk: float) -> int:
    """The fewest samples for a Clopper-Pearson interval this narrow, at this hit rate."""
    return samples_until(lambda low, high: high - low <= width, probability, risk)


def samples_until(suits: Callable[[float, float], bool], probability: float, risk: float) -> int:
    """The fewest samples whose interval satisfies `suits`, up to `MOST_SAMPLES`."""

    def enough(count: int) -> bool:
        return count >= MOST_SAMPLES or suits(*clopper_pearson(probability * count, count, risk))

    plenty = 1
    while not enough(plenty):
        plenty *= 2
    return bisect_left(range(plenty), True, lo=plenty // 2 + 1, key=enough)
