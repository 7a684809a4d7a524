"""A network whose output is a mixture of Gaussians."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from beliefrl.errors import UsageError
from beliefrl.nets.layers import MLP, relu
from beliefrl.settings.values import Count, Positive

Limits = Float[Array, "2"] | None
"""If given, the means are clipped softly to these."""


@dataclass(frozen=True, kw_only=True)
class MixtureConfig:
    components: Count = 1
    """Gaussians in the mixture."""
    full_covariance: bool = False
    """Let the entries of each depend on each other."""
    min_scale: Positive = 0.1
    """Least standard deviation, in standardised units. A constant would else have no bound."""
    max_scale: Positive | None = None
    """Greatest standard deviation."""

    def __post_init__(self) -> None:
        if self.max_scale is not None and self.max_scale < self.min_scale:
            raise UsageError("A decoder's max_scale is below its min_scale. Raise it.")


class Mixture(eqx.Module):
    network: MLP
    size: int = eqx.field(static=True)
    config: MixtureConfig = eqx.field(static=True)

    def __init__(
        self, rng: np.random.Generator, config: MixtureConfig, sizes: Sequence[int]
    ) -> None:
        """`sizes` runs from the input over the hidden layers to the variable."""
        self.size, self.config = sizes[-1], config
        each = 1 + 2 * self.size + config.full_covariance * self.size**2
        self.network = MLP(rng, [*sizes[:-1], config.components * each], relu, output_gain=0.3)

    def mean(
        self, inputs: Float[Array, "*batch inputs"], limits: Limits = None
    ) -> Float[Array, "*batch size"]:
        logits, means, _, _ = self._parameters(inputs, limits)
        if self.config.components == 1:
            return means[..., 0, :]
        return (jax.nn.softmax(logits, axis=-2) * means).sum(axis=-2)

    def log_prob(
        self,
        inputs: Float[Array, "*batch inputs"],
        value: Float[Array, "*batch size"],
        limits: Limits = None,
    ) -> Float[Array, "*batch"]:
        """With full covariance, each entry's error is corrected by those before it."""
        logits, means, raw_scales, coupling = self._parameters(inputs, limits)
        low, high = self.config.min_scale, self.config.max_scale
        spread = jax.nn.softplus(raw_scales) if high is None else jax.nn.sigmoid(raw_scales)
        scales = low + (1 if high is None else high - low) * spread
        errors = value[..., None, :] - means
        if self.config.full_covariance:
            lower = jnp.tril(coupling.reshape(*errors.shape, self.size), -1)
            errors += (lower * errors[..., None, :]).sum(axis=-1)
        each = -((errors / scales) ** 2 / 2 + jnp.log(scales) + math.log(2 * math.pi) / 2).sum(-1)
        if self.config.components == 1:
            return each[..., 0]
        return jax.nn.logsumexp(each + jax.nn.log_softmax(logits[..., 0]), axis=-1)

    def _parameters(self, inputs: Array, limits: Limits) -> list[Array]:
        outputs = self.network(inputs).reshape(*inputs.shape[:-1], self.config.components, -1)
        logits, means, *spreads = jnp.split(outputs, [1, 1 + self.size, 1 + 2 * self.size], axis=-1)
        return [logits, means if limits is None else soft_clip(means, *limits), *spreads]


def soft_clip(x: Float[Array, "*shape"], low: Array, high: Array) -> Float[Array, "*shape"]:
    """Within the limits, with corners that are rounded over a fiftieth of their distance."""
    corner = (high - low) / 50 + 1e-6
    above_low, above_high = (jax.nn.softplus((x - end) / corner) for end in (low, high))
    return low + corner * (above_low - above_high)
