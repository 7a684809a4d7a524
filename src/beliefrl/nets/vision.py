"""Reading an observation that is a small grid of cells."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from beliefrl.nets.layers import MLP, RELU_GAIN, Linear, relu

WINDOW = 3
_CELL, _KEY, _VALUE, _QUERIES, _SIGHT = 8, 4, 8, 4, 64


class Vision(eqx.Module):
    """A map of each cell and a convolution; then a dense layer, or attention (Mott et al., 2019).

    The convolution is a product with shifted slices: on a CPU, the gradient of a real one is very
    slow inside a scan.
    """

    of_cell: Linear
    of_window: Linear
    to_queries: MLP | None
    to_sight: Linear
    grid: tuple[int, int] = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def __init__(
        self, rng: np.random.Generator, grid: tuple[int, int], inputs: int, context: int
    ) -> None:
        """With a `context` to ask from, it attends."""
        self.grid, self.size = grid, _SIGHT
        self.of_cell = Linear(rng, inputs // (grid[0] * grid[1]), _CELL, 2.0)
        self.of_window = Linear(rng, WINDOW**2 * _CELL, _KEY + _VALUE, RELU_GAIN)
        places, coordinates = self._basis.shape
        self.to_queries, read = None, places * (_KEY + _VALUE)
        if context:
            self.to_queries = MLP(rng, [context, 32, _QUERIES * (_KEY + coordinates)], relu)
            read = _QUERIES * (_VALUE + coordinates)
        self.to_sight = Linear(rng, read, _SIGHT, 1.0)

    def __call__(
        self, state: Float[Array, "*batch inputs"], context: list[Float[Array, "*batch _"]]
    ) -> Float[Array, "*batch sight"]:
        cells = self.of_cell(state.reshape(-1, *self.grid, len(self.of_cell.weight)))
        rows, columns = (side - WINDOW + 1 for side in self.grid)
        shifted = [cells[:, i : i + rows, j : j + columns] for i, j in np.ndindex(WINDOW, WINDOW)]
        seen = self.of_window(jnp.concatenate(shifted, axis=-1))
        seen = seen.reshape(len(cells), rows * columns, -1)
        seen = relu(seen) if self.to_queries is None else self._answers(seen, context)
        return jnp.tanh(self.to_sight(seen.reshape(*state.shape[:-1], -1)))

    def _answers(self, seen: Float[Array, "batch place _"], context: list[Array]) -> Array:
        assert self.to_queries is not None
        basis = jax.lax.broadcast(self._basis, seen.shape[:1])
        keys, values = (jnp.concatenate([x, basis], -1) for x in jnp.split(seen, [_KEY], axis=-1))
        asking = jax.lax.stop_gradient(jnp.concatenate(context, axis=-1))
        queries = self.to_queries(asking).reshape(len(seen), _QUERIES, -1)
        weights = jax.nn.softmax(jnp.einsum("bqk,bpk->bqp", queries, keys))
        return jnp.einsum("bqp,bpv->bqv", weights, values)

    @property
    def _basis(self) -> Float[np.ndarray, "place 4"]:
        """cos(pi u i / rows) cos(pi v j / columns) for u, v in {1, 2}: where a place is."""
        sides = [side - WINDOW + 1 for side in self.grid]
        waves = [np.cos(np.pi * np.outer(np.arange(1, n + 1), [1, 2]) / n) for n in sides]
        return np.einsum("iu,jv->ijuv", *waves).reshape(-1, 4).astype(np.float32)
