"""A gated recurrent unit (Cho et al., 2014) whose gradient through time is written out."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from beliefrl.nets.layers import Linear, parameter

Hidden = Float[Array, "*batch hidden"]
Gates = list[Hidden]
"""The input's share of the reset, keep and new gates. Slices of one array would not vectorise."""


class GRU(eqx.Module):
    from_input: Linear
    recurrent: Float[Array, "hidden three_hidden"]

    def __init__(self, rng: np.random.Generator, inputs: int, hidden: int, horizon: int) -> None:
        """Units start with time constants spread up to `horizon` steps (Tallec, Ollivier, 2018)."""
        keep = np.log(np.geomspace(1, max(horizon, 1), hidden))
        bias = np.concatenate([np.zeros(hidden), keep, np.zeros(hidden)])
        self.from_input = Linear(rng, inputs, 3 * hidden, 1.0, bias)
        blocks = [np.linalg.qr(rng.standard_normal((hidden, hidden)))[0] for _ in range(3)]
        self.recurrent = parameter(np.concatenate(blocks, axis=1))

    @property
    def size(self) -> int:
        return self.recurrent.shape[0]

    def step(self, hidden: Hidden, x: Float[Array, "*batch inputs"]) -> Hidden:
        return _cell(hidden, jnp.split(self.from_input(x), 3, axis=-1), hidden @ self.recurrent)

    def unroll(
        self, x: Float[Array, "trial time inputs"], backprop_steps: int | None = None
    ) -> Float[Array, "trial time_plus_1 hidden"]:
        """The states from zero onwards. No gradient crosses a multiple of `backprop_steps`."""
        time = np.arange(x.shape[1])
        passes = time % (backprop_steps or len(time)) != 0
        driven = jnp.split(self.from_input(x.swapaxes(0, 1)), 3, axis=-1)
        states = _unroll(self.recurrent, driven, jnp.asarray(passes, jnp.float32))
        return jnp.pad(states.swapaxes(0, 1), ((0, 0), (1, 0), (0, 0)))

    def last(
        self, x: Float[Array, "batch time inputs"], present: Bool[Array, "batch time"]
    ) -> Float[Array, "batch hidden"]:
        """The state after the steps that are present, which must be the last ones."""
        reset, keep, new = jnp.split(self.from_input(x.swapaxes(0, 1)), 3, axis=-1)
        read = present.T[..., None]
        # With nothing to drive it, a state of zero stays zero.
        driven = [jnp.where(read, reset, 0), jnp.where(read, keep, 0), jnp.where(read, new, 0)]
        if len(x) > 1:
            return _unroll(self.recurrent, driven, jnp.ones(x.shape[1]))[-1]
        # An agent in use takes this way, since an export can hold no scan.
        hidden = jnp.zeros((1, self.size))
        for time in range(x.shape[1]):
            hidden = _cell(hidden, [gate[time] for gate in driven], hidden @ self.recurrent)
        return hidden


def _sigmoid(x: Array) -> Array:
    # On a CPU, XLA's tanh is cheaper than its logistic function.
    return 0.5 * jnp.tanh(0.5 * x) + 0.5


def _cell(hidden: Hidden, driven: Gates, echoed: Float[Array, "*batch three_hidden"]) -> Hidden:
    _, keep, new, _ = gates(driven, echoed)
    return new + keep * (hidden - new)


def gates(driven: Gates, echoed: Array) -> tuple[Hidden, Hidden, Hidden, Hidden]:
    h_reset, h_keep, h_new = jnp.split(echoed, 3, axis=-1)
    reset, keep = _sigmoid(driven[0] + h_reset), _sigmoid(driven[1] + h_keep)
    return reset, keep, jnp.tanh(driven[2] + reset * h_new), h_new


# Automatic differentiation would store every gate at every step and add up the weight gradient
# step by step. Here each scan holds one small product, and the rest is done for all steps at once.
@jax.custom_vjp
def _unroll(
    recurrent: Array, driven: Gates, passes: Float[Array, " time"]
) -> Float[Array, "time trial hidden"]:
    return _unroll_forward(recurrent, driven, passes)[0]


def _unroll_forward(recurrent: Array, driven: Gates, passes: Array) -> tuple[Array, Any]:
    def step(hidden: Hidden, x: Gates) -> tuple[Hidden, Any]:
        echoed = hidden @ recurrent
        hidden = _cell(hidden, x, echoed)
        return hidden, (hidden, echoed)

    states, echoed = jax.lax.scan(step, jnp.zeros_like(driven[0][0]), driven)[1]
    return states, (recurrent, driven, passes, states, echoed)


def _unroll_backward(saved: Any, cotangents: Array) -> tuple[Array, Gates, None]:
    recurrent, driven, passes, states, echoed = saved
    before = jnp.pad(states[:-1], ((1, 0), (0, 0), (0, 0)))
    reset, keep, new, h_new = gates(driven, echoed)
    # How the new state moves with the input of each gate.
    by_new = (1 - keep) * (1 - new**2)
    by_reset = by_new * h_new * reset * (1 - reset)
    by_keep = (before - new) * keep * (1 - keep)
    transposed = recurrent.T

    def step(later: Hidden, at: Any) -> tuple[Hidden, Any]:
        direct, by_echo, kept, passing = at
        total = direct + later
        to_echo = (total[:, None] * by_echo).reshape(len(total), -1)
        return passing * (total * kept + to_echo @ transposed), (total, to_echo)

    along = (cotangents, jnp.stack([by_reset, by_keep, by_new * reset], axis=2), keep, passes)
    totals, to_echo = jax.lax.scan(step, jnp.zeros_like(states[0]), along, reverse=True)[1]
    # The barrier makes the transpose a copy, after which the product is much faster on a CPU.
    columns = jax.lax.optimization_barrier(before.reshape(-1, len(recurrent)).T)
    to_recurrent = columns @ to_echo.reshape(-1, len(transposed))
    return to_recurrent, [totals * by_reset, totals * by_keep, totals * by_new], None


_unroll.defvjp(_unroll_forward, _unroll_backward)
