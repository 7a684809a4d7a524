"""Adam over a sequence of batches, on all of a model's parameters as one vector.

One vector compiles much faster, and runs faster, than an update for each array.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, PyTree

from beliefrl.learners.orthogonal import orthogonalised
from beliefrl.nets.layers import parameter

Metrics = dict[str, Float[Array, ""]]
Parts = TypeVar("Parts", bound=dict[str, Any])
AdamState: TypeAlias = optax.ScaleByAdamState


class Manner(NamedTuple):
    momentum: float = 0.9
    orthogonal: float = 0.0
    """Above 0, a weight matrix's step is orthogonalised, with entries of so many learning rates."""


PLAIN = Manner()


def adam_state(parts: dict[str, Any]) -> AdamState:
    zeros = np.zeros(sum(leaf.size for leaf in jax.tree.leaves(parts)))
    return AdamState(jax.device_put(np.int32(0)), parameter(zeros), parameter(zeros))


def descend(
    loss: Callable[[Parts, PyTree], tuple[Float[Array, ""], Metrics]],
    parts: Parts,
    state: AdamState,
    batches: PyTree,
    learning_rate: ArrayLike,
    max_grad_norm: float | None,
    manner: Manner = PLAIN,
) -> tuple[Parts, AdamState, Metrics]:
    """One step for each entry along the first axis of `batches`.

    The gradient of each named part is clipped, and reported, on its own.
    """
    parts, _, state, metrics = descend_with_target(
        lambda parts, _, batch: loss(parts, batch),
        parts,
        None,
        state,
        batches,
        learning_rate,
        max_grad_norm,
        0,
        manner,
    )
    return parts, state, metrics


def descend_with_target(
    loss: Callable[[Parts, Any, PyTree], tuple[Float[Array, ""], Metrics]],
    parts: Parts,
    target: Parts | None,
    state: AdamState,
    batches: PyTree,
    learning_rate: ArrayLike,
    max_grad_norm: float | None,
    target_rate: float,
    manner: Manner = PLAIN,
) -> tuple[Parts, Any, AdamState, Metrics]:
    """`descend`, where the loss also reads a copy that follows each step by `target_rate`."""
    vector, unravel = ravel_pytree(parts)
    slow = None if target is None else ravel_pytree(target)[0]
    sizes = part_sizes(parts)

    def step(carry: Any, batch: PyTree) -> tuple[Any, Array]:
        # The parts are carried too, or cutting them from the vector would be compiled twice.
        parts, vector, slow, state = carry
        gradients, metrics = jax.grad(loss, has_aux=True)(parts, jax.tree.map(unravel, slow), batch)
        gradient = clipped(ravel_pytree(gradients)[0], sizes, max_grad_norm, metrics)
        direction, state = optax.scale_by_adam(manner.momentum).update(gradient, state)
        if manner.orthogonal:
            direction = orthogonalised(direction, parts, manner.orthogonal)
        keys.extend(metrics)
        vector -= learning_rate * direction
        slow = None if slow is None else slow + target_rate * (vector - slow)
        return (unravel(vector), vector, slow, state), jnp.stack(list(metrics.values()))

    keys: list[str] = []
    (parts, vector, slow, state), table = jax.lax.scan(step, (parts, vector, slow, state), batches)
    metrics = summarise(keys, table)
    for name, piece in _pieces(vector, sizes):
        metrics[f"weights/{name}"] = jnp.linalg.norm(piece)
    return parts, jax.tree.map(unravel, slow), state, metrics


def part_sizes(parts: dict[str, Any]) -> dict[str, int]:
    """In the order that they have in the one vector."""
    return {name: sum(x.size for x in jax.tree.leaves(parts[name])) for name in sorted(parts)}


def clipped(gradient: Array, sizes: dict[str, int], limit: float | None, metrics: Metrics) -> Array:
    """Also writes each part's norm into `metrics`."""
    pieces = []
    for name, piece in _pieces(gradient, sizes):
        norm = metrics[f"gradient/{name}"] = jnp.linalg.norm(piece)
        pieces.append(piece / jnp.maximum(1, norm / limit) if limit else piece)
    return jnp.concatenate(pieces)


def summarise(names: list[str], table: Float[Array, "step metric"]) -> Metrics:
    # After one bad step every term is NaN, so report that step alone: it shows the cause.
    bad = ~jnp.isfinite(table).all(axis=1)
    summary = jnp.where(bad.any(), table[bad.argmax()], table.mean(axis=0))
    return dict(zip(names, summary, strict=False))


def _pieces(vector: Array, sizes: dict[str, int]) -> list[tuple[str, Array]]:
    return list(zip(sizes, jnp.split(vector, np.cumsum([*sizes.values()])[:-1]), strict=True))
