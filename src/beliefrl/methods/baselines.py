"""The two bounds on adaptation: PPO that is told the task, and PPO that remembers nothing."""

from dataclasses import replace

import jax
from jaxtyping import PRNGKeyArray

from beliefrl.agents.config import OnPolicyConfig
from beliefrl.agents.defaults import for_speed, ppo_agent_defaults
from beliefrl.agents.on_policy import OnPolicyLearner, OnPolicyState
from beliefrl.core.method import Method, Metrics
from beliefrl.core.trials import Trials
from beliefrl.envs.spec import Spec
from beliefrl.methods.presets import read_presets
from beliefrl.nets.inputs import InputName


class PlainPPO(OnPolicyLearner):
    """PPO (Schulman et al., 2017) on single steps, with no memory."""

    def update(
        self, state: OnPolicyState, trials: Trials, key: PRNGKeyArray
    ) -> tuple[OnPolicyState, Metrics]:
        learned, metrics = self.improve_policy(state, trials, jax.random.split(key)[0])
        return self.update_normalisers(learned, trials, state.policy), metrics


def _defaults(spec: Spec, *inputs: InputName) -> OnPolicyConfig:
    config = OnPolicyConfig(**ppo_agent_defaults(spec, *inputs))
    return replace(config, ppo=replace(config.ppo, credit="episode"))


ORACLE = Method(
    summary="PPO that is told the hidden task: an upper bound [needs numbers as tasks]",
    defaults=lambda spec: _defaults(spec, "state", "task"),
    build=PlainPPO,
    untuned=for_speed,
    reads_masks=True,
    presets=read_presets("oracle"),
)
MEMORYLESS = Method(
    summary="PPO on the observation alone: what adapting must beat",
    defaults=lambda spec: _defaults(spec, "state"),
    build=PlainPPO,
    untuned=for_speed,
    reads_masks=True,
    presets=read_presets("memoryless"),
)
