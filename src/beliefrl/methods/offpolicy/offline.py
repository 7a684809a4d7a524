"""Off-policy learning from trials drawn from logs."""

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from beliefrl.data.trials import Trials
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.learners.belief import belief_losses, draw_terms
from beliefrl.learners.descent import Metrics, adam_state
from beliefrl.learners.reward_model import RewardModel, train_reward_model
from beliefrl.methods.base import Phase
from beliefrl.methods.offpolicy.config import OffPolicyConfig
from beliefrl.methods.offpolicy.learner import (
    LearnedRewards,
    OffPolicyLearner,
    State,
    counted,
    measured,
    progress_between,
)
from beliefrl.nets.layers import parameter


class OfflineLearner(OffPolicyLearner):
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
        progress = progress_between(state, 0, self._rewards_until)
        model, adam, metrics = train_reward_model(
            self.assembly.reward_model, model, adam, features, trials, progress, key
        )
        return counted(state, trials)._replace(
            rewards=LearnedRewards(model, adam, features)
        ), metrics

    def learn_belief(
        self, state: State, trials: Trials, key: PRNGKeyArray
    ) -> tuple[State, Metrics]:
        config, trials = self.assembly.belief, _relabelled(state, trials)
        assert config is not None
        rows = np.resize(np.arange(len(trials.valid)), (config.updates, config.batch_trials))
        batches = jax.tree.map(lambda leaf: leaf[rows], trials._replace(info={}))
        progress = progress_between(state, self._rewards_until, self._belief_until)
        return self._train_belief(measured(counted(state, trials), trials), batches, progress, key)

    def learn_policy(
        self, state: State, trials: Trials, key: PRNGKeyArray
    ) -> tuple[State, Metrics]:
        progress = progress_between(state, self._belief_until, self.assembly.run.frames)
        return self._train_policy(counted(state, trials), _relabelled(state, trials), progress, key)

    def assess(self, state: State, trials: Trials, key: PRNGKeyArray) -> Metrics:
        """The belief model's losses on trials that it never learns from."""
        config, policy = self.assembly.belief, state.policy
        assert config is not None and policy.encoder is not None and policy.decoders is not None
        draw = draw_terms(config, trials, policy.encoder.latent_size, key)
        return belief_losses(config, policy.encoder, policy.decoders, policy.features, trials, draw)


def _relabelled(state: State, trials: Trials) -> Trials:
    learned = state.rewards
    return trials if learned is None else learned.model.relabel(trials, learned.features)
