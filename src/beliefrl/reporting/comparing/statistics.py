"""Statistics for a few runs on each of several tasks (Agarwal et al., 2021).

Scores are one array of runs for each environment, and their numbers may differ. The bootstrap is
stratified: it redraws the runs within each environment.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

Runs = Float[np.ndarray, "*batch run"]
Scores = Sequence[Runs]
Values = Float[np.ndarray, "*batch"]
RESAMPLES = 2000


class Estimate(NamedTuple):
    """With a 95% percentile interval."""

    value: Values
    low: Values
    high: Values


def interquartile_mean(scores: Scores) -> Values:
    """The mean of the middle half of all runs."""
    ordered = np.sort(np.concatenate(scores, axis=-1), axis=-1)
    cut = ordered.shape[-1] // 4
    return ordered[..., cut : ordered.shape[-1] - cut].mean(axis=-1)


def mean(scores: Scores) -> Values:
    return np.mean([runs.mean(axis=-1) for runs in scores], axis=0)


def median(scores: Scores) -> Values:
    """The median of the environments' means."""
    return np.median([runs.mean(axis=-1) for runs in scores], axis=0)


def optimality_gap(scores: Scores) -> Values:
    """How far runs fall short of a score of 1."""
    return 1 - mean([np.minimum(runs, 1) for runs in scores])


def estimate(
    statistic: Callable[[Scores], Values], scores: Scores, resamples: int = RESAMPLES
) -> Estimate:
    """Leading axes, such as time, are redrawn together."""
    rng = np.random.default_rng(0)
    redrawn = [x[..., rng.integers(x.shape[-1], size=(resamples, x.shape[-1]))] for x in scores]
    return _with_interval(statistic(scores), statistic(redrawn))


def profile(scores: Scores, thresholds: Float[np.ndarray, " threshold"]) -> Estimate:
    """The share of runs that score above each threshold."""
    rng = np.random.default_rng(0)
    shares = sum((runs[None] > thresholds[:, None]) @ _weights(rng, len(runs)).T for runs in scores)
    shares = np.asarray(shares) / len(scores)
    return _with_interval(shares[:, 0], shares[:, 1:])


def improvement(scores: Scores, others: Scores) -> Estimate:
    """The chance that a run beats one of the others on a random environment. Ties count half."""
    rng, chances = np.random.default_rng(0), np.zeros(RESAMPLES + 1)
    for one, other in zip(scores, others, strict=True):
        wins = (1 + np.sign(one[:, None] - other[None])) / 2
        chances += ((_weights(rng, len(one)) @ wins) * _weights(rng, len(other))).sum(axis=1)
    return _with_interval(chances[0] / len(scores), chances[1:] / len(scores))


def _weights(rng: np.random.Generator, runs: int) -> Float[np.ndarray, "draw run"]:
    """Each run's share of the sample itself, and then of each resample."""
    even = np.full(runs, 1 / runs)
    return np.vstack([even, rng.multinomial(runs, even, RESAMPLES) / runs])


def _with_interval(value: Values, redrawn: Float[np.ndarray, "*batch draw"]) -> Estimate:
    return Estimate(value, *np.percentile(redrawn, (2.5, 97.5), axis=-1))
