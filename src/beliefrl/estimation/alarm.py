"""The alarm: running means of residual statistics (signs), against their usual extremes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

RATES = np.array([1 / 2, 1 / 10, 1 / 50], np.float32)
"""A fast mean sees a gross fault at once, and a slow one a slight fault in the end."""
_USUAL, _EXTREME, _LEAST_SPREAD, _LEAST_THRESHOLD = 0.5, 0.995, 0.1, 1.25
_KEPT = (1.0, 0.98)
"""The share of the surprise that stays for the next step, if it does not fade and if it does."""
Signs = Float[np.ndarray, "trial time sign"]
Valid = Bool[np.ndarray, "trial time"]


class Watch(NamedTuple):
    means: Float[Array, "rate sign"]
    surprise: Float[Array, "1"]
    """The highest score so far in the trial, which may decay. Above 1, the alarm is on."""


class Alarm(NamedTuple):
    offsets: Any
    """The mean of each sign in the family."""
    usual: Any
    """The highest that each running mean, and its negative, reach in a typical trial."""
    spreads: Any
    """How much further they may go."""

    @staticmethod
    def blank(signs: int) -> "Alarm":
        by_mean = np.ones((2, len(RATES), signs), np.float32)
        return Alarm(by_mean[0, 0], by_mean, by_mean)

    def start(self) -> Watch:
        return Watch(jnp.zeros(self.usual.shape[1:]), jnp.zeros(1))

    def step(self, watch: Watch, signs: Float[Array, " sign"], fades: bool) -> Watch:
        means = watch.means + RATES[:, None] * ((signs - self.offsets)[None] - watch.means)
        excess = (jnp.stack([means, -means]) - self.usual) / self.spreads
        return Watch(means, jnp.maximum(_KEPT[fades] * watch.surprise, excess.max()))

    def surprises(self, signs: Signs, valid: Valid, fades: bool) -> Float[np.ndarray, "trial time"]:
        """What `step` gives after each step of each trial."""
        offsets, usual, spreads = map(np.asarray, self)
        found = [np.zeros(len(signs), np.float32)]
        for means, goes_on in zip(_means(signs - offsets), valid.T, strict=True):
            excess = ((means - usual) / spreads).max(axis=(1, 2, 3))
            found.append(np.maximum(_KEPT[fades] * found[-1], excess * goes_on))
        return np.stack(found[1:], axis=1)


def fit_alarm(signs: Signs, valid: Valid) -> Alarm:
    """Fits each sign's offset and scale. `with_threshold` must follow, on other trials."""
    offsets, highest = signs[valid].mean(axis=0), np.zeros(())
    for means, goes_on in zip(_means(signs - offsets), valid.T, strict=True):
        highest = np.maximum(highest, means * goes_on[:, None, None, None])
    usual, extreme = np.quantile(highest, [_USUAL, _EXTREME], axis=0)
    # A sign that hardly moved in these trials must not outweigh the others.
    spreads = np.maximum(extreme - usual, _LEAST_SPREAD * np.sqrt(RATES)[:, None])
    return Alarm(*(x.astype(np.float32) for x in (offsets, usual, spreads)))


def with_threshold(alarm: Alarm, surprises: Float[np.ndarray, " trial"], rate: float) -> Alarm:
    """Scaled so that a fresh trial exceeds 1 with a chance of at most `rate`.

    This is the conformal quantile. With fewer than 1 / `rate` trials, it is the highest seen.
    """
    above = max(1, int(rate * (len(surprises) + 1)))
    # Trials without noise repeat exactly, and must not sit on the threshold.
    threshold = max(_LEAST_THRESHOLD, 1.01 * np.sort(surprises)[-above])
    return alarm._replace(spreads=np.float32(threshold) * alarm.spreads)


def _means(signs: Signs) -> Iterator[Float[np.ndarray, "trial 2 rate sign"]]:
    """At each step, the running means and their negatives."""
    means = np.zeros((len(signs), len(RATES), signs.shape[-1]), np.float32)
    for now in signs.swapaxes(0, 1):
        means = means + RATES[:, None] * (now[:, None] - means)
        yield np.stack([means, -means], axis=1)
