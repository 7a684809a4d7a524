"""A policy that acts by PPO's actor."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.data.acting import Percept
from beliefrl.envs.spaces import action_scaling
from beliefrl.envs.spec import Spec
from beliefrl.methods.context import ContextPolicy, Memory
from beliefrl.methods.onpolicy.config import Assembly
from beliefrl.nets.actor_critic import ActorCritic
from beliefrl.nets.features import feature_size


class Notes(NamedTuple):
    """What PPO needs in order to replay a decision."""

    memory: Memory
    noise: Float[Array, "*batch noise"]
    sampled_action: Float[Array, "*batch action"]
    """Before clipping."""
    log_prob: Float[Array, "*batch"]


class PPOPolicy(ContextPolicy):
    actor_critic: ActorCritic

    def __init__(self, rng: np.random.Generator, assembly: Assembly, spec: Spec) -> None:
        super().__init__(rng, assembly, spec)
        sizes = self.input_sizes()
        self.actor_critic = ActorCritic(rng, assembly.policy, sizes, spec)

    def action_noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        draw = jax.random.gumbel if all(self.spec.action_categories) else jax.random.normal
        return draw(key, (*shape, feature_size(self.spec.action_categories)))

    def act(self, memory: Memory, percept: Percept, noise: Array) -> tuple[Array, Notes]:
        distribution, _ = self.actor_critic(self.scaled(self.inputs(memory, percept, noise)))
        sampled = distribution.sample(self.for_action(noise))
        centre, radius, low, high = action_scaling(self.spec.action_space)
        action = jnp.clip(sampled, (low - centre) / radius, (high - centre) / radius)
        return action, Notes(memory, noise, sampled, distribution.log_prob(sampled))
