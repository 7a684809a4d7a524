"""A first-in, first-out buffer of single rows, drawn by priority (Schaul et al., 2016)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

_BUCKETS = 2**16
_RANGE_RATE = 0.05


class PrioritisedBuffer(NamedTuple):
    rows: PyTree
    priority: Float[Array, " row"]
    """Zero where nothing is stored yet."""
    cursor: Int[Array, ""]
    bucket_counts: Float[Array, " bucket"]
    loss_range: Float[Array, "2"]
    """Running means of a batch's lowest and highest loss."""

    @staticmethod
    def empty(row: PyTree, capacity: int) -> "PrioritisedBuffer":
        rows = jax.tree.map(lambda leaf: np.zeros((capacity, *np.shape(leaf)), np.float32), row)
        zeros: list = [np.zeros(size, np.float32) for size in (capacity, _BUCKETS, 2)]
        return PrioritisedBuffer(rows, zeros[0], jax.device_put(np.int32(0)), *zeros[1:])

    def add(self, rows: PyTree, valid: Bool[Array, " new"]) -> "PrioritisedBuffer":
        """New rows get the top priority."""
        capacity, order = len(self.priority), jnp.cumsum(valid)
        kept = valid & (order > order[-1] - capacity)
        places = jnp.where(kept, (self.cursor + order - 1) % capacity, capacity)
        top = jnp.where(self.priority.any(), self.priority.max(), 1)
        return self._replace(
            rows=jax.tree.map(lambda a, b: a.at[places].set(b, mode="drop"), self.rows, rows),
            priority=self.priority.at[places].set(top, mode="drop"),
            cursor=(self.cursor + order[-1]) % capacity,
        )

    def draw(
        self, key: PRNGKeyArray, shape: tuple[int, int], exponent: float, correction: ArrayLike
    ) -> tuple[Int[Array, "update batch"], Float[Array, "update batch"]]:
        """Places with p ~ priority^exponent, and the weights (batch's least p / p)^correction."""
        size, uniform = (self.priority > 0).sum(), jax.random.uniform(key, shape)
        if not exponent:
            return jnp.minimum((uniform * size).astype(int), size - 1), jnp.ones(shape)
        mass = self.priority**exponent
        totals = jnp.cumsum(mass)
        places = jnp.minimum(jnp.searchsorted(totals, uniform * totals[-1], "right"), size - 1)
        return places, (mass[places].min(axis=-1, keepdims=True) / mass[places]) ** correction

    def by_bucket(
        self, places: Int[Array, "*batch"], codes: Bool[Array, "*batch bit"]
    ) -> "PrioritisedBuffer":
        """priority = all draws / draws of the row's code. Codes of over 16 bits share buckets."""
        # Odd multipliers past the 16th bit scatter the codes that must share.
        worth = [2**i if i < 16 else 40503 * (2 * i + 1) % _BUCKETS for i in range(codes.shape[-1])]
        buckets = codes.astype(jnp.int32) @ np.array(worth, np.int32) % _BUCKETS
        counts = self.bucket_counts.at[buckets].add(1)
        priority = self.priority.at[places].set(counts.sum() / counts[buckets])
        return self._replace(priority=priority, bucket_counts=counts)

    def by_loss(
        self, places: Int[Array, "update batch"], losses: Float[Array, "update batch"]
    ) -> "PrioritisedBuffer":
        """priority = 10 sigmoid(10 (loss - middle) / range)"""
        seen = jnp.stack([losses.min(axis=-1).mean(), losses.max(axis=-1).mean()])
        rate = jnp.where(self.loss_range.any(), 1 - (1 - _RANGE_RATE) ** len(losses), 1)
        low, high = ends = self.loss_range + rate * (seen - self.loss_range)
        priority = 10 * jax.nn.sigmoid(10 * (losses - (low + high) / 2) / (high - low + 1e-8))
        stored = self.priority.at[places].set(jnp.maximum(priority, 1e-6))
        return self._replace(priority=stored, loss_range=ends)
