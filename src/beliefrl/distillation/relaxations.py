"""Concrete relaxations of bits and choices (Maddison, Mnih and Teh, 2017)."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

Bits = Float[Array, "*batch bit"]
Choices = Float[Array, "*batch choice"]


def logistic(uniform: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    uniform = jnp.clip(uniform, 1e-6, 1 - 1e-6)
    return jnp.log(uniform / (1 - uniform))


def gumbel(uniform: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return -jnp.log(-jnp.log(jnp.clip(uniform, 1e-6, 1 - 1e-6)))


def bernoulli_log_prob(bits: Bits, logits: Bits) -> Float[Array, "*batch"]:
    return (bits * logits - jax.nn.softplus(logits)).sum(axis=-1)


def concrete_log_density(u: Bits, logits: Bits, temperature: ArrayLike) -> Float[Array, "*batch"]:
    """Of u = (logits + logistic noise) / temperature; the relaxed bit is sigmoid(u)."""
    size = jnp.abs(temperature * u - logits)
    return (jnp.log(temperature) - size - 2 * jnp.log1p(jnp.exp(-size))).sum(axis=-1)


def marginal_entropy(
    u: Float[Array, "row bit"], logits: Float[Array, "row bit"], temperature: ArrayLike
) -> Float[Array, ""]:
    """-mean_i log mean_j q(b_i | logits_j), with q the density of b = sigmoid(u) on (0, 1).

    The Jacobian of the sigmoid stays in: it is what pushes against saturation.
    """
    pairs = concrete_log_density(u[:, None], logits[None], temperature)
    bits = jnp.clip(jax.nn.sigmoid(u), 1e-7, 1 - 1e-7)
    jacobian = jnp.log(bits * (1 - bits)).sum(axis=-1)
    return -(jax.nn.logsumexp(pairs, axis=1) - math.log(len(u)) - jacobian).mean()


def choice_log_density(y: Choices, logits: Choices, temperature: ArrayLike) -> Array:
    """The log density of y = log softmax((logits + Gumbel noise) / temperature)."""
    count = y.shape[-1]
    constant = math.lgamma(count) + (count - 1) * jnp.log(temperature)
    return constant + jax.nn.log_softmax(logits - temperature * y).sum(axis=-1)


def straight_through(u: Bits) -> Bits:
    """Whole bits, with the gradient of sigmoid(u)."""
    soft = jax.nn.sigmoid(u)
    return (u > 0) + soft - jax.lax.stop_gradient(soft)


def imbalance(
    logits: Float[Array, "batch bit"], counted: Float[Array, " batch"]
) -> Float[Array, ""]:
    """The sum over bits of -log(4 p (1 - p)), where p is a bit's mean chance in the counted rows.

    Unlike an entropy, it still pulls hard on a bit that is nearly always the same.
    """
    chances = (counted @ jax.nn.sigmoid(logits) + 1e-6) / (counted.sum() + 2e-6)
    return -jnp.log(4 * chances * (1 - chances)).sum()
