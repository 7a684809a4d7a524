"""The one replay inside a training state: of whole trials, or of single moves."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree

from beliefrl.core.trials import Trials, blank_trials, with_length
from beliefrl.envs.spec import Spec


class Buffer(NamedTuple):
    """A ring buffer along the first axis of `rows`."""

    rows: PyTree
    cursor: Int[Array, ""]
    size: Int[Array, ""]

    @staticmethod
    def empty(blank_rows: PyTree) -> "Buffer":
        return Buffer(blank_rows, *jax.device_put([np.int32(0)] * 2))

    @staticmethod
    def of_trials(spec: Spec, capacity: int, length: int | None = None) -> "Buffer":
        return Buffer.empty(blank_trials(spec, capacity, length))

    def lengthened(self, steps: int) -> "Buffer":
        """Padded to hold trials of `steps` steps. `add` can pad too, but then compiles twice."""
        if steps <= self.rows.valid.shape[-1]:
            return self
        return self._replace(rows=jax.device_put(with_length(jax.device_get(self.rows), steps)))

    @property
    def capacity(self) -> int:
        return len(jax.tree.leaves(self.rows)[0])

    def places_for(self, kept: Bool[Array, " new"]) -> Int[Array, " new"]:
        """The index at which `add` writes each row; out of range for rows that it drops."""
        order = kept.cumsum()
        stays = kept & (order > order[-1] - self.capacity)
        return jnp.where(stays, (self.cursor + order - 1) % self.capacity, self.capacity)

    def add(self, rows: PyTree, kept: Bool[Array, " new"]) -> "Buffer":
        held = self.rows
        if isinstance(rows, Trials):
            length = max(rows.valid.shape[1], self.rows.valid.shape[1])
            rows = with_length(rows._replace(info={}, extras=None), length)
            held = with_length(held, length)
        places, count = self.places_for(kept), kept.sum()
        stored = jax.tree.map(
            lambda old, new: jnp.asarray(old).at[places].set(new, mode="drop"), held, rows
        )
        size = jnp.minimum(self.size + count, self.capacity)
        return Buffer(stored, (self.cursor + count) % self.capacity, size)

    def at(self, places: Int[Array, "*batch"]) -> PyTree:
        return jax.tree.map(lambda leaf: leaf[places], self.rows)

    def sample(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> PyTree:
        return self.at(uniform_places(key, shape, self.size))


def uniform_places(key: PRNGKeyArray, shape: tuple[int, ...], size: Array) -> Int[Array, "*shape"]:
    return jnp.minimum((jax.random.uniform(key, shape) * size).astype(int), size - 1)
