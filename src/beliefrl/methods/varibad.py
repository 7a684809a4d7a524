"""VariBAD (Zintgraf et al., 2020): PPO on the belief of a sequential VAE."""

from dataclasses import dataclass, field

from beliefrl.envs.spec import Spec
from beliefrl.learners.belief import BeliefConfig
from beliefrl.learners.decoding import DecoderConfig
from beliefrl.methods.base import Method
from beliefrl.methods.defaults import encoder_defaults
from beliefrl.methods.onpolicy import defaults as untuned
from beliefrl.methods.onpolicy.config import OnPolicyConfig
from beliefrl.methods.onpolicy.learner import OnPolicyLearner
from beliefrl.methods.presets import read_presets
from beliefrl.nets.encoder import EncoderConfig


@dataclass(frozen=True, kw_only=True)
class VariBADConfig(OnPolicyConfig):
    encoder: EncoderConfig = field(default_factory=EncoderConfig)
    decoder: DecoderConfig = field(default_factory=DecoderConfig)
    belief: BeliefConfig = field(default_factory=BeliefConfig)


def defaults(spec: Spec) -> VariBADConfig:
    return VariBADConfig(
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
