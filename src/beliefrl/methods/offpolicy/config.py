"""Which parts an off-policy agent has, and whether they fit together."""

import math
from dataclasses import dataclass, field
from typing import Literal

from beliefrl.data.logs.mixing import MixingConfig
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.learners.dqn import DQN, DQNConfig
from beliefrl.learners.reward_model import RewardModelConfig
from beliefrl.learners.sac import SAC, SACConfig
from beliefrl.learners.td import Algorithm, TDConfig
from beliefrl.methods.base import MethodConfig
from beliefrl.methods.parts import ContextParts
from beliefrl.nets.values import ValuePolicyConfig
from beliefrl.settings.values import Count

_MOST_CHOICES = 1024


@dataclass(frozen=True, kw_only=True)
class ReplayConfig:
    buffer_trials: Count = 2048
    """How many recent trials are kept."""
    batch_trials: Count = 64
    """Trials drawn from them in each iteration, whose transitions the steps then draw from."""
    warmup_frames: Count = 2000
    """Frames of nearly random actions before anything learns."""


@dataclass(frozen=True, kw_only=True)
class BeliefRewardsConfig:
    belief: Literal["none", "before", "after"] = "none"
    """Learn from the reward that the belief before or after each step expects, in place of the
    one that was paid."""
    samples: Count = 20
    """Samples of the belief that the expectation is taken over."""


@dataclass(frozen=True, kw_only=True)
class OffPolicyConfig(MethodConfig):
    policy: ValuePolicyConfig = field(default_factory=ValuePolicyConfig)
    td: TDConfig = field(default_factory=TDConfig)


@dataclass(frozen=True, kw_only=True)
class Assembly(ContextParts):
    """The parts of one agent. With `replay` it learns online, and with `mixing` from logs."""

    policy: ValuePolicyConfig
    td: TDConfig
    dqn: DQNConfig | None = None
    sac: SACConfig | None = None
    replay: ReplayConfig | None = None
    rewards: BeliefRewardsConfig | None = None
    mixing: MixingConfig | None = None
    reward_model: RewardModelConfig | None = None

    def algorithm(self, spec: Spec) -> Algorithm:
        counts, space = spec.action_categories, spec.action_space
        if all(counts):
            if self.dqn is None:
                raise UsageError("SAC needs continuous actions, and these are discrete. Use dqn.")
            if math.prod(counts) > _MOST_CHOICES:
                raise UsageError(
                    f"DQN values every combination of choices, and {math.prod(counts):,} is more "
                    f"than the {_MOST_CHOICES:,} that it allows."
                )
            return DQN(self.dqn, self.td, counts)
        if self.sac is None:
            raise UsageError("DQN needs discrete actions, and these are continuous. Use sac.")
        if None in space["low"] + space["high"]:
            raise UsageError("SAC needs bounded actions. Give the action space finite bounds.")
        return SAC(self.sac, self.td, len(counts))

    def check(self, spec: Spec) -> None:
        super().check(spec)
        self.algorithm(spec)
        if unmet := {"task", "exact_belief"} & set(self.policy.inputs):
            raise UsageError(f"An off-policy agent cannot read {min(unmet)}. Use oracle for that.")
        if self.decoder is not None and self.decoder.task != "none":
            raise UsageError("An off-policy agent has no task decoder. Set decoder.task to none.")
        if self.belief is not None and self.belief.policy_gradient:
            raise UsageError(
                "Off-policy, the encoder learns only from the decoders. "
                "Set belief.policy_gradient to false."
            )
        believes = self.rewards is not None and self.rewards.belief != "none"
        if believes and self.decoder is not None and self.decoder.reward == "none":
            raise UsageError("rewards.belief needs a reward decoder. Set decoder.reward.")
        if self.replay is not None and self.replay.warmup_frames >= self.run.frames:
            raise UsageError("replay.warmup_frames leaves nothing of run.frames. Lower it.")
