"""The policy that the PPO methods train."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.agents.config import OnPolicyConfig
from beliefrl.agents.policy import ContextPolicy, Memory
from beliefrl.belief.encoder import Resumed
from beliefrl.core.policy import Percept
from beliefrl.core.trials import Transition, Trials
from beliefrl.envs.spaces import action_scaling, scaled_limits
from beliefrl.envs.spec import Spec
from beliefrl.nets.actor_critic import ActorCritic
from beliefrl.nets.distributions import Distribution
from beliefrl.nets.inputs import FROM_BELIEF
from beliefrl.nets.keyed import KeyedMemory, Slots
from beliefrl.nets.layers import parameter
from beliefrl.nets.normaliser import Inputs
from beliefrl.nets.parts import Weighted
from beliefrl.rl.optimiser import Params

_SHARES = 4
"""How many different shares of exploring steps the rows of a batch have."""


class RolloutExtras(NamedTuple):
    """What is stored at each step so that PPO can recompute the action's probability."""

    memory: Memory
    noise: Float[Array, "*batch noise"]
    sampled_action: Float[Array, "*batch action"]
    """The action before it was clipped."""
    log_prob: Float[Array, "*batch"]


class PPOPolicy(ContextPolicy):
    """PPO's actor-critic as a policy. It can recompute its outputs on stored trials."""

    actor_critic: ActorCritic
    keyed: KeyedMemory | None
    sharpness: Float[Array, ""] | None

    def __init__(self, rng: np.random.Generator, config: OnPolicyConfig, spec: Spec) -> None:
        super().__init__(rng, config, spec)
        state = self.normaliser.sizes["state"]
        self.keyed = KeyedMemory(rng, spec, state) if config.is_keyed else None
        self.sharpness = parameter(np.ones(())) if config.ppo.sharpening > 1 else None
        self.actor_critic = self.new_actor_critic(rng)

    def new_actor_critic(self, rng: np.random.Generator) -> ActorCritic:
        slots = self.keyed.size if self.keyed else 0
        return ActorCritic(rng, self.config.policy, self.input_sizes(), self.spec, slots)

    def start(self) -> Memory:
        last = (
            jnp.zeros(len(self.spec.action_categories)) if self.config.policy.max_change else None
        )
        tables = self.keyed.start() if self.keyed else None
        return super().start()._replace(tables=tables, action=last)

    def observe(self, memory: Memory, transition: Transition) -> Memory:
        after = super().observe(memory, transition)
        if memory.action is not None:
            after = after._replace(action=transition.action)
        if self.keyed is None or memory.tables is None:
            return after
        return after._replace(tables=self.keyed.write(memory.tables, self.normaliser, transition))

    def action_noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        noise, least = self._drawn_noise(key, shape), self.config.ppo.least_exploring
        if least == 1 or not self.spec.continuing or len(shape) != 2:
            return noise
        # By row, so that a unit keeps its share for life, and twins have the same.
        shares = least ** (np.arange(shape[0]) // 2 % _SHARES / (_SHARES - 1))
        coins = jax.random.uniform(jax.random.fold_in(key, 2), shape)
        return noise * (coins < shares[:, None])[..., None]

    def _drawn_noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        counts = self.spec.action_categories
        if all(counts):
            return jax.random.gumbel(key, (*shape, self.actor_critic.outputs))
        normal = jax.random.normal(key, (*shape, counts.count(0)))
        if not any(counts):
            return normal
        gumbel = jax.random.gumbel(jax.random.fold_in(key, 1), (*shape, sum(counts)))
        return jnp.concatenate([gumbel, normal], axis=-1)

    def act(self, memory: Memory, percept: Percept, noise: Array) -> tuple[Array, RolloutExtras]:
        inputs, slots = self.scaled(self.inputs(memory, percept, noise)), None
        if self.keyed is not None and memory.tables is not None:
            slots = self.keyed.recall(memory.tables, self.normaliser, percept.observation)
        distribution, _ = self.decide(inputs, slots)
        sampled = distribution.sample(self.for_action(noise))
        action = self.limited(sampled, memory)
        # The tables are too large to note at every step, and PPO can rebuild them.
        noted = memory._replace(tables=None)
        return action, RolloutExtras(noted, noise, sampled, distribution.log_prob(sampled))

    def limited(self, wanted: Array, memory: Memory) -> Float[Array, " action"]:
        """The action, clipped to its bounds and to `policy.max_change` from the last one."""
        radius = action_scaling(self.spec.action_space)[1]
        if memory.action is not None:
            most = np.float32(np.array(self.config.policy.max_change) / radius)
            near = jnp.clip(wanted, memory.action - most, memory.action + most)
            wanted = jnp.where(memory.clock[0] > 0, near, wanted)
        return jnp.clip(wanted, *scaled_limits(self.spec.action_space))

    def without_history(self, memory: Memory) -> Memory | None:
        blank = super().without_history(memory)
        return blank and blank._replace(action=memory.action)

    def decide(self, inputs: Inputs, slots: Slots | None = None) -> tuple[Distribution, Array]:
        """(the distribution of actions, the value)"""
        return self.actor_critic(inputs, slots, self.sharpness)

    @property
    def ppo_params(self) -> Params:
        """The networks that PPO's loss trains."""
        params: Params = {"policy": self.actor_critic, "own_memory": self.own_memory}
        params["keyed"] = self.keyed
        if self.belief_model and self.config.policy_trains_encoder:
            params["memory"] = self.belief_model.encoder
        return {name: part for name, part in params.items() if part is not None}

    def with_params(self, params: Params) -> Self:
        return super().with_params(
            {"actor_critic" if k == "policy" else k: x for k, x in params.items()}
        )

    def inputs_along(self, trials: Trials, memory: Memory | None = None) -> Inputs:
        """The policy's inputs at each step, by default from the stored hidden states."""
        notes = trials.extras
        return self.inputs(memory or notes.memory, self.percept(trials), notes.noise)

    def evaluate_steps(self, params: Params, inputs: Inputs) -> Any:
        """(distribution, value, further losses) under `params`, from inputs that are given."""
        return *self.with_params(params).decide(inputs), {}

    def evaluate_sequences(self, params: Params, trials: Trials) -> Any:
        """`evaluate_steps` for whole trials, with a gradient through time."""
        current = self.with_params(params)
        memory, losses = current.unrolled(trials, behaviour=self)
        inputs = self.scaled(current.inputs_along(trials, memory))
        if self.config.detaches_belief:
            inputs |= {k: jax.lax.stop_gradient(inputs[k]) for k in FROM_BELIEF if k in inputs}
        return *current.decide(inputs, current.slots_along(trials)), losses

    def slots_along(self, trials: Trials, after: bool = False) -> Slots | None:
        if self.keyed is None:
            return None
        return self.keyed.recall_along(self.normaliser, trials.steps, after)

    def unrolled(self, trials: Trials, behaviour: Self) -> tuple[Memory, Weighted]:
        """The memory before each step, computed anew wherever PPO trains it."""
        memory, model, steps = trials.extras.memory, self.belief_model, trials.steps
        if model and self.config.policy_trains_encoder:
            resumed = self._resumed(memory, memory.carry, memory.hidden)
            memory = memory._replace(
                hidden=model.summaries(self.normaliser, steps, resumed)[:, :-1]
            )
        if model and self.own_memory:
            seen = model.read(self.normaliser, steps)
            resumed = self._resumed(memory, memory.own_carry, memory.own)
            own = self.own_memory.unroll(seen, steps.episode_end, resumed)
            memory = memory._replace(own=own[:, :-1])
        return memory, {}

    def _resumed(self, noted: Memory, carry: Any, summary: Any) -> Resumed | None:
        if not self.spec.continuing:
            return None
        scales = self.normaliser.reward_moments
        reward = None if noted.reward is None else scales.standardise(noted.reward)
        along = Resumed(carry, summary, noted.clock[..., 0] == 0, reward)
        return jax.tree.map(lambda leaf: leaf[:, 0], along)

    def after_each_step(self, trials: Trials) -> Memory:
        return jax.vmap(jax.vmap(self.observe))(trials.extras.memory, trials.steps)
