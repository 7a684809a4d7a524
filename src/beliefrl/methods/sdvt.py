"""SDVT (Lee, Cho and Sung, 2023): a belief made of subtasks, and practice on new mixes of them."""

import dataclasses
from dataclasses import dataclass, field

from beliefrl.envs.spec import Spec
from beliefrl.learners.belief import BeliefConfig
from beliefrl.learners.decoding import DecoderConfig
from beliefrl.methods.base import Method, Settings
from beliefrl.methods.defaults import encoder_defaults
from beliefrl.methods.onpolicy import defaults as untuned
from beliefrl.methods.onpolicy.config import OnPolicyConfig
from beliefrl.methods.onpolicy.learner import OnPolicyLearner
from beliefrl.methods.presets import read_presets
from beliefrl.methods.virtual.compositions import CompositionConfig
from beliefrl.nets.encoder import EncoderConfig
from beliefrl.nets.subtasks import SubtaskConfig
from beliefrl.settings.tree import override, section


@dataclass(frozen=True, kw_only=True)
class SDVTConfig(OnPolicyConfig):
    encoder: EncoderConfig = field(default_factory=EncoderConfig)
    mixture: SubtaskConfig = field(default_factory=SubtaskConfig)
    decoder: DecoderConfig = field(default_factory=DecoderConfig)
    belief: BeliefConfig = field(default_factory=BeliefConfig)
    virtual: CompositionConfig = field(default_factory=CompositionConfig)


def mixture_defaults(classes: int) -> SubtaskConfig:
    """A subtask for each class of training tasks, and five at least."""
    return SubtaskConfig(subtasks=min(max(classes, 5), 64))


def defaults(spec: Spec) -> SDVTConfig:
    return SDVTConfig(
        run=untuned.run_defaults(spec),
        policy=untuned.policy_defaults(spec, "state", "clock", "belief", "composition"),
        ppo=untuned.ppo_defaults(spec),
        encoder=encoder_defaults(spec),
        mixture=mixture_defaults(spec.class_count("train")),
        decoder=DecoderConfig(dropout=0.3, dispersion_weight=0.1),
        belief=dataclasses.replace(untuned.belief_defaults(spec), policy_gradient=False),
    )


def check_early(settings: Settings, classes: int) -> None:
    mixture = override(mixture_defaults(classes), section(settings, "mixture."), "mixture.")
    virtual = override(CompositionConfig(), section(settings, "virtual."), "virtual.")
    virtual.check_mixed(mixture.subtasks)


SDVT = Method(
    summary="a belief made of subtasks, with practice on imagined mixtures of them",
    defaults=defaults,
    build=OnPolicyLearner,
    untuned=untuned.for_speed,
    presets=read_presets("sdvt"),
    check_early=check_early,
)
