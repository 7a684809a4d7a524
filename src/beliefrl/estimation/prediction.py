"""How a predicted step compares with the one that came."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from beliefrl.core.trials import Transition
from beliefrl.estimation.model import NEXT_COMPONENTS
from beliefrl.nets.normaliser import Inputs, Normaliser

_SHARPEST = 0.01
"""The least predicted scale, standardised. Noiseless steps would otherwise dominate the loss."""
_MOST_PAIRS = 64


class Prediction:
    """The change of each real entry, and the reward, as a mixture; discrete entries by chances.

    Components are Student's t with two degrees of freedom, as plants often jump without warning.
    """

    def __init__(self, scales: Normaliser, outputs: Float[Array, "*batch _"], seen: Inputs) -> None:
        self._scales, self._seen, kinds = scales, seen, scales.observation_categories
        self._real = [not count for count in kinds]
        self._came = jnp.concatenate([_picked(seen["change"], self._real), seen["reward"]], axis=-1)
        size = self._came.shape[-1] * 3 * NEXT_COMPONENTS
        # Components come first, since a short last axis would not vectorise.
        parts = jnp.split(outputs[..., :size], 3 * NEXT_COMPONENTS, axis=-1)
        logits, self._means, spreads = (jnp.stack(parts[i::3]) for i in range(3))
        weights = jnp.exp(jnp.clip(logits, -20, 20))
        self._weights = weights / weights.sum(axis=0, keepdims=True)
        self._spreads = _SHARPEST + jnp.exp(jnp.minimum(spreads, 3))
        self._errors = (self._came[None] - self._means) / self._spreads
        self._roots = jax.lax.rsqrt(2 + self._errors**2)
        self._choices = _of_choices(kinds, outputs[..., size:], seen) if any(kinds) else None

    def loss(self) -> Float[Array, "*batch"]:
        """The negative log likelihood, as a mean over the entries."""
        densities = (self._weights * self._roots**3 / self._spreads).sum(axis=0)
        total = -jnp.log(densities + 1e-20).sum(axis=-1)
        total = total if self._choices is None else total + self._choices[0]
        return total / (len(self._scales.observation_categories) + 1)

    def signs(self, steps: Transition, fades: bool) -> Float[Array, "*batch sign"]:
        """Residual statistics, whose means shift if the plant differs from the model."""
        weights, came = self._weights, self._came
        mean, spread = (weights * self._means).sum(0), 1 / (weights / self._spreads).sum(0)
        # Where the truth fell in the prediction: uniform from -1 to 1, if the model is right.
        bias = (weights * self._errors * self._roots).sum(axis=0)
        too_far, too_near = -jnp.log(1.0001 - jnp.abs(bias)), -jnp.log(jnp.abs(bias) + 0.02)
        # By what share a change differs from a foreseen one that stands out of the noise.
        gain = (came - mean) * mean / (mean**2 + came**2 + (3 * spread) ** 2)
        # A stuck sensor repeats itself, which is just what a model expects of a calm plant.
        frozen = _picked(1.0 * (steps.observation == steps.next_observation), self._real)
        # The model may widen its prediction and so hide noise from the others.
        miss = jnp.log(jnp.abs(came - mean) + _SHARPEST)
        signs = [bias, too_far, too_near, gain, miss, frozen]
        # An actuator that is weak or strong errs along its action.
        actions = jnp.tanh(2 * self._seen["action"])
        signs += [bias * actions[..., i : i + 1] for i in range(_paired(self._scales))]
        if fades:
            # A steady state is easy to predict, even one that takes more effort than any known.
            signs.append(self._seen["action"])
        return jnp.concatenate(signs + ([self._choices[1][..., None]] if self._choices else []), -1)


def sign_count(scales: Normaliser, fades: bool) -> int:
    kinds, efforts = scales.observation_categories, fades * scales.sizes["action"]
    return (5 + _paired(scales)) * (kinds.count(0) + 1) + kinds.count(0) + efforts + any(kinds)


def _paired(scales: Normaliser) -> int:
    actions = scales.sizes["action"]
    return actions * (actions * (scales.observation_categories.count(0) + 1) <= _MOST_PAIRS)


def _of_choices(kinds: tuple[int, ...], logits: Array, seen: Inputs) -> tuple[Array, Array]:
    """The loss, and how far it is above the one that the model expected."""
    counts = np.array([count for count in kinds if count])
    hot = _picked(seen["next_state"], [bool(x) for x in kinds for _ in range(x or 1)])
    groups: Any = np.repeat(np.eye(len(counts), dtype=np.float32), counts, axis=0)
    weights = jnp.exp(jnp.clip(logits, -20, 20))
    shares = weights / (weights @ groups @ groups.T)
    losses = -jnp.log(shares + 1e-6)
    return (hot * losses).sum(axis=-1), ((hot - shares) * losses).sum(axis=-1)


def _picked(x: Array, wanted: list[bool]) -> Array:
    """The wanted entries of the last axis. It uses slices, which an export can hold."""
    edges = np.flatnonzero(np.diff([False, *wanted, False])).reshape(-1, 2).tolist()
    return jnp.concatenate([x[..., start:stop] for start, stop in edges or [[0, 0]]], axis=-1)
