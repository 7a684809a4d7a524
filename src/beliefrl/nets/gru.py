"""A gated recurrent unit (Cho et al., 2014) whose gradient through time is written out."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from beliefrl.nets.layers import Linear, parameter

Hidden = Float[Array, "*batch hidden"]
Gates = Float[Array, "*batch three_hidden"]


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
        return _cell(hidden, self.from_input(x), hidden @ self.recurrent)

    def unroll(
        self, x: Float[Array, "trial time inputs"], backprop_steps: int | None = None
    ) -> Float[Array, "trial time_plus_1 hidden"]:
        """The states from zero onwards. No gradient crosses a multiple of `backprop_steps`."""
        time = np.arange(x.shape[1])
        passes = time % (backprop_steps or len(time)) != 0
        driven = self.from_input(x.swapaxes(0, 1))
        states = _unroll(self.recurrent, driven, jnp.asarray(passes, jnp.float32))
        return jnp.pad(states.swapaxes(0, 1), ((0, 0), (1, 0), (0, 0)))


def _sigmoid(x: Array) -> Array:
    # On a CPU, XLA's tanh is cheaper than its logistic function.
    return 0.5 * jnp.tanh(0.5 * x) + 0.5


def _gates(driven: Gates, echoed: Gates) -> tuple[Hidden, Hidden, Hidden, Hidden]:
    x_reset, x_keep, x_new = jnp.split(driven, 3, axis=-1)
    h_reset, h_keep, h_new = jnp.split(echoed, 3, axis=-1)
    reset, keep = _sigmoid(x_reset + h_reset), _sigmoid(x_keep + h_keep)
    return reset, keep, jnp.tanh(x_new + reset * h_new), h_new


def _cell(hidden: Hidden, driven: Gates, echoed: Gates) -> Hidden:
    _, keep, new, _ = _gates(driven, echoed)
    return new + keep * (hidden - new)


# Automatic differentiation would store every gate at every step and add up the weight gradient
# step by step. Here each scan holds one small product, and the rest is done for all steps at once.
@jax.custom_vjp
def _unroll(
    recurrent: Array, driven: Float[Array, "time trial three_hidden"], passes: Float[Array, " time"]
) -> Float[Array, "time trial hidden"]:
    def step(hidden: Hidden, x: Gates) -> tuple[Hidden, Hidden]:
        hidden = _cell(hidden, x, hidden @ recurrent)
        return hidden, hidden

    return jax.lax.scan(step, jnp.zeros((driven.shape[1], len(recurrent))), driven)[1]


def _unroll_forward(recurrent: Array, driven: Array, passes: Array) -> tuple[Array, Any]:
    states = _unroll(recurrent, driven, passes)
    return states, (recurrent, driven, passes, states)


def _unroll_backward(saved: Any, cotangents: Array) -> tuple[Array, Array, None]:
    recurrent, driven, passes, states = saved
    before = jnp.pad(states[:-1], ((1, 0), (0, 0), (0, 0)))
    rows = before.reshape(-1, len(recurrent))
    reset, keep, new, h_new = _gates(driven, (rows @ recurrent).reshape(driven.shape))
    # How the new state moves with the input of each gate.
    by_new = (1 - keep) * (1 - new**2)
    by_reset = by_new * h_new * reset * (1 - reset)
    by_keep = (before - new) * keep * (1 - keep)
    by_echo = jnp.concatenate([by_reset, by_keep, by_new * reset], axis=-1)
    transposed = recurrent.T

    def step(later: Hidden, at: Any) -> tuple[Hidden, Hidden]:
        direct, echo, kept, passing = at
        total = direct + later
        return passing * (total * kept + (jnp.tile(total, 3) * echo) @ transposed), total

    along = (cotangents, by_echo, keep, passes)
    totals = jnp.tile(jax.lax.scan(step, jnp.zeros_like(states[0]), along, reverse=True)[1], 3)
    by_driven = jnp.concatenate([by_reset, by_keep, by_new], axis=-1)
    return rows.T @ (totals * by_echo).reshape(len(rows), -1), totals * by_driven, None


_unroll.defvjp(_unroll_forward, _unroll_backward)
