"""The settings of the agents that learn by DQN or SAC, and whether they fit together."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from beliefrl.agents.config import AgentConfig
from beliefrl.agents.defaults import encoder_defaults, layers_for, search_discount
from beliefrl.belief.decoders import DecoderConfig
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.nets.values import ValuePolicyConfig
from beliefrl.rl.algorithm import OneLossAlgorithm, TDConfig
from beliefrl.rl.dqn import DQN, DQNConfig
from beliefrl.rl.sac import SAC, SACConfig
from beliefrl.settings.tree import SECTION
from beliefrl.settings.values import Count, Frames

_MOST_CHOICES = 1024


@dataclass(frozen=True, kw_only=True)
class ReplayConfig:
    buffer_trials: Count = 2048
    """How many recent trials are kept."""
    batch_trials: Count = 64
    """Trials drawn from them in each iteration, whose transitions the steps then draw from."""
    warmup_frames: Frames[Count] = 2000
    """Frames of nearly random actions before anything learns."""


@dataclass(frozen=True, kw_only=True)
class BeliefRewardsConfig:
    belief: Literal["none", "before", "after"] = "none"
    """Learn from the reward that the belief before or after each step expects, in place of the
    one that was paid."""
    samples: Count = 20
    """Samples of the belief that the expectation is taken over."""


@dataclass(frozen=True, kw_only=True)
class OffPolicyConfig(AgentConfig):
    policy: ValuePolicyConfig
    td: TDConfig
    dqn: DQNConfig | None = field(default=None, metadata=SECTION)
    sac: SACConfig | None = field(default=None, metadata=SECTION)
    replay: ReplayConfig | None = field(default=None, metadata=SECTION)
    rewards: BeliefRewardsConfig | None = field(default=None, metadata=SECTION)

    def algorithm(self, spec: Spec) -> OneLossAlgorithm:
        counts = spec.action_categories
        if all(counts):
            if self.dqn is None:
                raise UsageError("SAC needs continuous actions, and these are discrete. Use dqn.")
            if math.prod(counts) > _MOST_CHOICES:
                raise UsageError(
                    f"DQN values every combination of choices, and {math.prod(counts):,} is more "
                    f"than the {_MOST_CHOICES:,} that it allows."
                )
            return DQN(self.td, self.policy, self.dqn, counts)
        if any(counts):
            raise UsageError("Only the PPO methods can mix choices and real numbers. Use varibad.")
        if self.sac is None:
            raise UsageError("DQN needs discrete actions, and these are continuous. Use sac.")
        if not spec.has_bounded_reals:
            raise UsageError("SAC needs bounded actions. Give the action space finite bounds.")
        return SAC(self.td, self.policy, self.sac, len(counts))

    def check(self, spec: Spec) -> None:
        super().check(spec)
        self.algorithm(spec)
        if unmet := {"task", "exact_belief"} & set(self.policy.inputs):
            raise UsageError(f"An off-policy agent cannot read {min(unmet)}. Use oracle for that.")
        if self.encoder is not None and "keyed" in self.encoder.cell:
            raise UsageError("Only the PPO methods read a keyed memory. Use pooled in its place.")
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


def on_beliefs_defaults(spec: Spec) -> dict[str, Any]:
    """The sections that BOReL and off-policy VariBAD share."""
    two_rewards = len(spec.reward_values or ()) == 2
    return {
        "policy": ValuePolicyConfig(inputs=("state", "belief"), layers=layers_for(spec)),
        "encoder": encoder_defaults(spec),
        "decoder": DecoderConfig(reward="bernoulli" if two_rewards else "squared"),
        "td": TDConfig(discount=search_discount(spec), learning_rate=2e-3),
        "dqn": DQNConfig(gap=0.5),
        "sac": SACConfig(),
        "rewards": BeliefRewardsConfig(),
    }
