"""Deep Q-learning (Mnih et al., 2015)."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.core.method import Metrics
from beliefrl.nets.distributions import joint_mask, masked
from beliefrl.nets.values import ActionValues
from beliefrl.rl.algorithm import (
    Batch,
    OneLossAlgorithm,
    Stage,
    conservative_gap,
    greedy_value,
    value_of,
)
from beliefrl.rl.optimiser import Params
from beliefrl.settings.values import Count, Fraction


@dataclass(frozen=True, kw_only=True)
class DQNConfig:
    double: bool = True
    """Choose the next action with the trained network, and judge it with the target."""
    gap: Fraction = 0.0
    """Advantage learning (Bellemare et al., 2016): lowers each action's target by this share of
    what it loses against the best, which keeps small differences from drowning in error."""
    final_epsilon: Fraction = 0.05
    """The chance of a random action falls linearly from 1 to this."""
    exploration: Fraction = 0.5
    """The share of the run over which it falls."""
    hold: Count = 1
    """Steps for which a random action is held. Longer holds get further than dithering does."""


@dataclass(frozen=True)
class DQN(OneLossAlgorithm):
    """Double, duelling deep Q-learning with epsilon-greedy exploration, for discrete actions."""

    config: DQNConfig
    counts: tuple[int, ...]

    def networks(self, rng: np.random.Generator, inputs: int) -> Params:
        return {"policy": ActionValues(rng, self.layers, inputs, self.counts)}

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "*shape 2"]:
        """Two uniform numbers: whether to explore, and which random action to take."""
        draws, hold = jax.random.uniform(key, (*shape, 2)), self.config.hold
        return draws[..., np.arange(shape[-1]) // hold, :] if shape and hold > 1 else draws

    def act(
        self, actor: ActionValues, x: Array, noise: Array, now: Stage, mask: Array | None = None
    ) -> Array:
        fallen = jnp.minimum(now.progress / max(self.config.exploration, 1e-9), 1)
        explores = noise[0] > fallen * (1 - self.config.final_epsilon)
        random = (noise[1] * math.prod(self.counts)).astype(int)
        if mask is not None:
            allowed = 1.0 * (joint_mask(mask, self.counts) > 0)
            ranks = allowed @ np.tri(len(allowed), dtype=np.float32).T
            random = (1.0 * (ranks > noise[1] * allowed.sum())).argmax()
        return actor.action(jnp.where(explores, random, self._allowed(actor(x), mask).argmax()))

    def _allowed(self, values: Array, mask: Array | None) -> Array:
        return values if mask is None else masked(values, joint_mask(mask, self.counts))

    def loss(
        self, networks: Params, targets: Params, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        network, target_network = networks["policy"], targets["policy"]
        choice, next_values = network.choice(batch.action), target_network(batch.next_inputs)
        choosing = (
            jax.lax.stop_gradient(network)(batch.next_inputs) if self.config.double else next_values
        )
        mask, next_mask = batch.masks or (None, None)
        best = greedy_value(next_values, self._allowed(choosing, next_mask))
        target = batch.reward + batch.discount * best
        if self.config.gap:
            now = target_network(jax.lax.stop_gradient(batch.inputs))
            regret = self._allowed(now, mask).max(axis=-1) - value_of(now, choice)
            target -= self.config.gap * regret
        values = network(batch.inputs)
        taken = value_of(values, choice)
        total = ((taken - target) ** 2).mean()
        metrics = {"loss/value": total, "policy/value": values.max(axis=-1).mean()}
        if self.td.conservative:
            gap = conservative_gap(values, jnp.zeros_like(values), taken).mean()
            total, metrics["loss/conservative"] = total + self.td.conservative * gap, gap
        return total, metrics
