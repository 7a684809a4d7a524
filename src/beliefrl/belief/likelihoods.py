"""Negative log-likelihoods of rewards and states under a decoder's output."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

RewardLikelihood = Literal["squared", "bernoulli", "categorical"]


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
