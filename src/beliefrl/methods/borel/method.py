"""BOReL (Dorfman et al., 2021): DQN or SAC on beliefs, from logs alone."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from beliefrl.agents.defaults import trials_for
from beliefrl.agents.off_policy import OffPolicyLearner, OffPolicyState
from beliefrl.agents.off_policy_config import OffPolicyConfig, on_beliefs_defaults
from beliefrl.belief.model import BeliefConfig
from beliefrl.core.method import Method, Metrics, Phase, RunConfig
from beliefrl.core.trials import Trials, in_batches
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.logs.mixing import MixingConfig
from beliefrl.methods.borel.reward_model import RewardModel, RewardModelConfig, train_reward_model
from beliefrl.methods.presets import read_presets
from beliefrl.nets.layers import Module, parameter
from beliefrl.nets.normaliser import Normaliser
from beliefrl.rl.optimiser import AdamState, adam_state, progress_between


@dataclass(frozen=True, kw_only=True)
class BOReLConfig(OffPolicyConfig):
    mixing: MixingConfig = field(default_factory=MixingConfig)
    reward_model: RewardModelConfig

    @property
    def phase_ends(self) -> tuple[int, int]:
        """The frames at which the reward model, and then the belief model, are done."""
        rewards = self.reward_model.frames if self.mixing.rewards == "learned" else 0
        return rewards, rewards + (self.belief.pretrain_frames if self.belief else 0)

    def check(self, spec: Spec) -> None:
        if self.bonus.kind != "none":
            raise UsageError(
                "A bonus pays for exploring, and borel never acts while it learns. Leave out "
                "bonus.kind, or give it to `collect`, which makes the logs."
            )
        super().check(spec)
        (rewards, belief), batch = self.phase_ends, self.run.trials_per_iteration * spec.trial_steps
        for phase, frames in {
            "belief model": belief - rewards,
            "policy": self.run.frames - belief,
        }.items():
            if frames < batch:
                raise UsageError(
                    f"The {phase} would get less than one iteration of {batch:,} frames. Raise "
                    "run.frames, or change belief.pretrain_frames or reward_model.frames."
                )


class LearnedRewards(Module):
    stored_as: ClassVar = {"normaliser": "features"}
    model: RewardModel
    adam: AdamState
    normaliser: Normaliser


class BOReLState(OffPolicyState):
    rewards: Any = None
    """`LearnedRewards`, where the logs come with no reward function."""


class OfflineVariBAD(OffPolicyLearner):
    """VariBAD from the logs of many tasks. Each part learns in its own phase, then is frozen.

    The logs' trials mix episodes from several tasks, relabelled with one task's rewards, so that
    the belief cannot tell the task from the behaviour that was logged in it.
    """

    @property
    def phases(self) -> tuple[Phase, ...]:
        return (
            Phase("rewards", self.learn_rewards, self.config.phase_ends[0]),
            Phase("belief", self.learn_belief, self.config.phase_ends[1]),
            Phase("policy", self.learn_policy),
        )

    def learn_rewards(
        self, state: BOReLState, trials: Trials, key: PRNGKeyArray
    ) -> tuple[BOReLState, Metrics]:
        """1. Fit each logged task's reward function, to relabel other tasks' episodes with."""
        before = state.rewards
        progress = progress_between(state.frames, 0, self.config.phase_ends[0])
        normaliser = before.normaliser.update(trials.steps, trials.valid)
        model, adam, metrics = train_reward_model(
            self.config.reward_model, before.model, before.adam, normaliser, trials, progress, key
        )
        rewards = LearnedRewards(model, adam, normaliser)
        return self.count(state, trials).replace(rewards=rewards), metrics

    def learn_belief(
        self, state: BOReLState, trials: Trials, key: PRNGKeyArray
    ) -> tuple[BOReLState, Metrics]:
        """2. Improve the ELBO on the relabelled trials."""
        config, trials = self.config.belief, _relabelled(state, trials)
        batches = in_batches(trials, config.updates, config.batch_trials)
        progress = progress_between(state.frames, *self.config.phase_ends)
        return self.improve_belief(self.update_normalisers(state, trials), batches, progress, key)

    def learn_policy(
        self, state: BOReLState, trials: Trials, key: PRNGKeyArray
    ) -> tuple[BOReLState, Metrics]:
        """3. Give each step its belief, and learn values over (state, belief) by DQN or SAC."""
        progress = progress_between(state.frames, self.config.phase_ends[1], self.config.run.frames)
        return self.improve_policy(
            self.count(state, trials), _relabelled(state, trials), progress, key
        )

    def assess(self, state: BOReLState, trials: Trials, key: PRNGKeyArray) -> Metrics:
        return {name: x for name, (_, x) in state.policy.belief_losses(trials, key).items()}

    def init(self, rng: np.random.Generator) -> BOReLState:
        state = BOReLState(**vars(super().init(rng)))
        if not self.config.phase_ends[0]:
            return state
        normaliser = jax.tree.map(parameter, state.policy.normaliser)
        model = RewardModel(rng, self.config.reward_model, self.spec, normaliser.sizes)
        return state.replace(rewards=LearnedRewards(model, adam_state(model), normaliser))


def _relabelled(state: BOReLState, trials: Trials) -> Trials:
    learned = state.rewards
    return trials if learned is None else learned.model.relabel(trials, learned.normaliser)


def defaults(spec: Spec) -> BOReLConfig:
    trials = 16 * max(4, round(trials_for(spec, 16_000) / 16))
    frames = trials * spec.trial_steps
    updates = min(trials // 16, 16)
    return BOReLConfig(
        run=RunConfig(frames=1200 * frames, trials_per_iteration=trials, evaluation_trials=128),
        belief=BeliefConfig(
            learning_rate=6e-3,
            updates=updates,
            batch_trials=16,
            kl_weight=0.001,
            pretrain_frames=600 * frames,
        ),
        reward_model=RewardModelConfig(frames=150 * frames),
        **on_beliefs_defaults(spec),
    )


BOREL = Method(
    summary="DQN or SAC on beliefs, from logs alone [needs --data]",
    defaults=defaults,
    build=OfflineVariBAD,
    presets=read_presets("borel"),
    from_logs=True,
)
