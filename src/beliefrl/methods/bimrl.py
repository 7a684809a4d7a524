"""BIMRL (Rohani et al., 2022): a belief, levels and memories for sparse rewards, and a bonus."""

import dataclasses

from beliefrl.envs.spec import Spec
from beliefrl.learners.bonus import BonusConfig
from beliefrl.methods.base import Method
from beliefrl.methods.defaults import encoder_defaults
from beliefrl.methods.onpolicy import defaults as untuned
from beliefrl.methods.onpolicy.config import BeliefAgentConfig
from beliefrl.methods.onpolicy.learner import OnPolicyLearner
from beliefrl.methods.presets import read_presets


def defaults(spec: Spec) -> BeliefAgentConfig:
    return BeliefAgentConfig(
        run=untuned.run_defaults(spec),
        policy=untuned.policy_defaults(spec, "state", "clock", "belief", "memory"),
        ppo=dataclasses.replace(untuned.ppo_defaults(spec), trim_padding=True),
        encoder=encoder_defaults(spec),
        belief=untuned.belief_defaults(spec),
        bonus=BonusConfig(kind="bebold"),
    )


BIMRL = Method(
    summary="a belief and a bonus for exploring, with levels and memories as options",
    defaults=defaults,
    build=OnPolicyLearner,
    presets=read_presets("bimrl"),
)
