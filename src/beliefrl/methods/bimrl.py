"""BIMRL (Rohani et al., 2022): a belief, levels and memories for sparse rewards, and a bonus."""

import dataclasses

from beliefrl.envs.spec import Spec
from beliefrl.learners.bonus import BonusConfig
from beliefrl.methods.base import Method
from beliefrl.methods.onpolicy.config import BeliefAgentConfig
from beliefrl.methods.onpolicy.defaults import belief_agent_defaults, for_speed
from beliefrl.methods.onpolicy.learner import OnPolicyLearner
from beliefrl.methods.presets import read_presets


def defaults(spec: Spec) -> BeliefAgentConfig:
    return dataclasses.replace(belief_agent_defaults(spec), bonus=BonusConfig(kind="bebold"))


BIMRL = Method(
    summary="a belief and a bonus for exploring, with levels and memories as options",
    defaults=defaults,
    build=OnPolicyLearner,
    untuned=for_speed,
    presets=read_presets("bimrl"),
)
