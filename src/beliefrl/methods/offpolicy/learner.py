"""The state and the two updates that online and offline learning share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.data.buffer import Buffer
from beliefrl.data.trials import Trials
from beliefrl.envs.spec import Spec
from beliefrl.learners import td
from beliefrl.learners.belief import train_belief
from beliefrl.learners.descent import AdamState, Metrics, adam_state
from beliefrl.learners.reward_model import RewardModel
from beliefrl.methods.offpolicy.config import Assembly, OffPolicyConfig
from beliefrl.methods.offpolicy.policy import ValuePolicy
from beliefrl.methods.offpolicy.relabelling import transitions
from beliefrl.nets.features import Features
from beliefrl.nets.layers import parameter
from beliefrl.nets.moments import Moments


class LearnedRewards(NamedTuple):
    model: RewardModel
    adam: AdamState
    features: Features


class State(NamedTuple):
    policy: ValuePolicy
    critics: td.Networks
    """Every network but the one that acts."""
    targets: td.Networks
    adam: AdamState
    belief_adam: AdamState | None
    frames: Float[Array, ""]
    """Only for annealing; the loop keeps the exact count."""
    buffer: Buffer | None = None
    rewards: LearnedRewards | None = None


class OffPolicyLearner:
    def __init__(self, config: OffPolicyConfig, spec: Spec) -> None:
        self.assembly, self.spec = Assembly(**vars(config)), spec
        self.assembly.check(spec)

    def init(self, rng: np.random.Generator) -> State:
        policy, belief_adam = ValuePolicy(rng, self.assembly, self.spec), None
        networks = policy.algorithm.init(
            rng, self.assembly.policy, sum(policy.input_sizes().values())
        )
        networks["policy"] = policy.network
        if policy.decoders is not None:
            belief_adam = adam_state({"encoder": policy.encoder, "decoder": policy.decoders})
        critics = {name: network for name, network in networks.items() if name != "policy"}
        targets, frames = jax.tree.map(parameter, networks), parameter(np.zeros(()))
        return State(policy, critics, targets, adam_state(networks), belief_adam, frames)

    def policy(self, state: State) -> ValuePolicy:
        return state.policy

    def _train_belief(
        self, state: State, batches: Trials, progress: Array, key: PRNGKeyArray
    ) -> tuple[State, Metrics]:
        config, decoder, policy = self.assembly.belief, self.assembly.decoder, state.policy
        assert config is not None and decoder is not None and state.belief_adam is not None
        parts = {"encoder": policy.encoder, "decoder": policy.decoders}
        scales = (policy.features, Moments.unit(self.spec.task_size))
        parts, adam, metrics = train_belief(
            config, decoder, parts, state.belief_adam, scales, batches, progress, key
        )
        policy = policy.replace(encoder=parts["encoder"], decoders=parts["decoder"])
        return state._replace(policy=policy, belief_adam=adam), metrics

    def _train_policy(
        self, state: State, trials: Trials, progress: Array, key: PRNGKeyArray
    ) -> tuple[State, Metrics]:
        relabel_key, step_key = jax.random.split(key)
        policy, batch = transitions(self.assembly, state.policy, trials, relabel_key)
        batch, valid = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), (batch, trials.valid))
        learning = td.TDState(state.critics | {"policy": policy.network}, state.targets, state.adam)
        (networks, targets, adam), metrics = td.improve(
            self.assembly.td, policy.algorithm, learning, batch, valid, progress, step_key
        )
        policy = policy.replace(network=networks.pop("policy"), progress=progress)
        return state._replace(policy=policy, critics=networks, targets=targets, adam=adam), metrics


def measured(state: State, trials: Trials) -> State:
    return state._replace(policy=state.policy.measuring_steps(trials))


def counted(state: State, trials: Trials) -> State:
    return state._replace(frames=state.frames + trials.valid.sum())


def progress_between(state: State, start: int, end: int) -> Float[Array, ""]:
    return jnp.clip((state.frames - float(start)) / float(end - start), 0, 1)
