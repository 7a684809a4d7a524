"""A belief that is a mixture of Gaussians, one for each subtask (Lee, Cho and Sung, 2023)."""

from dataclasses import dataclass
from typing import Annotated, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from beliefrl.nets.gru import Hidden
from beliefrl.nets.layers import MLP, Linear, relu
from beliefrl.settings.values import NonNegative, Positive, Range, Width

Composition = Float[Array, "*batch subtask"]
Latent = Float[Array, "*batch latent"]


@dataclass(frozen=True, kw_only=True)
class SubtaskConfig:
    subtasks: Annotated[int, Range(2, 1024)] = 5
    """K: how many subtasks a task is composed of."""
    layers: tuple[Width, ...] = (64,)
    """Hidden layers of the network for the composition, and of that for the latent."""
    temperature: Positive = 1.0
    """Of the Gumbel-softmax sample of the composition."""
    categorical_weight: NonNegative = 1.0
    """Weight on the composition's KL to the uniform one, times belief.kl_weight."""
    occupancy_weight: NonNegative = 1.0
    """Weight on using high-numbered subtasks, times belief.kl_weight."""
    occupancy: Literal["exponential", "linear", "logarithmic"] = "exponential"
    """How the cost of a subtask rises with its number."""


class MixtureHeads(eqx.Module):
    to_logits: MLP
    to_posterior: MLP
    to_prior: Linear
    config: SubtaskConfig = eqx.field(static=True)

    def __init__(
        self, rng: np.random.Generator, config: SubtaskConfig, hidden: int, latent: int
    ) -> None:
        self.config, count = config, config.subtasks
        self.to_logits = MLP(rng, [hidden, *config.layers, count], relu, 0.5)
        self.to_posterior = MLP(rng, [hidden + count, *config.layers, 2 * latent], relu, 0.5)
        self.to_prior = Linear(rng, count, 2 * latent, 1.0)

    def composition(self, hidden: Hidden) -> Composition:
        return jax.nn.softmax(self.to_logits(hidden))

    def sample(self, hidden: Hidden, gumbel: Composition) -> Composition:
        """softmax((logits + noise) / temperature). Zero noise gives the composition itself."""
        noisy = jnp.abs(gumbel).sum(axis=-1, keepdims=True) > 0
        temperature = jnp.where(noisy, self.config.temperature, 1.0)
        return jax.nn.softmax((self.to_logits(hidden) + gumbel) / temperature)

    def posterior(self, hidden: Hidden, composition: Composition) -> tuple[Latent, Latent]:
        """(mean, log standard deviation) of q(z | h, y)"""
        return _gaussian(self.to_posterior(jnp.concatenate([hidden, composition], axis=-1)))

    def prior(self, composition: Composition) -> tuple[Latent, Latent]:
        """(mean, log standard deviation) of p(z | y)"""
        return _gaussian(self.to_prior(composition))


def _gaussian(output: Float[Array, "*batch twice_latent"]) -> tuple[Latent, Latent]:
    mean, raw = jnp.split(output, 2, axis=-1)
    # softplus, in operations that export. The floor keeps the logarithm finite.
    variance = (raw + jnp.abs(raw)) / 2 + jnp.log(1 + jnp.exp(-jnp.abs(raw)))
    return mean, jnp.log(variance + 1e-6) / 2
