"""The steps that the updates of the DQN and SAC methods are made of, and their policy."""

import math
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.agents.learner import AgentLearner, AnnealingLearner, AnyBonus
from beliefrl.agents.off_policy_config import OffPolicyConfig
from beliefrl.agents.policy import ContextPolicy, Memory, vae_update
from beliefrl.agents.relabelling import drawn_steps, memories, transitions
from beliefrl.core.method import Metrics
from beliefrl.core.policy import Percept
from beliefrl.core.trials import Trials, flattened
from beliefrl.envs.spaces import MASK
from beliefrl.envs.spec import Spec
from beliefrl.nets.layers import Module, parameter
from beliefrl.nets.normaliser import Inputs
from beliefrl.rl.algorithm import OneLossAlgorithm, Stage, TDState
from beliefrl.rl.buffer import Buffer
from beliefrl.rl.optimiser import AdamState, Params, adam_state


class ValuePolicy(ContextPolicy):
    """Acts by DQN's values or by SAC's actor."""

    network: Any
    progress: Float[Array, ""]
    """How far training has come, from 0 to 1, which sets how much DQN explores."""
    algorithm: OneLossAlgorithm = eqx.field(static=True)

    def __init__(self, rng: np.random.Generator, config: OffPolicyConfig, spec: Spec) -> None:
        super().__init__(rng, config, spec)
        self.algorithm, self.progress = config.algorithm(spec), parameter(np.zeros(()))
        self.network = self.algorithm.networks(rng, sum(self.input_sizes().values()))["policy"]

    def action_noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        return self.algorithm.noise(key, shape)

    def act(self, memory: Memory, percept: Percept, noise: Array) -> tuple[Array, None]:
        inputs, now = self.inputs(memory, percept, noise), Stage(self.progress)
        x, mask = self.joined(inputs), [inputs[MASK]] if MASK in inputs else []
        return self.algorithm.act(self.network, x, self.for_action(noise), now, *mask), None

    def joined(self, inputs: Inputs) -> Float[Array, "*batch inputs"]:
        named = sorted(self.scaled(inputs).items())
        return jnp.concatenate([x for name, x in named if name != MASK], axis=-1)


class OffPolicyState(Module):
    policy: ValuePolicy
    critics: Params
    """All trained networks except the one that acts."""
    targets: Params
    adam: AdamState
    belief_adam: Any
    frames: Float[Array, ""]
    bonus: AnyBonus | None
    buffer: Any = None
    """The replay buffer of trials; None for a learner from logs."""


S = TypeVar("S", bound=OffPolicyState)


class OffPolicyLearner(AgentLearner):
    """A method that learns by DQN or SAC derives from this, and builds on these steps."""

    def improve_policy(
        self, state: S, trials: Trials, progress: Array, key: PRNGKeyArray
    ) -> tuple[S, Metrics]:
        """Gradient steps on transitions from `trials`, whose beliefs are computed afresh."""
        (relabel_key, step_key), td, policy = jax.random.split(key), self.config.td, state.policy
        bonus, intrinsic = state.bonus, None
        bonus_metrics: Metrics = {}
        if bonus is not None:
            surprise = policy.surprise(memories(policy, trials)[0], trials.steps)
            bonus, intrinsic, bonus_metrics = bonus.intrinsic_reward(
                policy.normaliser, trials, progress, jax.random.fold_in(key, 2), surprise
            )
        policy, batch = transitions(policy, trials, relabel_key, intrinsic)
        row_key, loss_key = jax.random.split(step_key)
        rows = drawn_steps(trials, row_key, (td.updates, td.batch_steps))
        batches = jax.tree.map(lambda leaf: leaf[rows], flattened(batch))
        before = TDState(state.critics | {"policy": policy.network}, state.targets, state.adam)
        after, metrics = policy.algorithm.update(before, batches, loss_key, Stage(progress))
        policy = policy.replace(network=after.networks.pop("policy"), progress=progress)
        learned = {"critics": after.networks, "targets": after.targets, "adam": after.adam}
        return state.replace(policy=policy, bonus=bonus, **learned), bonus_metrics | metrics

    def improve_belief(
        self, state: S, batches: Trials, progress: Array, key: PRNGKeyArray
    ) -> tuple[S, Metrics]:
        policy, adam, metrics = vae_update(state.policy, state.belief_adam, batches, progress, key)
        return state.replace(policy=policy, belief_adam=adam), metrics

    def update_normalisers(self, state: S, trials: Trials) -> S:
        return self.count(state, trials).replace(policy=state.policy.with_step_moments(trials))

    def init(self, rng: np.random.Generator) -> OffPolicyState:
        policy = ValuePolicy(rng, self.config, self.spec)
        inputs = sum(policy.input_sizes().values())
        critics, targets, adam = policy.algorithm.init(rng, inputs, policy=policy.network)
        del critics["policy"]
        belief_adam = self.config.belief and adam_state(policy.vae_params)
        frames, bonus = parameter(np.zeros(())), self.new_bonus(rng, policy.normaliser)
        return OffPolicyState(policy, critics, targets, adam, belief_adam, frames, bonus)

    def policy(self, state: OffPolicyState) -> ValuePolicy:
        return state.policy


class OnlineLearner(OffPolicyLearner, AnnealingLearner):
    """Learns from a buffer of its own trials."""

    def store(self, state: S, trials: Trials, key: PRNGKeyArray) -> tuple[S, Metrics]:
        buffer = state.buffer.add(trials, trials.valid[:, 0])
        return self.update_normalisers(state, trials).replace(buffer=buffer), {}

    def lengthened(self, state: S, steps: int) -> S:
        return state.replace(buffer=state.buffer.lengthened(steps))

    def init(self, rng: np.random.Generator) -> OffPolicyState:
        batch = self.config.run.trials_per_iteration
        capacity = batch * math.ceil(self.config.replay.buffer_trials / batch)
        return super().init(rng).replace(buffer=Buffer.of_trials(self.spec, capacity, 1))
