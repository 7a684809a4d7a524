"""A belief that is a mixture of Gaussians, one for each subtask (Lee, Cho and Sung, 2023)."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.belief.encoder import Gaussians, Posterior, gaussian_kl
from beliefrl.belief.subsampling import Subsample
from beliefrl.nets.layers import MLP, Linear, relu, softplus
from beliefrl.nets.parts import Weighted
from beliefrl.nets.sequences import Hidden
from beliefrl.settings.values import NonNegative, Positive, Range, Width

Composition = Float[Array, "*batch subtask"]


@dataclass(frozen=True, kw_only=True)
class SubtaskConfig:
    subtasks: Annotated[int, Range(2, 1024)] = 5
    """K: how many subtasks a task is composed of."""
    layers: tuple[Width, ...] = (64,)
    """Hidden layers of the network for the composition, and of that for the latent."""
    temperature: Positive = 1.0
    """Temperature of the Gumbel-softmax sample of the composition."""
    categorical_weight: NonNegative = 1.0
    """Weight on the composition's KL to the uniform one, times belief.kl_weight."""
    occupancy_weight: NonNegative = 1.0
    """Weight on using high-numbered subtasks, times belief.kl_weight."""
    occupancy: Literal["exponential", "linear", "logarithmic"] = "exponential"
    """How the cost of a subtask rises with its number."""


class MixturePosterior(Posterior):
    """SDVT's belief: a composition y of subtasks, and a Gaussian latent z that depends on it."""

    to_logits: MLP
    to_posterior: MLP
    to_prior: Linear
    config: SubtaskConfig = eqx.field(static=True)

    def __init__(
        self, rng: np.random.Generator, config: SubtaskConfig, hidden: int, latent: int
    ) -> None:
        self.size, self.config, count = latent, config, config.subtasks
        self.to_logits = MLP(rng, [hidden, *config.layers, count], relu, 0.5)
        self.to_posterior = MLP(rng, [hidden + count, *config.layers, 2 * latent], relu, 0.5)
        self.to_prior = Linear(rng, count, 2 * latent, 1.0)

    def __call__(self, summary: Hidden, noise: Array | None = None) -> Gaussians:
        shares = self.composition(summary) if noise is None else self.sample(summary, noise)
        return self.given(summary, shares)

    def composition(self, summary: Hidden) -> Composition:
        return jax.nn.softmax(self.to_logits(summary))

    def sample(self, summary: Hidden, gumbel: Composition) -> Composition:
        """softmax((logits + noise) / temperature). Zero noise gives the composition itself."""
        noisy = jnp.abs(gumbel).sum(axis=-1, keepdims=True) > 0
        temperature = jnp.where(noisy, self.config.temperature, 1.0)
        return jax.nn.softmax((self.to_logits(summary) + gumbel) / temperature)

    def given(self, summary: Hidden, composition: Composition) -> Gaussians:
        """q(z | h, y)"""
        return _gaussian(self.to_posterior(jnp.concatenate([summary, composition], axis=-1)))

    def prior_of(self, composition: Composition) -> Gaussians:
        """p(z | y)"""
        return _gaussian(self.to_prior(composition))

    def beliefs_and_kl(
        self, summaries: Hidden, valid: Array, drawn: Subsample, key: PRNGKeyArray
    ) -> tuple[Gaussians, Weighted]:
        """For a sample y of the composition: KL(q(z | h, y) || p(z | y)), and the costs of y."""
        summary, config = drawn.take(summaries), self.config
        logits = self.to_logits(summary)
        sample = self.sample(summary, jax.random.gumbel(jax.random.fold_in(key, 0), logits.shape))
        belief = self.given(summary, sample)
        return belief, {
            "kl": (1.0, gaussian_kl(*belief, *self.prior_of(sample))),
            "categorical": (config.categorical_weight, categorical_kl(logits)),
            "occupancy": (config.occupancy_weight, occupancy(sample, config.occupancy)),
        }


def _gaussian(output: Float[Array, "*batch twice_latent"]) -> Gaussians:
    mean, raw = jnp.split(output, 2, axis=-1)
    # The floor keeps the logarithm finite.
    return mean, jnp.log(softplus(raw) + 1e-6) / 2


def categorical_kl(logits: Float[Array, "*batch subtask"]) -> Float[Array, "*batch"]:
    """KL(w || uniform) = log K - H(w), for w = softmax(logits)."""
    log_share = jax.nn.log_softmax(logits)
    return math.log(logits.shape[-1]) + (jnp.exp(log_share) * log_share).sum(axis=-1)


def occupancy(
    composition: Float[Array, "*batch subtask"],
    shape: Literal["exponential", "linear", "logarithmic"],
) -> Float[Array, "*batch"]:
    """sum_k c_k y_k for k = 1..K, where c_k is e^(k - K) log K, (k / K) log K or log k."""
    count = composition.shape[-1]
    number = np.arange(1, count + 1)
    costs = {
        "exponential": np.exp(number - count) * math.log(count),
        "linear": number / count * math.log(count),
        "logarithmic": np.log(number),
    }
    return composition @ costs[shape].astype(np.float32)
