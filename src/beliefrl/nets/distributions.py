"""Action distributions. Each turns given noise into an action; zero noise gives its mode."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Action = Float[Array, "*batch action"]


class Categorical(NamedTuple):
    """Independent choices among `counts[i]` options each. Noise is Gumbel."""

    logits: Float[Array, "*batch options"]
    counts: tuple[int, ...]

    def sample(self, noise: Float[Array, "*batch options"]) -> Action:
        choices = [part.argmax(axis=-1) for part in self._split(self.logits + noise)]
        return jnp.stack(choices, axis=-1).astype(jnp.float32)

    def log_prob(self, action: Action) -> Float[Array, "*batch"]:
        terms = [
            (jax.nn.log_softmax(part) * jax.nn.one_hot(action[..., i].astype(int), count)).sum(-1)
            for i, (part, count) in enumerate(
                zip(self._split(self.logits), self.counts, strict=True)
            )
        ]
        return sum(terms[1:], terms[0])

    def entropy(self) -> Float[Array, "*batch"]:
        log_p = jnp.concatenate([jax.nn.log_softmax(p) for p in self._split(self.logits)], axis=-1)
        return -(jnp.exp(log_p) * log_p).sum(axis=-1)

    def magnitude(self) -> Float[Array, "*batch"]:
        """Discrete actions have no size."""
        return jnp.zeros(self.logits.shape[:-1])

    def _split(self, values: Array) -> list[Array]:
        return jnp.split(values, np.cumsum(self.counts)[:-1], axis=-1)


class Gaussian(NamedTuple):
    """Diagonal and unsquashed: samples are clipped to their bounds afterwards."""

    mean: Action
    log_std: Action

    def sample(self, noise: Action) -> Action:
        return self.mean + jnp.exp(self.log_std) * noise

    def log_prob(self, action: Action) -> Float[Array, "*batch"]:
        noise = (action - self.mean) * jnp.exp(-self.log_std)
        return -(noise**2 / 2 + self.log_std + math.log(2 * math.pi) / 2).sum(axis=-1)

    def entropy(self) -> Float[Array, "*batch"]:
        return (self.log_std + math.log(2 * math.pi * math.e) / 2).sum(axis=-1)

    def magnitude(self) -> Float[Array, "*batch"]:
        """E |a|^2 / 2. Up to a constant, this minus the entropy is the KL to N(0, I)."""
        return (self.mean**2 + jnp.exp(2 * self.log_std)).sum(axis=-1) / 2


class TanhGaussian(NamedTuple):
    """a = tanh u, for u from a diagonal Gaussian (Haarnoja et al., 2018)."""

    mean: Action
    log_std: Action

    def sample(self, noise: Action) -> Action:
        return jnp.tanh(self.mean + jnp.exp(self.log_std) * noise)

    def log_prob_of_sample(self, noise: Action) -> Float[Array, "*batch"]:
        """log N(u) - log(1 - tanh^2 u), written in u so that it stays exact at the bounds."""
        size = jnp.abs(self.mean + jnp.exp(self.log_std) * noise)
        log_slope = 2 * (math.log(2) - size - jnp.log(1 + jnp.exp(-2 * size)))
        return -(noise**2 / 2 + self.log_std + math.log(2 * math.pi) / 2 + log_slope).sum(axis=-1)
