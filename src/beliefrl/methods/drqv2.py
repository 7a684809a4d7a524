"""DrQ-v2 (Yarats et al., 2022): continuous control from images."""

from dataclasses import dataclass, field

from beliefrl.envs.spec import Spec
from beliefrl.learners.td3 import DrQ, StepConfig
from beliefrl.methods.base import Method, RunConfig
from beliefrl.methods.defaults import difficulty, until_a_plateau
from beliefrl.methods.deterministic.config import (
    ActingConfig,
    AdaptConfig,
    Assembly,
    DeterministicConfig,
    ReplayConfig,
)
from beliefrl.methods.deterministic.learner import DeterministicLearner
from beliefrl.methods.offpolicy.defaults import discount, trials_for
from beliefrl.methods.presets import read_presets
from beliefrl.nets.pixels import PixelConfig
from beliefrl.nets.senses import ContextConfig
from beliefrl.nets.values import LayersConfig

_IMAGE_SIZE = 42


@dataclass(frozen=True, kw_only=True)
class DrQConfig(DeterministicConfig):
    pixels: PixelConfig = field(default_factory=PixelConfig)
    drq: DrQ = field(default_factory=DrQ)


def _defaults(spec: Spec) -> DrQConfig:
    frames = int(round(40_000 * difficulty(spec), -4))
    return DrQConfig(
        run=RunConfig(
            frames=frames,
            trials_per_iteration=trials_for(spec, 800),
            evaluations=10,
            evaluation_trials=8,
            image_size=_IMAGE_SIZE,
        ),
        policy=LayersConfig(layers=(128, 128)),
        context=ContextConfig(steps=0),
        acting=ActingConfig(repeat=2, noise_frames=frames // 2, random_frames=frames // 25),
        replay=ReplayConfig(rows=200_000, warmup_frames=frames // 25),
        td=StepConfig(
            discount=min(0.97, discount(spec)), batch_steps=64, target_rate=0.02, saturation=0.1
        ),
        adapt=AdaptConfig(
            new_updates=5,
            old_updates=15,
            old_batch_steps=64,
            features="all",
            inverse_penalty=0.5,
            normalise=True,
            proximal=None,
            noise=0.2,
        ),
    )


DRQV2 = Method(
    summary="off-policy control from pixels [needs images and continuous actions]",
    defaults=_defaults,
    build=lambda config, spec: DeterministicLearner(
        Assembly(config, config.drq, config.pixels), spec
    ),
    untuned=until_a_plateau,
    presets=read_presets("drqv2"),
    image_size=_IMAGE_SIZE,
)
