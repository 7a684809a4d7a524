"""Advantages and the PPO objective (Schulman et al., 2016 and 2017)."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

Steps = Float[Array, "trial time"]


def masked_mean(values: Float[Array, "*shape"], valid: Bool[Array, "*shape"]) -> Float[Array, ""]:
    return jnp.where(valid, values, 0).sum() / jnp.maximum(valid.sum(), 1)


def masked_variance(
    values: Float[Array, "*shape"], valid: Bool[Array, "*shape"]
) -> Float[Array, ""]:
    return masked_mean((values - masked_mean(values, valid)) ** 2, valid)


def discounted_sums(values: Steps, decay: Steps, *, reverse: bool) -> Steps:
    """y_t = x_t + decay_t y_{t-1}, or with y_{t+1} in reverse."""

    def step(total: Array, at: Any) -> tuple[Array, Array]:
        total = at[0] + at[1] * total
        return total, total

    return jax.lax.scan(step, jnp.zeros(len(values)), (values.T, decay.T), reverse=reverse)[1].T


def advantages(
    reward: Steps,
    value: Steps,
    cut: Bool[Array, "trial time"],
    final_value: Steps,
    discount: Steps | float,
    gae_lambda: float,
) -> Steps:
    """Generalised advantage estimates: A_t = d_t + g l A_{t+1}, d_t = r_t + g V_{t+1} - V_t.

    At a `cut` the sum stops and `final_value` stands in for V_{t+1}: 0 after a true end, and the
    value of the final state after a time limit.
    """
    next_value = jnp.where(cut, final_value, jnp.roll(value, -1, axis=1))
    errors = reward + discount * next_value - value
    return discounted_sums(errors, jnp.where(cut, 0, discount * gae_lambda), reverse=True)


def clipped_surrogate(
    log_ratio: Float[Array, "*shape"], advantage: Float[Array, "*shape"], clip: float
) -> Float[Array, "*shape"]:
    """-min(r A, clip(r, 1 - e, 1 + e) A), for the probability ratio r."""
    ratio = jnp.exp(log_ratio)
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)


def clipped_huber(
    value: Float[Array, "*shape"],
    old_value: Float[Array, "*shape"],
    target: Float[Array, "*shape"],
    clip: float,
) -> Float[Array, "*shape"]:
    """max(Huber(V - R), Huber(V' - R)) / 2, where V' is V kept within `clip` of its old value."""
    nearby = old_value + jnp.clip(value - old_value, -clip, clip)
    return jnp.maximum(optax.huber_loss(value, target), optax.huber_loss(nearby, target)) / 2
