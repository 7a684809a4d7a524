"""Drawing a few of the terms of a long sum."""

from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from beliefrl.core.trials import at_times


class Subsample(eqx.Module):
    """The indices of the sampled terms of a sum, and a mask of those that count."""

    position: Int[Array, "trial term"]
    counted: Bool[Array, "trial term"]
    subsampled: bool = eqx.field(static=True)

    def take(self, values: Float[Array, "trial time ..."]) -> Float[Array, "trial term ..."]:
        return at_times(values, self.position) if self.subsampled else values

    def weights(self, reduction: Literal["mean", "sum"]) -> Float[Array, "trial term"]:
        weights = self.counted.astype(jnp.float32)
        return weights / weights.sum(axis=1, keepdims=True) if reduction == "mean" else weights


def subsample(
    key: PRNGKeyArray, lengths: Int[Array, " trial"], padded_length: int, count: int | None
) -> Subsample:
    """All terms below each trial's own length, or `count` of them.

    The sampling is stratified: unbiased, with less variance than independent draws.
    """
    shape, limit = (len(lengths), count or padded_length), lengths[:, None]
    slot = jax.lax.broadcasted_iota(jnp.int32, shape, 1)
    if count is None:
        return Subsample(slot, slot < limit, subsampled=False)
    index = ((slot + jax.random.uniform(key, shape)) * limit / count).astype(int)
    return Subsample(jnp.minimum(index, limit - 1), jnp.ones(shape, bool), subsampled=True)
