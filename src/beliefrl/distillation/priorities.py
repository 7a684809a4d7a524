"""Drawing a buffer's rows by priority (Schaul et al., 2016)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from beliefrl.rl.buffer import uniform_places

_BUCKETS = 2**16
_RANGE_RATE = 0.05


class Priorities(NamedTuple):
    priority: Float[Array, " row"]
    """Zero where the buffer holds nothing yet."""
    bucket_counts: Float[Array, " bucket"]
    loss_range: Float[Array, "2"]
    """Running means of a batch's lowest and highest loss."""

    @staticmethod
    def empty(capacity: int) -> "Priorities":
        zeros: list = [np.zeros(size, np.float32) for size in (capacity, _BUCKETS, 2)]
        return Priorities(*zeros)

    def of_new(self, places: Int[Array, " new"]) -> "Priorities":
        """New rows get the top priority."""
        top = jnp.where(self.priority.any(), self.priority.max(), 1)
        return self._replace(priority=self.priority.at[places].set(top, mode="drop"))

    def draw(
        self, key: PRNGKeyArray, shape: tuple[int, int], exponent: float, correction: ArrayLike
    ) -> tuple[Int[Array, "update batch"], Float[Array, "update batch"]]:
        """Indices with p ~ priority^exponent, and importance weights (least p / p)^correction."""
        size = (self.priority > 0).sum()
        if not exponent:
            return uniform_places(key, shape, size), jnp.ones(shape)
        mass, uniform = self.priority**exponent, jax.random.uniform(key, shape)
        totals = jnp.cumsum(mass)
        places = jnp.minimum(jnp.searchsorted(totals, uniform * totals[-1], "right"), size - 1)
        return places, (mass[places].min(axis=-1, keepdims=True) / mass[places]) ** correction

    def by_bucket(
        self, places: Int[Array, "*batch"], codes: Bool[Array, "*batch bit"]
    ) -> "Priorities":
        """priority = all draws / draws of the row's code. Codes of over 16 bits share buckets."""
        # Odd multipliers past the 16th bit scatter the codes that must share.
        worth = [2**i if i < 16 else 40503 * (2 * i + 1) % _BUCKETS for i in range(codes.shape[-1])]
        buckets = codes.astype(jnp.int32) @ np.array(worth, np.int32) % _BUCKETS
        counts = self.bucket_counts.at[buckets].add(1)
        priority = self.priority.at[places].set(counts.sum() / counts[buckets])
        return self._replace(priority=priority, bucket_counts=counts)

    def by_loss(
        self, places: Int[Array, "update batch"], losses: Float[Array, "update batch"]
    ) -> "Priorities":
        """priority = 10 sigmoid(10 (loss - middle) / range)"""
        seen = jnp.stack([losses.min(axis=-1).mean(), losses.max(axis=-1).mean()])
        rate = jnp.where(self.loss_range.any(), 1 - (1 - _RANGE_RATE) ** len(losses), 1)
        low, high = ends = self.loss_range + rate * (seen - self.loss_range)
        priority = 10 * jax.nn.sigmoid(10 * (losses - (low + high) / 2) / (high - low + 1e-8))
        stored = self.priority.at[places].set(jnp.maximum(priority, 1e-6))
        return self._replace(priority=stored, loss_range=ends)
