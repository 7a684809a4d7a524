"""Steps that move a weight matrix equally far in all its directions, as in Muon.

Jordan et al. (2024) orthogonalise the momentum. Here it is Adam's step, so the state is Adam's.
"""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

_NARROWEST, _WIDEST, _ROUNDS = 16, 64, 4
_QUINTIC = (3.4445, -4.775, 2.0315)
"""Jordan et al.'s Newton-Schulz coefficients. Each round moves singular values towards 1."""


def orthogonalised(step: Float[Array, " weight"], like: PyTree, size: float) -> Array:
    """`step` is flat, in the order of the leaves of `like`. Narrow layers keep their part of it.

    Matrices are cut into blocks. The cost then grows only as their size does, and one stack of
    blocks compiles much faster than operations for each shape would.
    """
    if not (blocks := _blocks(like)):
        return step
    # Indices into the step with a zero behind it, which pads the smaller blocks.
    places = np.full((len(blocks), *np.max([x.shape for x in blocks], axis=0)), len(step), np.int32)
    for place, block in zip(places, blocks, strict=True):
        place[: block.shape[0], : block.shape[1]] = block
    back = np.arange(len(step) + 1, dtype=np.int32)
    back[places.ravel()] = len(step) + np.arange(places.size)
    lengths = np.array([size * max(x.shape) ** 0.5 for x in blocks], np.float32)
    even = lengths[:, None, None] * _evened(jnp.pad(step, (0, 1))[places])
    return jnp.concatenate([step, even.ravel()])[back[:-1]]


def _blocks(like: PyTree) -> list[Int[np.ndarray, "rows columns"]]:
    """Each block's indices into the flat step, transposed if it has more rows than columns."""
    leaves, blocks = jax.tree.leaves(like), []
    for leaf, end in zip(leaves, itertools.accumulate(x.size for x in leaves), strict=True):
        if leaf.ndim == 2 and min(leaf.shape) >= _NARROWEST:
            rows, columns = (math.ceil(length / _WIDEST) for length in leaf.shape)
            for band in np.array_split(np.arange(end - leaf.size, end).reshape(leaf.shape), rows):
                blocks += np.array_split(band, columns, axis=1)
    return [block.T if len(block) > block.shape[1] else block for block in blocks]


def _evened(stack: Float[Array, "block rows columns"]) -> Float[Array, "block rows columns"]:
    """Moves all singular values towards 1, by Newton-Schulz iteration."""
    first, third, fifth = _QUINTIC

    def improve(_: int, x: Array) -> Array:
        gram = x @ x.mT
        return first * x + (third * gram + fifth * gram @ gram) @ x

    length = jnp.sqrt((stack * stack).sum(axis=(1, 2), keepdims=True) + 1e-24)
    return jax.lax.fori_loop(0, _ROUNDS, improve, stack / length)
