"""LDM (Lee and Chung, 2021): RL² that also practises on blends of a belief model's tasks."""

import dataclasses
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
from beliefrl.methods.virtual.blends import BlendConfig
from beliefrl.nets.encoder import EncoderConfig, RecurrentConfig


@dataclass(frozen=True, kw_only=True)
class LDMConfig(OnPolicyConfig):
    memory: RecurrentConfig = field(default_factory=RecurrentConfig)
    encoder: EncoderConfig = field(default_factory=EncoderConfig)
    decoder: DecoderConfig = field(default_factory=DecoderConfig)
    belief: BeliefConfig = field(default_factory=BeliefConfig)
    virtual: BlendConfig = field(default_factory=BlendConfig)


def defaults(spec: Spec) -> LDMConfig:
    encoder = encoder_defaults(spec)
    return LDMConfig(
        run=untuned.run_defaults(spec),
        policy=untuned.policy_defaults(spec, "state", "clock", "memory"),
        ppo=untuned.ppo_defaults(spec),
        memory=RecurrentConfig(hidden_size=encoder.hidden_size),
        encoder=encoder,
        decoder=DecoderConfig(dropout=0.3, state="none"),
        belief=dataclasses.replace(untuned.belief_defaults(spec), policy_gradient=False),
    )


LDM = Method(
    summary="a recurrent policy, with practice on blends of the tasks it has seen",
    defaults=defaults,
    build=OnPolicyLearner,
    untuned=untuned.for_speed,
    presets=read_presets("ldm"),
)
