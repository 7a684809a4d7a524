"""The GRU, with its gradient through time written out for speed."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from beliefrl.nets.layers import Linear, parameter, sigmoid
from beliefrl.nets.sequences import Hidden, SequenceModel

Gates = list[Hidden]
"""Input projections of the reset, keep and new gates. Slices of one array would not vectorise."""


class GRU(SequenceModel):
    """A gated recurrent unit (Cho et al., 2014). Its carry is its summary.

    Units start with time constants spread up to `horizon` steps (Tallec and Ollivier, 2018).
    """

    from_input: Linear
    recurrent: Float[Array, "hidden three_hidden"]
    most_kept: float = eqx.field(static=True)
    """A cap on the gate that keeps a unit's value, and so on its time constant."""

    def __init__(
        self, rng: np.random.Generator, inputs: int, hidden: int, horizon: int, most_kept: float = 1
    ) -> None:
        self.most_kept = most_kept
        keep = np.log(np.geomspace(1, max(horizon, 1), hidden))
        bias = np.concatenate([np.zeros(hidden), keep, np.zeros(hidden)])
        self.size, self.from_input = hidden, Linear(rng, inputs, 3 * hidden, 1.0, bias)
        blocks = [np.linalg.qr(rng.standard_normal((hidden, hidden)))[0] for _ in range(3)]
        self.recurrent = parameter(np.concatenate(blocks, axis=1))

    def step(self, carry: Hidden, x: Float[Array, "*batch inputs"]) -> tuple[Hidden, Hidden]:
        projections = jnp.split(self.from_input(x), 3, axis=-1), carry @ self.recurrent
        hidden = _cell(carry, *projections, self.most_kept)
        return hidden, hidden

    def unroll(
        self, x: Float[Array, "trial time inputs"], backprop_steps: int | None = None
    ) -> Float[Array, "trial time hidden"]:
        return self.unroll_from(jnp.zeros((len(x), self.size)), x, backprop_steps)

    def unroll_from(
        self, carry: Hidden, x: Float[Array, "trial time inputs"], backprop_steps: int | None = None
    ) -> Float[Array, "trial time hidden"]:
        time = np.arange(x.shape[1])
        passes = jnp.asarray(time % (backprop_steps or len(time)) != 0, jnp.float32)
        input_projection = jnp.split(self.from_input(x.swapaxes(0, 1)), 3, axis=-1)
        states = _unroll(self.most_kept, self.recurrent, input_projection, passes, carry)
        return states.swapaxes(0, 1)


def fast_last_summary(
    gru: GRU, x: Float[Array, "batch time inputs"], present: Bool[Array, "batch time"]
) -> Float[Array, "batch hidden"]:
    """`last_summary` with the written-out gradient. The absent steps must be the first ones."""
    # With an input projection of zero, a state of zero stays zero.
    projections = jnp.split(gru.from_input(x.swapaxes(0, 1)), 3, axis=-1)
    masked = [jnp.where(present.T[..., None], gate, 0) for gate in projections]
    return _unroll(
        gru.most_kept, gru.recurrent, masked, jnp.ones(x.shape[1]), jnp.zeros((len(x), gru.size))
    )[-1]


def _cell(
    hidden: Hidden,
    input_projection: Gates,
    hidden_projection: Float[Array, "*batch three_hidden"],
    most_kept: float,
) -> Hidden:
    _, keep, new, _ = gates(input_projection, hidden_projection)
    return new + _capped(keep, most_kept) * (hidden - new)


def _capped(gate: Hidden, most_kept: float) -> Hidden:
    return gate if most_kept == 1 else most_kept * gate


def gates(
    input_projection: Gates, hidden_projection: Array
) -> tuple[Hidden, Hidden, Hidden, Hidden]:
    h_reset, h_keep, h_new = jnp.split(hidden_projection, 3, axis=-1)
    reset, keep = sigmoid(input_projection[0] + h_reset), sigmoid(input_projection[1] + h_keep)
    return reset, keep, jnp.tanh(input_projection[2] + reset * h_new), h_new


# Automatic differentiation would store every gate at every step and add up the weight gradient
# step by step. Here each scan holds one small product, and the rest is done for all steps at once.
@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _unroll(
    most_kept: float,
    recurrent: Array,
    input_projection: Gates,
    passes: Float[Array, " time"],
    start: Hidden,
) -> Float[Array, "time trial hidden"]:
    """No gradient reaches `start`."""
    return _unroll_forward(most_kept, recurrent, input_projection, passes, start)[0]


def _unroll_forward(
    most_kept: float, recurrent: Array, input_projection: Gates, passes: Array, start: Hidden
) -> tuple[Array, Any]:
    def step(hidden: Hidden, x: Gates) -> tuple[Hidden, Any]:
        hidden_projection = hidden @ recurrent
        hidden = _cell(hidden, x, hidden_projection, most_kept)
        return hidden, (hidden, hidden_projection)

    states, hidden_projection = jax.lax.scan(step, start, input_projection)[1]
    return states, (recurrent, input_projection, passes, start, states, hidden_projection)


def _unroll_backward(
    most_kept: float, saved: Any, cotangents: Array
) -> tuple[Array, Gates, None, None]:
    recurrent, input_projection, passes, start, states, hidden_projection = saved
    before = jnp.concatenate([start[None], states[:-1]])
    reset, gate, new, h_new = gates(input_projection, hidden_projection)
    keep = _capped(gate, most_kept)
    # How the new state moves with the input of each gate.
    by_new = (1 - keep) * (1 - new**2)
    by_reset = by_new * h_new * reset * (1 - reset)
    by_keep = (before - new) * keep * (1 - gate)
    transposed = recurrent.T

    def step(later: Hidden, at: Any) -> tuple[Hidden, Any]:
        direct, by_hidden, kept, passing = at
        total = direct + later
        to_hidden = (total[:, None] * by_hidden).reshape(len(total), -1)
        return passing * (total * kept + to_hidden @ transposed), (total, to_hidden)

    along = (cotangents, jnp.stack([by_reset, by_keep, by_new * reset], axis=2), keep, passes)
    totals, to_hidden = jax.lax.scan(step, jnp.zeros_like(states[0]), along, reverse=True)[1]
    # The barrier makes the transpose a copy, after which the product is much faster on a CPU.
    columns = jax.lax.optimization_barrier(before.reshape(-1, len(recurrent)).T)
    to_recurrent = columns @ to_hidden.reshape(-1, len(transposed))
    return to_recurrent, [totals * by_reset, totals * by_keep, totals * by_new], None, None


_unroll.defvjp(_unroll_forward, _unroll_backward)
