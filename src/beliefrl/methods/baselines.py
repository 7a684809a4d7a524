"""The two bounds on adaptation: PPO that is told the task, and PPO that remembers nothing."""

from beliefrl.envs.spec import Spec
from beliefrl.learners.ppo import PPOConfig
from beliefrl.methods.base import Method
from beliefrl.methods.onpolicy.config import OnPolicyConfig
from beliefrl.methods.onpolicy.learner import OnPolicyLearner
from beliefrl.methods.presets import read_presets
from beliefrl.nets.actor_critic import PolicyConfig

_PPO = PPOConfig(credit="episode")


def oracle_defaults(spec: Spec) -> OnPolicyConfig:
    return OnPolicyConfig(policy=PolicyConfig(inputs=("state", "task")), ppo=_PPO)


def memoryless_defaults(spec: Spec) -> OnPolicyConfig:
    return OnPolicyConfig(policy=PolicyConfig(inputs=("state",)), ppo=_PPO)


ORACLE = Method(
    summary="PPO that is told the hidden task: an upper bound",
    defaults=oracle_defaults,
    build=OnPolicyLearner,
    presets=read_presets("oracle"),
)
MEMORYLESS = Method(
    summary="PPO on the observation alone: what adapting must beat",
    defaults=memoryless_defaults,
    build=OnPolicyLearner,
    presets=read_presets("memoryless"),
)
