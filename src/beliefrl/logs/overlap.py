"""How far the tasks' logs cover the same states.

Where they do not, two explanations fit: different tasks, or one task that pays in both places
(MDP ambiguity; Dorfman et al., 2021).
"""

import numpy as np
from jaxtyping import Float

from beliefrl.logs.table import Logs

_REGIONS, _SAMPLE, _STEPS_PER_TASK, _MOST_STEPS = 128, 20_000, 50_000, 2_000_000
# A region counts as covered from this part of an even share: a chance visit teaches too little.
_COVERED, _AMBIGUOUS_BELOW = 0.2, 0.9


def overlap(logs: Logs) -> float | None:
    """The share of one task's steps that end in regions which another task has covered.

    It is the mean over ordered pairs of training tasks; None if there is no pair.
    """
    tasks = np.flatnonzero(~logs.held_out)
    if len(tasks) < 2:
        return None
    rng, borders = np.random.default_rng(0), logs.borders[logs.first_episodes]
    most = max(100, min(_STEPS_PER_TASK, _MOST_STEPS // len(tasks)))
    rows = [
        borders[task] + rng.choice(count, min(count, most), replace=False)
        for task, count in zip(tasks, np.diff(borders)[tasks], strict=True)
    ]
    states, everyone = logs.steps.next_observation, np.concatenate(rows)
    sample = states[rng.choice(everyone, _SAMPLE)].astype(float)
    mean, std = sample.mean(axis=0), sample.std(axis=0) + 1e-30
    # Short logs get fewer regions, or they could not fill them even by acting alike.
    count = int(np.clip(len(everyone) / len(tasks) / 20, 4, _REGIONS))
    centres = _spread_out((sample - mean) / std, count)
    shares = np.zeros((len(tasks), len(centres)))
    for share, own in zip(shares, rows, strict=True):
        distances = (centres**2).sum(axis=1) - 2 * ((states[own] - mean) / std) @ centres.T
        share[:] = np.bincount(distances.argmin(axis=1), minlength=len(centres)) / len(own)
    covered = shares >= _COVERED / len(centres)
    by_others = covered.sum(axis=0) - covered
    return float((shares * by_others).sum(axis=1).mean() / (len(tasks) - 1))


def ambiguity_warning(value: float | None, remedied: bool = False) -> str | None:
    if value is None or value >= _AMBIGUOUS_BELOW:
        return None
    remedy = (
        "If tasks differ only in their rewards, train with --reward or --mixing.rewards learned. "
        "Otherwise log with varied starts, or run each controller on other tasks too."
    )
    return (
        f"The logs are ambiguous: only {value:.0%} of a task's steps lie where another task has "
        "often been, so an agent may not learn to rule a task out. "
        + ("Training remedies that by borrowing steps." if remedied else remedy)
    )


def _spread_out(points: Float[np.ndarray, "point size"], count: int) -> np.ndarray:
    """Each next centre is the point farthest from the others, so regions are alike in size."""
    centres: list[np.ndarray] = []
    nearest = np.full(len(points), np.inf)
    while len(centres) < count and nearest.max() > 0:
        centres.append(points[nearest.argmax()])
        nearest = np.minimum(nearest, ((points - centres[-1]) ** 2).sum(axis=1))
    return np.array(centres)
