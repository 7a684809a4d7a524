"""The two bounds on adaptation: PPO that is told the task, and PPO that remembers nothing."""

import dataclasses

from beliefrl.envs.spec import Spec
from beliefrl.methods.base import Method
from beliefrl.methods.onpolicy import defaults as untuned
from beliefrl.methods.onpolicy.config import OnPolicyConfig
from beliefrl.methods.onpolicy.learner import OnPolicyLearner
from beliefrl.methods.presets import read_presets
from beliefrl.nets.inputs import InputName


def _defaults(spec: Spec, *inputs: InputName) -> OnPolicyConfig:
    return OnPolicyConfig(
        run=untuned.run_defaults(spec),
        policy=untuned.policy_defaults(spec, *inputs),
        ppo=dataclasses.replace(untuned.ppo_defaults(spec), credit="episode"),
    )


ORACLE = Method(
    summary="PPO that is told the hidden task: an upper bound [needs numbers as tasks]",
    defaults=lambda spec: _defaults(spec, "state", "task"),
    build=OnPolicyLearner,
    untuned=untuned.for_speed,
    presets=read_presets("oracle"),
)
MEMORYLESS = Method(
    summary="PPO on the observation alone: what adapting must beat",
    defaults=lambda spec: _defaults(spec, "state"),
    build=OnPolicyLearner,
    untuned=untuned.for_speed,
    presets=read_presets("memoryless"),
)
