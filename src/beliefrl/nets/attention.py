"""Pieces of attention that need no sort, so that they are fast on a CPU and can be exported."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float


def lowest(scores: Float[Array, " n"], count: int) -> Bool[Array, " n"]:
    """Which are the `count` lowest. Of equal scores, the earlier comes first."""
    own, other = scores[:, None], scores[None]
    ahead = (other < own) | ((other == own) & np.tri(len(scores), k=-1, dtype=bool))
    return ahead.sum(axis=1, dtype=jnp.float32) < count


def attention(
    queries: Float[Array, "query head size"],
    keys: Float[Array, "slot size"],
    visible: Bool[Array, "query slot"],
) -> Float[Array, "query head slot"]:
    """softmax(q.k / sqrt(size)) over the visible slots; zeros where none is."""
    scores = (queries.reshape(-1, keys.shape[1]) @ keys.T).reshape(*queries.shape[:2], -1)
    # A finite logit keeps the gradient finite when nothing is visible.
    weights = jax.nn.softmax(jnp.where(visible[:, None], scores / keys.shape[1] ** 0.5, -1e9))
    return jnp.where(visible[:, None], weights, 0)
