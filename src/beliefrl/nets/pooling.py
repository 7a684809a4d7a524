"""A memory that pools the evidence, whatever its order."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from beliefrl.nets.layers import Linear, relu
from beliefrl.nets.scans import linear_scan
from beliefrl.nets.sequences import Hidden, SequenceModel


class Pools(NamedTuple):
    total: Float[Array, "*batch summed"]
    largest: Float[Array, "*batch rest"]
    steps: Float[Array, "*batch 1"]


class Pooling(SequenceModel):
    """The running sum and the running maximum of learned features of each step.

    The posterior over a fixed task does not depend on the order of the evidence (Zaheer et al.,
    2017; Beck et al., 2024). The sum counts evidence, and the maximum keeps a single event. Neither
    forgets, so a task that drifts needs a recurrence beside them.
    """

    to_sum: Linear
    to_maximum: Linear

    def __init__(self, rng: np.random.Generator, inputs: int, size: int) -> None:
        self.size, self.to_sum = size, Linear(rng, inputs, (size + 1) // 2, 1.0)
        self.to_maximum = Linear(rng, inputs, size // 2, 1.0)

    def start(self) -> Pools:
        return Pools(jnp.zeros((self.size + 1) // 2), jnp.zeros(self.size // 2), jnp.zeros(1))

    def step(self, carry: Pools, x: Float[Array, " inputs"]) -> tuple[Pools, Hidden]:
        added, event = self._features(x)
        pools = Pools(carry.total + added, jnp.maximum(carry.largest, event), carry.steps + 1)
        return pools, _summary(pools)

    def unroll(
        self, x: Float[Array, "trial time inputs"], backprop_steps: int | None = None
    ) -> Float[Array, "trial time size"]:
        added, event = self._features(x.swapaxes(0, 1))
        # A maximum is a linear recurrence whose gate opens at each new record.
        best = jax.lax.cummax(jax.lax.stop_gradient(event))
        record = 1.0 * (event > jnp.pad(best[:-1], ((1, 0), (0, 0), (0, 0))))
        keep = jnp.concatenate([jnp.ones_like(added), 1 - record], axis=-1)
        pooled = linear_scan(keep, jnp.concatenate([added, record * event], -1), backprop_steps)
        steps = jnp.arange(1.0, len(added) + 1)[:, None, None]
        total, largest = jnp.split(pooled, [added.shape[-1]], axis=-1)
        return _summary(Pools(total, largest, steps)).swapaxes(0, 1)

    def _features(self, x: Float[Array, "*batch inputs"]) -> tuple[Array, Array]:
        return jnp.tanh(self.to_sum(x)), relu(self.to_maximum(x))


def _summary(pools: Pools) -> Hidden:
    """The sum is scaled to a root mean square below 1, however long the trial."""
    size = jnp.sqrt((pools.total**2).mean(axis=-1, keepdims=True) + 1)
    return jnp.concatenate([pools.total / size, pools.largest], axis=-1)
