"""The terms that SDVT adds to the belief's loss (Lee, Cho and Sung, 2023)."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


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


def dispersion_error(
    hidden: Float[Array, "*batch hidden"], dispersed: Float[Array, "*batch hidden"]
) -> Float[Array, "*batch"]:
    """The mean of (h - h')^2, where only h' learns."""
    return ((jax.lax.stop_gradient(hidden) - dispersed) ** 2).mean(axis=-1)
