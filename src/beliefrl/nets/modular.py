"""A recurrent cell made of modules."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from beliefrl.nets.gru import gates
from beliefrl.nets.layers import Linear, normc, parameter
from beliefrl.nets.sequences import Hidden, SequenceModel

_KEY, _VALUE, _HEADS, _HEAD_SIZE = 16, 32, 4, 8


class ModularCell(SequenceModel):
    """A memory of modules that compete for their input, as in BRIMs (Mittal et al., 2020).

    Each module attends to the input, to the level above, and to a row of zeros. Those that attend
    least to the zeros take a GRU step and then read from all modules. The others keep their state.
    """

    from_above: Linear | None
    to_key: Linear
    to_value: Linear
    to_query: Float[Array, "module size key"]
    from_input: Float[Array, "module value three_size"]
    bias: Float[Array, "module three_size"]
    recurrent: Float[Array, "module size three_size"]
    to_message: Float[Array, "module size message"]
    from_message: Float[Array, "module heard size"]
    query_bias: Float[Array, "module key"] | None
    """None in a cell whose choice of modules never sees the input, as those of 0.1.0."""
    active_count: int = eqx.field(static=True)

    def __init__(
        self,
        rng: np.random.Generator,
        inputs: int,
        above: int,
        shape: tuple[int, int],
        active: int,
        horizon: int,
        competes: bool = True,
    ) -> None:
        """`shape` is (modules, the size of each). A step's input ends in `above` top-down units."""
        (modules, size), self.size = shape, shape[0] * shape[1]

        def each(rows: int, columns: int, gain: float = 1.0) -> Array:
            return parameter(np.stack([normc(rng, rows, columns, gain) for _ in range(modules)]))

        self.from_above = Linear(rng, above, inputs, 1.0) if above else None
        self.to_key, self.to_value = Linear(rng, inputs, _KEY, 1), Linear(rng, inputs, _VALUE, 2)
        self.to_query, self.active_count = each(size, _KEY), active
        self.from_input, self.recurrent = each(_VALUE, 3 * size), each(size, 3 * size)
        keep = np.log(np.geomspace(1, horizon, size))
        self.bias = parameter(np.tile(np.pad(keep, size), (modules, 1)))
        self.to_message = each(size, 3 * _HEADS * _HEAD_SIZE)
        self.from_message = each(_HEADS * _HEAD_SIZE, size, 0.01)
        self.query_bias = parameter(rng.standard_normal((modules, _KEY))) if competes else None

    def step(self, carry: Hidden, x: Float[Array, " inputs"]) -> tuple[Hidden, Hidden]:
        old = carry.reshape(len(self.bias), -1)
        x, above = jnp.split(x, [len(self.to_key.weight)])
        top_down = [] if self.from_above is None else [self.from_above(above)]
        rows = jnp.stack([x, *top_down, jnp.zeros_like(x)])
        asked = _by_module(old, self.to_query)
        asked = asked if self.query_bias is None else asked + self.query_bias
        shares = jax.nn.softmax(asked @ self.to_key(rows).T / _KEY**0.5)
        idle = (
            (asked * self.to_key.bias[None]).sum(axis=1)
            if self.query_bias is None
            else shares[:, -1]
        )
        active = lowest(idle, self.active_count)[:, None]
        read = jnp.where(active, shares @ self.to_value(rows), 0)
        input_projection = jnp.split(_by_module(read, self.from_input) + self.bias, 3, axis=-1)
        _, keep, candidate, _ = gates(input_projection, _by_module(old, self.recurrent))
        new = candidate + keep * (old - candidate)
        new = jnp.where(active, new, jax.lax.stop_gradient(new))
        messages = _by_module(new, self.to_message).reshape(len(old), 3, _HEADS, _HEAD_SIZE)
        queries, keys, values = jnp.unstack(messages, axis=1)
        weights = jax.nn.softmax(jnp.einsum("ihk,jhk->hij", queries, keys) / _HEAD_SIZE**0.5)
        heard = jnp.einsum("hij,jhv->ihv", weights, values).reshape(len(old), -1)
        # Ungated, the messages between modules make gradients explode over a long trial.
        heard = (1 - keep) * jnp.tanh(_by_module(heard, self.from_message))
        hidden = jnp.where(active, new + heard, old).ravel()
        return hidden, hidden


def _by_module(
    x: Float[Array, "module inputs"], weights: Float[Array, "module inputs outputs"]
) -> Float[Array, "module outputs"]:
    return jnp.einsum("mi,mio->mo", x, weights)


def lowest(scores: Float[Array, " n"], count: int) -> Bool[Array, " n"]:
    """A mask of the `count` lowest scores, earlier ones first. It needs no sort, so it exports."""
    own, other = scores[:, None], scores[None]
    ahead = (other < own) | ((other == own) & np.tri(len(scores), k=-1, dtype=bool))
    return ahead.sum(axis=1, dtype=jnp.float32) < count
