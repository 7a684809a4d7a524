"""The one optimiser: Adam, its rate schedule, and a scan of its steps over batches.

The scan works on all of a model's weights as one vector, which compiles and runs much faster than
an update for each array. Adam's stored moments are that vector, in the order of the sorted parts.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, PyTree

from beliefrl.core.method import Metrics
from beliefrl.nets.layers import parameter
from beliefrl.rl.orthogonal import orthogonalised

Params = dict[str, Any]
"""A model's networks by name. The gradient of each is clipped, and reported, on its own."""
AdamState: TypeAlias = optax.ScaleByAdamState


class Adam(NamedTuple):
    learning_rate: ArrayLike
    max_grad_norm: float | None = None
    momentum: float = 0.9
    orthogonal: float = 0.0
    """Above 0, a weight matrix's step is orthogonalised, with entries of so many learning rates."""


class Tracked(NamedTuple):
    """State that the loss reads and that changes with each step, such as target networks."""

    state: PyTree = None
    after_step: Callable[[PyTree, Params, Array], PyTree] = lambda state, parts, loss: state
    learns: Callable[[str, PyTree, Array], ArrayLike] | None = None
    """(part, state, steps so far). A part that does not learn keeps its weights and moments."""


def annealed(start: float, final_fraction: float, progress: ArrayLike) -> Any:
    """Falls linearly to a fraction of its start, as `progress` goes from 0 to 1."""
    return start * (1 - progress * (1 - final_fraction))


def progress_between(frames: Array, start: int, end: int) -> Float[Array, ""]:
    return jnp.clip((frames - float(start)) / float(end - start), 0, 1)


def adam_state(parts: PyTree, flat: bool = True) -> AdamState:
    like = np.zeros(sum(leaf.size for leaf in jax.tree.leaves(parts))) if flat else parts
    mean, square = (jax.tree.map(lambda x: parameter(np.zeros(x.shape)), like) for _ in range(2))
    return AdamState(jax.device_put(np.int32(0)), mean, square)


def adam_step(
    adam: Adam, weights: PyTree, gradient: PyTree, state: AdamState, parts: Params | None = None
) -> tuple[PyTree, Any]:
    """One Adam step. With `adam.orthogonal`, `weights` must be `parts` flattened to a vector."""
    direction, moved = optax.scale_by_adam(adam.momentum).update(gradient, state)
    if adam.orthogonal:
        direction = orthogonalised(cast(Array, direction), parts, adam.orthogonal)
    return jax.tree.map(lambda x, step: x - adam.learning_rate * step, weights, direction), moved


def descend(
    loss: Callable[[Params, PyTree], tuple[Array, Metrics]],
    parts: Params,
    state: AdamState,
    batches: PyTree,
    adam: Adam,
) -> tuple[Params, AdamState, Metrics]:
    """One step for each entry along the first axis of `batches`."""
    return descend_tracking(
        lambda parts, batch, _: (*loss(parts, batch), None), parts, state, batches, adam, Tracked()
    )[:3]


def descend_tracking(
    loss: Callable[[Params, PyTree, PyTree], tuple[Array, Metrics, PyTree]],
    parts: Params,
    state: AdamState,
    batches: PyTree,
    adam: Adam,
    tracked: Tracked,
) -> tuple[Params, AdamState, Metrics, PyTree, PyTree]:
    """`descend`, which also returns the tracked state and the third result of each `loss`."""
    vector, unravel = ravel_pytree(parts)
    sizes = _sizes(parts)
    names: list[str] = []

    def with_total(*arguments: Any) -> Any:
        return (result := loss(*arguments))[0], result

    def step(carry: Any, batch: PyTree) -> tuple[Any, Any]:
        # The parts are carried too, or cutting them from the vector would be compiled twice.
        parts, vector, state, kept = carry
        gradients, (total, metrics, notes) = jax.grad(with_total, has_aux=True)(parts, batch, kept)
        gradient = _clipped(ravel_pytree(gradients)[0], sizes, adam.max_grad_norm, metrics)
        moved = adam_step(adam, vector, gradient, state, parts)
        if tracked.learns is not None:
            flags = [
                jnp.full(n, tracked.learns(name, kept, state.count)) for name, n in sizes.items()
            ]
            learning, old = jnp.concatenate(flags), (vector, state)
            moved = jax.tree.map(
                lambda a, b: jnp.where(learning, a, b) if a.ndim else a, moved, old
            )
        names[:], parts = metrics, unravel(moved[0])
        carry = (parts, *moved, tracked.after_step(kept, parts, total))
        return carry, (jnp.stack(list(metrics.values())), notes)

    start = (parts, vector, state, tracked.state)
    (parts, vector, state, kept), (table, notes) = jax.lax.scan(step, start, batches)
    # After one bad step every term is NaN, so report that step alone: it shows the cause.
    bad = ~jnp.isfinite(table).all(axis=1)
    summary = jnp.where(bad.any(), table[bad.argmax()], table.mean(axis=0))
    norms = {f"weights/{name}": jnp.linalg.norm(x) for name, x in _pieces(vector, sizes)}
    return parts, state, dict(zip(names, summary, strict=True)) | norms, kept, notes


def by_weight(parts: Params, factors: dict[str, float]) -> Float[Array, " weight"]:
    """Each weight's factor, for a learning rate that differs by part. It is 1 if not given."""
    return jnp.concatenate([jnp.full(n, factors.get(x, 1.0)) for x, n in _sizes(parts).items()])


def _sizes(parts: Params) -> dict[str, int]:
    return {name: sum(x.size for x in jax.tree.leaves(parts[name])) for name in sorted(parts)}


def _clipped(
    gradient: Array, sizes: dict[str, int], limit: float | None, metrics: Metrics
) -> Array:
    """Also writes each part's norm into `metrics`."""
    pieces = []
    for name, piece in _pieces(gradient, sizes):
        norm = metrics[f"gradient/{name}"] = jnp.linalg.norm(piece)
        pieces.append(piece / jnp.maximum(1, norm / limit) if limit else piece)
    return jnp.concatenate(pieces)


def _pieces(vector: Array, sizes: dict[str, int]) -> list[tuple[str, Array]]:
    return list(zip(sizes, jnp.split(vector, np.cumsum([*sizes.values()])[:-1]), strict=True))
