"""Off-policy learning on beliefs: online from a buffer, or offline from trials drawn from logs."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.data.buffer import TrialBuffer
from beliefrl.data.trials import Trials
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.learners import td
from beliefrl.learners.belief import belief_losses, draw_terms, train_belief
from beliefrl.learners.descent import AdamState, Metrics, adam_state
from beliefrl.learners.reward_model import RewardModel, train_reward_model
from beliefrl.methods.base import Phase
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
    buffer: TrialBuffer | None = None
    rewards: LearnedRewards | None = None


class _Learner:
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


class OnlineLearner(_Learner):
    @property
    def phases(self) -> tuple[Phase, ...]:
        replay, belief = self.assembly.replay, self.assembly.belief
        assert replay is not None
        return (
            Phase("warm up", self.store, until_frames=replay.warmup_frames),
            Phase("pretrain", self.pretrain, until_frames=belief.pretrain_frames if belief else 0),
            Phase("train", self.update),
        )

    def init(self, rng: np.random.Generator) -> State:
        assert self.assembly.replay is not None
        batch = self.assembly.run.trials_per_iteration
        capacity = batch * math.ceil(self.assembly.replay.buffer_trials / batch)
        return super().init(rng)._replace(buffer=TrialBuffer.empty(self.spec, capacity))

    def store(self, state: State, trials: Trials, key: PRNGKeyArray) -> tuple[State, Metrics]:
        assert state.buffer is not None
        return _measured(_counted(state, trials), trials)._replace(
            buffer=state.buffer.add(trials)
        ), {}

    def pretrain(self, state: State, trials: Trials, key: PRNGKeyArray) -> tuple[State, Metrics]:
        (state, _), config = self.store(state, trials, key), self.assembly.belief
        if config is None or state.buffer is None:
            return state, {}
        sample_key, loss_key = jax.random.split(key)
        batches = state.buffer.sample(sample_key, (config.updates, config.batch_trials))
        return self._train_belief(state, batches, self._progress(state), loss_key)

    def update(self, state: State, trials: Trials, key: PRNGKeyArray) -> tuple[State, Metrics]:
        """Beliefs are computed afresh for each draw, so none is ever stale."""
        belief_key, sample_key, policy_key = jax.random.split(key, 3)
        state, belief_metrics = self.pretrain(state, trials, belief_key)
        assert state.buffer is not None and self.assembly.replay is not None
        drawn = state.buffer.sample(sample_key, (self.assembly.replay.batch_trials,))
        state, metrics = self._train_policy(state, drawn, self._progress(state), policy_key)
        return state, metrics | belief_metrics

    def _progress(self, state: State) -> Float[Array, ""]:
        return _between(state, 0, self.assembly.run.frames)


class OfflineLearner(_Learner):
    """Each part learns in its own phase, and is frozen afterwards."""

    def __init__(self, config: OffPolicyConfig, spec: Spec) -> None:
        super().__init__(config, spec)
        mixing, model, belief = (
            self.assembly.mixing,
            self.assembly.reward_model,
            self.assembly.belief,
        )
        assert mixing is not None and model is not None and belief is not None
        self._rewards_until = model.frames if mixing.rewards == "learned" else 0
        self._belief_until = self._rewards_until + belief.pretrain_frames
        run = self.assembly.run
        batch = run.trials_per_iteration * spec.trial_steps
        for phase, frames in (
            ("belief model", belief.pretrain_frames),
            ("policy", run.frames - self._belief_until),
        ):
            if frames < batch:
                raise UsageError(
                    f"The {phase} would get less than one iteration of {batch:,} frames. Raise "
                    "run.frames, or change belief.pretrain_frames or reward_model.frames."
                )

    @property
    def phases(self) -> tuple[Phase, ...]:
        return (
            Phase("rewards", self.learn_rewards, until_frames=self._rewards_until),
            Phase("belief", self.learn_belief, until_frames=self._belief_until),
            Phase("policy", self.learn_policy),
        )

    def init(self, rng: np.random.Generator) -> State:
        state = super().init(rng)
        if not self._rewards_until or self.assembly.reward_model is None:
            return state
        features = jax.tree.map(parameter, state.policy.features)
        model = RewardModel(rng, self.assembly.reward_model, self.spec, features.sizes)
        return state._replace(rewards=LearnedRewards(model, adam_state({"": model}), features))

    def learn_rewards(
        self, state: State, trials: Trials, key: PRNGKeyArray
    ) -> tuple[State, Metrics]:
        assert state.rewards is not None and self.assembly.reward_model is not None
        (model, adam, features), steps = state.rewards, trials.steps
        features = features.update(
            steps.observation, steps.reward, steps.next_observation, trials.valid
        )
        progress = _between(state, 0, self._rewards_until)
        model, adam, metrics = train_reward_model(
            self.assembly.reward_model, model, adam, features, trials, progress, key
        )
        return _counted(state, trials)._replace(
            rewards=LearnedRewards(model, adam, features)
        ), metrics

    def learn_belief(
        self, state: State, trials: Trials, key: PRNGKeyArray
    ) -> tuple[State, Metrics]:
        config, trials = self.assembly.belief, _relabelled(state, trials)
        assert config is not None
        rows = np.resize(np.arange(len(trials.valid)), (config.updates, config.batch_trials))
        batches = jax.tree.map(lambda leaf: leaf[rows], trials._replace(info={}))
        progress = _between(state, self._rewards_until, self._belief_until)
        return self._train_belief(
            _measured(_counted(state, trials), trials), batches, progress, key
        )

    def learn_policy(
        self, state: State, trials: Trials, key: PRNGKeyArray
    ) -> tuple[State, Metrics]:
        progress = _between(state, self._belief_until, self.assembly.run.frames)
        return self._train_policy(
            _counted(state, trials), _relabelled(state, trials), progress, key
        )

    def assess(self, state: State, trials: Trials, key: PRNGKeyArray) -> Metrics:
        """The belief model's losses on trials that it never learns from."""
        config, policy = self.assembly.belief, state.policy
        assert config is not None and policy.encoder is not None and policy.decoders is not None
        draw = draw_terms(config, trials, policy.encoder.latent_size, key)
        return belief_losses(config, policy.encoder, policy.decoders, policy.features, trials, draw)


def _relabelled(state: State, trials: Trials) -> Trials:
    learned = state.rewards
    return trials if learned is None else learned.model.relabel(trials, learned.features)


def _measured(state: State, trials: Trials) -> State:
    return state._replace(policy=state.policy.measuring_steps(trials))


def _counted(state: State, trials: Trials) -> State:
    return state._replace(frames=state.frames + trials.valid.sum())


def _between(state: State, start: int, end: int) -> Float[Array, ""]:
    return jnp.clip((state.frames - float(start)) / float(end - start), 0, 1)
