"""The terms of VariBAD's evidence lower bound (Zintgraf et al., 2020)."""

import math
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

RewardLikelihood = Literal["squared", "bernoulli", "categorical"]


def belief_kl(
    mean: Float[Array, "trial time latent"],
    log_std: Float[Array, "trial time latent"],
    prior: Literal["previous", "fixed"] = "previous",
) -> Float[Array, "trial time"]:
    """Cost of each belief update: KL(q_t || q_{t-1}) with q_{-1} = N(0, I), or KL to N(0, I)."""
    if prior == "previous":
        old_mean, old_log_std = (
            jnp.pad(x[:, :-1], ((0, 0), (1, 0), (0, 0))) for x in (mean, log_std)
        )
    else:
        old_mean = old_log_std = jnp.zeros_like(mean)
    return gaussian_kl(mean, log_std, old_mean, old_log_std)


def gaussian_kl(
    mean: Float[Array, "*batch latent"],
    log_std: Float[Array, "*batch latent"],
    prior_mean: Float[Array, "*batch latent"],
    prior_log_std: Float[Array, "*batch latent"],
) -> Float[Array, "*batch"]:
    """KL(q || p) = sum_i log(s'/s) + (s^2 + (m - m')^2) / (2 s'^2) - 1/2

    for q = N(m, diag s^2) and p = N(m', diag s'^2).
    """
    log_ratio = log_std - prior_log_std
    shift = (mean - prior_mean) * jnp.exp(-prior_log_std)
    return jnp.sum((jnp.expm1(2 * log_ratio) + shift**2) / 2 - log_ratio, axis=-1)


def reward_statistics(
    likelihood: RewardLikelihood,
    standardised: Float[Array, "*batch"],
    reward_class: Int[Array, "*batch"],
    classes: int,
) -> list[Float[Array, "*batch"]]:
    """A reward's loss is `reward_statistics` . `reward_coefficients`.

    Being linear in the statistics, it can be summed over many steps before decoding.
    """
    if likelihood == "squared":
        return [jnp.ones_like(standardised), standardised, standardised**2]
    return [1.0 * (reward_class == index) for index in range(classes)]


def reward_coefficients(
    likelihood: RewardLikelihood, output: Float[Array, "*batch output"]
) -> list[Float[Array, "*batch"]]:
    """(p^2, -2 p, 1) for the squared error of a prediction p; else -log P of each class."""
    if likelihood == "categorical":
        return list(jnp.unstack(-jax.nn.log_softmax(output), axis=-1))
    output = output[..., 0]
    if likelihood == "squared":
        return [output**2, -2 * output, jnp.ones_like(output)]
    # softplus(x) = -log sigmoid(-x), written so that XLA vectorises it.
    miss = (output + jnp.abs(output)) / 2 + jnp.log(1 + jnp.exp(-jnp.abs(output)))
    return [miss, miss - output]


def gaussian_nll(
    output: Float[Array, "*batch twice_size"], target: Float[Array, "*#batch size"]
) -> Float[Array, "*batch"]:
    """-log N(target; mean, std^2), averaged over dimensions, for output = (mean, raw std).

    std = 0.05 + softplus(raw): without the floor, deterministic dynamics would have no optimum.
    """
    mean, raw = jnp.split(output, 2, axis=-1)
    std = 0.05 + jax.nn.softplus(raw)
    return (((target - mean) / std) ** 2 / 2 + jnp.log(std)).mean(-1) + math.log(2 * math.pi) / 2


class Terms(eqx.Module):
    """Which of the terms of a sum are computed."""

    position: Int[Array, "trial term"]
    counted: Bool[Array, "trial term"]
    subsampled: bool = eqx.field(static=True)

    def take(self, values: Float[Array, "trial time ..."]) -> Float[Array, "trial term ..."]:
        if not self.subsampled:
            return values
        return jax.vmap(lambda row, index: row[index])(values, self.position)

    def weights(self, reduction: Literal["mean", "sum"]) -> Float[Array, "trial term"]:
        weights = self.counted.astype(jnp.float32)
        return weights / weights.sum(axis=1, keepdims=True) if reduction == "mean" else weights


def choose_terms(
    key: PRNGKeyArray, lengths: Int[Array, " trial"], padded_length: int, count: int | None
) -> Terms:
    """All terms below each trial's own length, or `count` of them.

    One is drawn from each of `count` equal slices: as unbiased as independent draws, and steadier.
    """
    shape, limit = (len(lengths), count or padded_length), lengths[:, None]
    slot = jax.lax.broadcasted_iota(jnp.int32, shape, 1)
    if count is None:
        return Terms(slot, slot < limit, subsampled=False)
    index = ((slot + jax.random.uniform(key, shape)) * limit / count).astype(int)
    return Terms(jnp.minimum(index, limit - 1), jnp.ones(shape, bool), subsampled=True)
