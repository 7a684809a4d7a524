"""Deep Q-learning (Mnih et al., 2015), for discrete actions."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.learners.descent import Metrics
from beliefrl.learners.td import Batch, Networks, TDConfig
from beliefrl.losses import bellman
from beliefrl.nets.values import ActionValues, ValuePolicyConfig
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
class DQN:
    config: DQNConfig
    td: TDConfig
    counts: tuple[int, ...]

    def init(self, rng: np.random.Generator, config: ValuePolicyConfig, inputs: int) -> Networks:
        return {"policy": ActionValues(rng, config, inputs, self.counts)}

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "*shape 2"]:
        """Whether to explore, and which action."""
        draws, hold = jax.random.uniform(key, (*shape, 2)), self.config.hold
        return draws[..., np.arange(shape[-1]) // hold, :] if shape and hold > 1 else draws

    def act(self, network: ActionValues, x: Array, noise: Array, progress: Array) -> Array:
        fallen = jnp.minimum(progress / max(self.config.exploration, 1e-9), 1)
        explores = noise[0] > fallen * (1 - self.config.final_epsilon)
        random = (noise[1] * math.prod(self.counts)).astype(int)
        return network.action(jnp.where(explores, random, network(x).argmax()))

    def loss(
        self, networks: Networks, targets: Networks, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        network, slow = networks["policy"], targets["policy"]
        choice, judged = network.choice(batch.action), slow(batch.next_inputs)
        choosing = (
            jax.lax.stop_gradient(network)(batch.next_inputs) if self.config.double else judged
        )
        target = batch.reward + batch.discount * bellman.greedy_value(judged, choosing)
        if self.config.gap:
            now = slow(batch.inputs)
            target -= self.config.gap * (now.max(axis=-1) - bellman.value_of(now, choice))
        values = network(batch.inputs)
        taken = bellman.value_of(values, choice)
        total = ((taken - target) ** 2).mean()
        metrics = {"loss/value": total, "policy/value": values.max(axis=-1).mean()}
        if self.td.conservative:
            gap = bellman.conservative_gap(values, jnp.zeros_like(values), taken).mean()
            total, metrics["loss/conservative"] = total + self.td.conservative * gap, gap
        return total, metrics
