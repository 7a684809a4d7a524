"""VariBAD (Zintgraf et al., 2020): PPO on the belief of a sequential VAE."""

from beliefrl.envs.spec import Spec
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
        ppo=untuned.ppo_defaults(spec),
        encoder=encoder_defaults(spec),
        belief=untuned.belief_defaults(spec),
    )


VARIBAD = Method(
    summary="PPO on a learned Gaussian belief over the task",
    defaults=defaults,
    build=OnPolicyLearner,
    presets=read_presets("varibad"),
)
