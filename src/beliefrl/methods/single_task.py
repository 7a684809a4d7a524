"""DQN and SAC on the observation alone, for a family of one task."""

from dataclasses import dataclass, field

from beliefrl.learners.dqn import DQNConfig
from beliefrl.learners.sac import SACConfig
from beliefrl.methods.base import Method
from beliefrl.methods.defaults import until_a_plateau
from beliefrl.methods.offpolicy.config import OffPolicyConfig, ReplayConfig
from beliefrl.methods.offpolicy.defaults import single_task
from beliefrl.methods.offpolicy.online import OnlineLearner
from beliefrl.methods.presets import read_presets


@dataclass(frozen=True, kw_only=True)
class DQNMethodConfig(OffPolicyConfig):
    replay: ReplayConfig = field(default_factory=ReplayConfig)
    dqn: DQNConfig = field(default_factory=DQNConfig)


@dataclass(frozen=True, kw_only=True)
class SACMethodConfig(OffPolicyConfig):
    replay: ReplayConfig = field(default_factory=ReplayConfig)
    sac: SACConfig = field(default_factory=SACConfig)


DQN = Method(
    summary="Q-learning for one task [needs discrete actions]",
    defaults=lambda spec: DQNMethodConfig(dqn=DQNConfig(gap=0.5), **single_task(spec)),
    build=OnlineLearner,
    untuned=until_a_plateau,
    presets=read_presets("dqn"),
)
SAC = Method(
    summary="soft actor-critic for one task [needs continuous actions]",
    defaults=lambda spec: SACMethodConfig(**single_task(spec)),
    build=OnlineLearner,
    untuned=until_a_plateau,
)
