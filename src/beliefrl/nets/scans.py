"""The linear recurrence h_t = a_t h_{t-1} + x_t, for all steps of a trial at once."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Series = Float[Array, "time trial size"]


def linear_scan(keep: Series, x: Series, backprop_steps: int | None = None) -> Series:
    """h_t from h_{-1} = 0. No gradient crosses a multiple of `backprop_steps`."""
    time = np.arange(len(x))
    passes = jnp.asarray(time % (backprop_steps or len(x)) != 0, jnp.float32)
    return _scan(keep, x, passes[:, None, None])


def _in_blocks(keep: Series, x: Series, reverse: bool = False) -> Series:
    """A parallel scan on two levels: within all blocks at once, and then from block to block.

    Its depth is 2 sqrt(T). A binary tree is shallower, but takes seconds to compile.
    """
    steps = len(x)
    length = math.isqrt(steps - 1) + 1
    padding = ((0, -steps % length), (0, 0), (0, 0))
    blocks = [jnp.pad(y, padding).reshape(-1, length, *x.shape[1:]) for y in (keep, x)]

    def within(carry: Any, at: Any) -> Any:
        carry = at[0] * carry[0], at[0] * carry[1] + at[1]
        return carry, carry

    def between(entering: Array, block: Any) -> tuple[Array, Array]:
        return block[0] * entering + block[1], entering

    start = jnp.ones_like(blocks[0][:, 0]), jnp.zeros_like(blocks[0][:, 0])
    turned = [y.swapaxes(0, 1) for y in blocks]
    whole, (kept, own) = jax.lax.scan(within, start, turned, reverse=reverse)
    entering = jax.lax.scan(between, jnp.zeros_like(x[0]), whole, reverse=reverse)[1]
    return (kept * entering[None] + own).swapaxes(0, 1).reshape(-1, *x.shape[1:])[:steps]


# The gradient is the same recurrence, backwards in time.
@jax.custom_vjp
def _scan(keep: Series, x: Series, passes: Array) -> Series:
    return _in_blocks(keep, x)


def _forward(keep: Series, x: Series, passes: Array) -> tuple[Series, Any]:
    states = _in_blocks(keep, x)
    return states, (keep * passes, states)


def _backward(saved: Any, cotangents: Series) -> tuple[Series, Series, None]:
    keep, states = saved
    later = jnp.pad(keep[1:], ((0, 1), (0, 0), (0, 0)))
    totals = _in_blocks(later, cotangents, reverse=True)
    return totals * jnp.pad(states[:-1], ((1, 0), (0, 0), (0, 0))), totals, None


_scan.defvjp(_forward, _backward)
