"""RL² (Duan et al., 2016; Wang et al., 2016): a recurrent policy trained by reward alone."""

from beliefrl.envs.spec import Spec
from beliefrl.methods.base import Method
from beliefrl.methods.defaults import encoder_defaults
from beliefrl.methods.onpolicy import defaults as untuned
from beliefrl.methods.onpolicy.config import RecurrentAgentConfig
from beliefrl.methods.onpolicy.learner import OnPolicyLearner
from beliefrl.methods.presets import read_presets


def defaults(spec: Spec) -> RecurrentAgentConfig:
    return RecurrentAgentConfig(
        run=untuned.run_defaults(spec),
        policy=untuned.policy_defaults(spec, "state", "clock", "memory"),
        ppo=untuned.ppo_defaults(spec),
        encoder=encoder_defaults(spec),
    )


RL2 = Method(
    summary="a recurrent policy whose memory is trained by reward alone",
    defaults=defaults,
    build=OnPolicyLearner,
    untuned=untuned.for_speed,
    presets=read_presets("rl2"),
)
