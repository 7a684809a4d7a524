"""Action distributions. Each turns given noise into an action; zero noise gives its mode."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

Action = Float[Array, "*batch action"]
_FORBIDDEN = -1e9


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


def combinations(counts: tuple[int, ...]) -> Float[np.ndarray, "combination choice"]:
    return np.indices(counts, np.float32).reshape(len(counts), -1).T


def combination_index(choices: Action, counts: tuple[int, ...]) -> Int[Array, "*batch"]:
    """The row of `combinations` that holds these choices."""
    return jnp.ravel_multi_index(jnp.unstack(choices.astype(int), axis=-1), counts, mode="clip")


def combination(choices: Action, counts: tuple[int, ...]) -> Float[Array, "*batch combination"]:
    """One-hot, in the order of `combinations`."""
    strides = np.array([math.prod(counts[i + 1 :]) for i in range(len(counts))], np.float32)
    index, shape = choices @ strides, (*choices.shape[:-1], math.prod(counts))
    return 1.0 * (index[..., None] == jax.lax.broadcasted_iota(jnp.float32, shape, index.ndim))


def masked(values: Array, mask: Array | None) -> Array:
    """Logits or values, with the forbidden ones so low that they are never chosen."""
    return values if mask is None else jnp.where(mask > 0, values, _FORBIDDEN)


def joint_mask(
    mask: Float[Array, "*batch option"], counts: tuple[int, ...]
) -> Float[Array, "*batch combination"]:
    """A combination is allowed if each of its choices is."""
    if len(counts) == 1:
        return mask
    options = np.cumsum(counts) - counts + combinations(counts).astype(int)
    uses = np.eye(sum(counts), dtype=np.float32)[options].sum(axis=1)
    return 1.0 * (1.0 * (mask > 0) @ uses.T > len(counts) - 0.5)


class JointCategorical(NamedTuple):
    """One choice among all combinations of `counts[i]` options each. Noise is Gumbel."""

    logits: Float[Array, "*batch combination"]
    counts: tuple[int, ...]

    def sample(self, noise: Float[Array, "*batch combination"]) -> Action:
        index = (self.logits + noise).argmax(axis=-1)[..., None].astype(jnp.float32)
        if len(self.counts) == 1:
            return index
        return combination(index, self.logits.shape[-1:]) @ combinations(self.counts)

    def log_prob(self, action: Action) -> Float[Array, "*batch"]:
        return (jax.nn.log_softmax(self.logits) * combination(action, self.counts)).sum(axis=-1)

    def entropy(self) -> Float[Array, "*batch"]:
        return Categorical(self.logits, self.logits.shape[-1:]).entropy()

    def magnitude(self) -> Float[Array, "*batch"]:
        return jnp.zeros(self.logits.shape[:-1])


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


class Hybrid(NamedTuple):
    """Choices beside real numbers, which have a count of 0. Noise is Gumbel, then Gaussian."""

    choices: Categorical
    reals: Gaussian
    counts: tuple[int, ...]

    def sample(self, noise: Float[Array, "*batch noise"]) -> Action:
        gumbel, normal = jnp.split(noise, [sum(self.counts)], axis=-1)
        whole, real = self._places
        return self.choices.sample(gumbel) @ whole + self.reals.sample(normal) @ real

    def log_prob(self, action: Action) -> Float[Array, "*batch"]:
        whole, real = self._places
        return self.choices.log_prob(action @ whole.T) + self.reals.log_prob(action @ real.T)

    def entropy(self) -> Float[Array, "*batch"]:
        return self.choices.entropy() + self.reals.entropy()

    def magnitude(self) -> Float[Array, "*batch"]:
        return self.reals.magnitude()

    @property
    def _places(self) -> tuple[np.ndarray, np.ndarray]:
        rows, whole = np.eye(len(self.counts), dtype=np.float32), np.array(self.counts) > 0
        return rows[whole], rows[~whole]


Distribution = Categorical | JointCategorical | Gaussian | Hybrid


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
