"""Targets and penalties for action values."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Values = Float[Array, "*batch choice"]


def value_of(values: Values, choice: Int[Array, "*batch"]) -> Float[Array, "*batch"]:
    return (values * jax.nn.one_hot(choice, values.shape[-1])).sum(axis=-1)


def greedy_value(judged: Values, choosing: Values) -> Float[Array, "*batch"]:
    """judged[argmax choosing]: the maximum if they are the same (van Hasselt et al., 2016)."""
    return value_of(judged, choosing.argmax(axis=-1))


def soft_value(
    twins: Float[Array, "2 *batch"], log_prob: Float[Array, "*batch"], temperature: Float[Array, ""]
) -> Float[Array, "*batch"]:
    """min_i Q_i(s, a) - alpha log pi(a | s), for a ~ pi (Haarnoja et al., 2018)."""
    return jnp.minimum(twins[0], twins[1]) - temperature * log_prob


def conservative_gap(
    values: Float[Array, "*batch sample"],
    log_weights: Float[Array, "*batch sample"],
    logged: Float[Array, "*batch"],
) -> Float[Array, "*batch"]:
    """log sum_a w_a exp Q(s, a) - Q(s, logged action)  (CQL; Kumar et al., 2020).

    Discrete actions have w = 1. For n continuous ones drawn from a density p, w = 1 / (n p(a)).
    """
    return jax.nn.logsumexp(values + log_weights, axis=-1) - logged
