"""Adam where a model's parts take turns: critics and the rest, or an encoder and the rest."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, PyTree

from beliefrl.learners.descent import AdamState, Metrics, clipped, part_sizes, summarise


class Turns(NamedTuple):
    state: PyTree
    learns: Callable[[str, PyTree, Array], ArrayLike]
    """(part, state, updates so far)"""
    following: Callable[[PyTree, Array], PyTree]
    """(state, loss)"""


def descend_in_turns(
    loss: Callable[[dict[str, Any], PyTree], tuple[Array, Metrics, PyTree]],
    parts: dict[str, Any],
    state: AdamState,
    batches: PyTree,
    turns: Turns,
    learning_rate: ArrayLike,
    momentum: float,
    max_grad_norm: float | None,
) -> tuple[dict[str, Any], AdamState, PyTree, PyTree, Metrics]:
    """One step for each batch. A part that waits keeps its weights and Adam's moments.

    Returns the parts, both states, the third result of each `loss`, and the mean metrics.
    """
    (vector, unravel), sizes = ravel_pytree(parts), part_sizes(parts)
    keys: list[str] = []

    def of_vector(vector: Array, batch: PyTree) -> tuple[Array, Any]:
        total, *rest = loss(unravel(vector), batch)
        return total, rest

    def step(carry: Any, batch: PyTree) -> tuple[Any, Any]:
        vector, state, turn = carry
        (total, (metrics, noted)), gradient = jax.value_and_grad(of_vector, has_aux=True)(
            vector, batch
        )
        gradient = clipped(gradient, sizes, max_grad_norm, metrics)
        direction, moved = optax.scale_by_adam(b1=momentum).update(gradient, state)
        learning = jnp.concatenate(
            [jnp.full(size, turns.learns(name, turn, state.count)) for name, size in sizes.items()]
        )
        moved = jax.tree.map(lambda a, b: jnp.where(learning, a, b) if a.ndim else a, moved, state)
        vector -= learning_rate * jnp.where(learning, direction, 0)
        keys[:] = metrics
        carry = (vector, moved, turns.following(turn, total))
        return carry, (jnp.stack(list(metrics.values())), noted)

    (vector, state, turn), (table, noted) = jax.lax.scan(
        step, (vector, state, turns.state), batches
    )
    return unravel(vector), state, turn, noted, summarise(keys, table)
