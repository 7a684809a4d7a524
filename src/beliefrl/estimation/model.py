"""The family's model: from the steps so far to the task, and to the step that comes next.

It is apart from the policy, and reads only what the agent sees and does.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from beliefrl.core.trials import Transition
from beliefrl.nets.gru import GRU
from beliefrl.nets.layers import Linear, Module, parameter, relu, sigmoid
from beliefrl.nets.normaliser import Inputs, Normaliser
from beliefrl.nets.scans import linear_scan

RECENT, WIDTH, NEXT_COMPONENTS = 24, 64, 2
_RECENT_STEPS, _LOG_RATES, _TIME_CONSTANTS = 8, (-6, -1), 3


class Evidence(NamedTuple):
    """The task model's memory. Sums of weighted values give exact posteriors in simple cases."""

    recent: Float[Array, "*batch recent"]
    sums: Float[Array, "*batch twice_pools"]
    """The weights, and then the weighted values."""
    steps: Float[Array, "*batch 1"]


class TaskModel(Module):
    """A small GRU and gated sums over the trial, with heads for the task and the next step."""

    recent: GRU
    features: Linear
    to_pools: Linear
    to_summary: Linear
    to_task: Linear
    to_situation: Linear
    to_gains: Linear
    to_next: Linear
    fading: Float[Array, " pools"] | None
    """For a plant that runs on or changes: the log of how fast each pool forgets."""
    horizon: int = eqx.field(static=True)
    """The longest trial that it was fitted to."""

    def __init__(
        self,
        rng: np.random.Generator,
        scales: Normaliser,
        outputs: int,
        pools: int,
        horizon: int,
        fades: bool,
    ) -> None:
        sizes, kinds = scales.sizes, scales.observation_categories
        inputs = sum(sizes[name] for name in _read(scales)) + 1
        self.recent = GRU(rng, inputs, RECENT, _RECENT_STEPS)
        self.features = Linear(rng, inputs + RECENT, WIDTH, 1.0)
        self.to_pools = Linear(rng, inputs + WIDTH, 2 * pools, 0.5)
        summary = WIDTH + 2 * pools + RECENT + 1
        self.to_summary = Linear(rng, summary - WIDTH, WIDTH, 1.0)
        self.to_task = Linear(rng, summary, max(outputs, 1), 0.05)
        self.to_situation = Linear(rng, sizes["state"] + sizes["action"] + RECENT, WIDTH, 1.0)
        self.to_gains = Linear(rng, WIDTH, 2 * WIDTH, 0.3)
        predicted = (kinds.count(0) + 1) * 3 * NEXT_COMPONENTS + sum(kinds)
        self.to_next, self.horizon = Linear(rng, 2 * WIDTH, predicted, 0.1), horizon
        self.fading = parameter(np.linspace(*_LOG_RATES, pools)) if fades else None

    def start(self) -> Evidence:
        return Evidence(jnp.zeros(RECENT), jnp.zeros(len(self.to_pools.bias)), jnp.zeros(1))

    def step(self, kept: Evidence, x: Float[Array, " inputs"]) -> Evidence:
        recent = self.recent.step(kept.recent, x)[0]
        added = self._added(x, recent)
        # Past the horizon old evidence fades, so that the sums stay as large as in fitting.
        share = jnp.where(kept.steps < self.horizon, 1, 1 - 1 / self.horizon)
        sums = (share if self.fading is None else self._kept(added)) * kept.sums + added
        return Evidence(recent, sums, jnp.minimum(kept.steps + 1, self.horizon))

    def unroll(self, x: Float[Array, "trial time inputs"]) -> Evidence:
        """Before each step, and after the last."""
        recent = self.recent.unroll(x)
        sums = self._summed(self._added(x, recent))
        steps = jnp.broadcast_to(jnp.arange(1.0, x.shape[1] + 1)[:, None], (*x.shape[:2], 1))
        return jax.tree.map(
            lambda x: jnp.pad(x, ((0, 0), (1, 0), (0, 0))), Evidence(recent, sums, steps)
        )

    def at(self, x: Float[Array, "trial time inputs"], times: Int[Array, "trial some"]) -> Evidence:
        """`unroll` at some times only. Products are faster than gathers, most of all backwards."""
        recent, ago = self.recent.unroll(x), times[..., None] - jnp.arange(x.shape[1])[None, None]
        added, last = self._added(x, recent), 1.0 * (ago == 1)
        sums = (1.0 * (ago > 0)) @ added if self.fading is None else last @ self._summed(added)
        return Evidence(last @ recent, sums, 1.0 * times[..., None])

    def summary(self, kept: Evidence) -> Float[Array, "*batch summary"]:
        weights, values = jnp.split(kept.sums, 2, axis=-1)
        time = jnp.log(1 + kept.steps)
        amounts = jnp.log(1 + weights) - 0.5 * time
        x = jnp.concatenate([values / (1 + weights), amounts, kept.recent, 0.5 * time - 1], -1)
        return jnp.concatenate([_silu(self.to_summary(x)), x], axis=-1)

    def task(self, summary: Float[Array, "*batch summary"]) -> Float[Array, "*batch outputs"]:
        return self.to_task(summary)

    def next_step(
        self, kept: Evidence, summary: Float[Array, "*batch summary"], seen: Inputs
    ) -> Float[Array, "*batch predicted"]:
        """The task scales and shifts the effect of the state and the action."""
        now = self.to_situation(jnp.concatenate([seen["state"], seen["action"], kept.recent], -1))
        gains, shifts = jnp.split(self.to_gains(summary[..., :WIDTH]), 2, axis=-1)
        scaled = now * (1 + gains)
        return self.to_next(jnp.concatenate([scaled, relu(scaled + shifts)], axis=-1))

    def _summed(self, added: Float[Array, "trial time twice_pools"]) -> Array:
        if self.fading is None:
            return jnp.cumsum(added, axis=1)
        return linear_scan(self._kept(added).swapaxes(0, 1), added.swapaxes(0, 1)).swapaxes(0, 1)

    def _kept(self, added: Float[Array, "*batch twice_pools"]) -> Array:
        """New evidence pushes old out, so a calm plant is remembered for longer. Each pool also
        fades with time, and so is settled by the horizon."""
        assert self.fading is not None
        weights = jnp.split(added, 2, axis=-1)[0]
        rates = jnp.broadcast_to(jnp.exp(self.fading), weights.shape)
        kept = 1 / (1 + _TIME_CONSTANTS / self.horizon + rates * weights)
        return jnp.concatenate([kept, kept], axis=-1)

    def _added(self, x: Array, recent: Array) -> Float[Array, "*batch twice_pools"]:
        hidden = _silu(self.features(jnp.concatenate([x, recent], axis=-1)))
        gates, values = jnp.split(self.to_pools(jnp.concatenate([x, hidden], -1)), 2, axis=-1)
        weights = relu(gates + 0.5) ** 2
        return jnp.concatenate([weights, weights * values], axis=-1)


def model_inputs(scales: Normaliser, steps: Transition) -> tuple[Inputs, Float[Array, "*batch _"]]:
    """The steps' parts by name, and all that the model reads of them as one array."""
    seen = scales.of_steps(steps)
    ends = steps.episode_end[..., None].astype(jnp.float32)
    return seen, jnp.concatenate([*(seen[name] for name in _read(scales)), ends], axis=-1)


def _read(scales: Normaliser) -> list[str]:
    names = ["state", "action", "change", "reward"]
    return [*names, "next_state"] if any(scales.observation_categories) else names


def _silu(x: Array) -> Array:
    return x * sigmoid(x)
