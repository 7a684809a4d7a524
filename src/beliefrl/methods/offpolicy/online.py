"""Off-policy learning from a buffer of the agent's own trials."""

import math

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.data.buffer import Buffer
from beliefrl.data.trials import Trials
from beliefrl.learners.descent import Metrics
from beliefrl.methods.base import Phase
from beliefrl.methods.offpolicy.learner import (
    OffPolicyLearner,
    State,
    counted,
    measured,
    progress_between,
)
from beliefrl.nets.layers import parameter


class OnlineLearner(OffPolicyLearner):
    @property
    def phases(self) -> tuple[Phase, ...]:
        replay, belief = self.assembly.replay, self.assembly.belief
        assert replay is not None
        return (
            Phase("warm up", self.store, replay.warmup_frames, trims=True),
            Phase("pretrain", self.pretrain, belief.pretrain_frames if belief else 0, trims=True),
            Phase("train", self.update, trims=True),
        )

    def init(self, rng: np.random.Generator) -> State:
        assert self.assembly.replay is not None
        batch = self.assembly.run.trials_per_iteration
        capacity = batch * math.ceil(self.assembly.replay.buffer_trials / batch)
        return super().init(rng)._replace(buffer=Buffer.of_trials(self.spec, capacity, 1))

    def lengthened(self, state: State, steps: int) -> State:
        return state._replace(buffer=state.buffer and state.buffer.lengthened(steps))

    def annealed(self, state: State, progress: float) -> State:
        return state._replace(frames=parameter(np.array(progress * self.assembly.run.frames)))

    def store(self, state: State, trials: Trials, key: PRNGKeyArray) -> tuple[State, Metrics]:
        assert state.buffer is not None
        buffer = state.buffer.add(trials, trials.valid[:, 0])
        return measured(counted(state, trials), trials)._replace(buffer=buffer), {}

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
        return progress_between(state, 0, self.assembly.run.frames)
