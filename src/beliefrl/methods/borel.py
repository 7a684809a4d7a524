"""BOReL (Dorfman et al., 2021): DQN or SAC on beliefs, from logs; and its online form."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from beliefrl.data.logs.mixing import MixingConfig
from beliefrl.envs.spec import Spec
from beliefrl.learners.belief import BeliefConfig
from beliefrl.learners.decoding import DecoderConfig
from beliefrl.learners.dqn import DQNConfig
from beliefrl.learners.reward_model import RewardModelConfig
from beliefrl.learners.sac import SACConfig
from beliefrl.learners.td import TDConfig
from beliefrl.methods.base import Method, RunConfig
from beliefrl.methods.defaults import (
    buffer_trials,
    difficulty,
    encoder_defaults,
    is_small,
    until_a_plateau,
)
from beliefrl.methods.offpolicy.config import BeliefRewardsConfig, OffPolicyConfig, ReplayConfig
from beliefrl.methods.offpolicy.defaults import trials_for
from beliefrl.methods.offpolicy.offline import OfflineLearner
from beliefrl.methods.offpolicy.online import OnlineLearner
from beliefrl.methods.presets import read_presets
from beliefrl.nets.encoder import EncoderConfig
from beliefrl.nets.values import ValuePolicyConfig


@dataclass(frozen=True, kw_only=True)
class _OnBeliefs(OffPolicyConfig):
    encoder: EncoderConfig = field(default_factory=EncoderConfig)
    decoder: DecoderConfig = field(default_factory=DecoderConfig)
    belief: BeliefConfig = field(default_factory=BeliefConfig)
    rewards: BeliefRewardsConfig = field(default_factory=BeliefRewardsConfig)
    dqn: DQNConfig = field(default_factory=DQNConfig)
    sac: SACConfig = field(default_factory=SACConfig)


@dataclass(frozen=True, kw_only=True)
class BOReLConfig(_OnBeliefs):
    mixing: MixingConfig = field(default_factory=MixingConfig)
    reward_model: RewardModelConfig = field(default_factory=RewardModelConfig)


@dataclass(frozen=True, kw_only=True)
class OffPolicyBeliefAgentConfig(_OnBeliefs):
    replay: ReplayConfig = field(default_factory=ReplayConfig)


def _shared(spec: Spec) -> dict[str, Any]:
    two_rewards = len(spec.reward_values or ()) == 2
    return {
        "policy": ValuePolicyConfig(
            inputs=("state", "belief"), layers=(64, 64) if is_small(spec) else (128, 128)
        ),
        "encoder": encoder_defaults(spec),
        "decoder": DecoderConfig(reward="bernoulli" if two_rewards else "squared"),
        # A search needs a shorter horizon than the episode's, and errors grow with it.
        "td": TDConfig(
            discount=round(float(np.clip(1 - 4 / spec.max_episode_steps, 0.9, 0.97)), 3),
            learning_rate=2e-3,
        ),
        "dqn": DQNConfig(gap=0.5),
    }


def offline_defaults(spec: Spec) -> BOReLConfig:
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
        **_shared(spec),
    )


def online_defaults(spec: Spec) -> OffPolicyBeliefAgentConfig:
    frames = int(round(400_000 * difficulty(spec), -4))
    return OffPolicyBeliefAgentConfig(
        run=RunConfig(
            frames=frames, trials_per_iteration=max(4, trials_for(spec, 1000)), evaluation_trials=64
        ),
        belief=BeliefConfig(learning_rate=3e-3, updates=6, kl_weight=0.02),
        replay=ReplayConfig(
            buffer_trials=buffer_trials(spec),
            batch_trials=trials_for(spec, 12_000),
            warmup_frames=frames // 50,
        ),
        **_shared(spec),
    )


BOREL = Method(
    summary="DQN or SAC on beliefs, from logs alone [needs --data]",
    defaults=offline_defaults,
    build=OfflineLearner,
    presets=read_presets("borel"),
    from_logs=True,
)
OFF_POLICY_VARIBAD = Method(
    summary="DQN or SAC on a learned belief, online",
    defaults=online_defaults,
    build=OnlineLearner,
    untuned=until_a_plateau,
    presets=read_presets("varibad_off_policy"),
)
