"""Meta-Q-Learning (Fakoor et al., 2020): TD3 with a recurrent context."""

from dataclasses import dataclass, field

from beliefrl.envs.spec import Spec
from beliefrl.learners.td3 import TD3, StepConfig
from beliefrl.methods.base import Method, RunConfig
from beliefrl.methods.defaults import difficulty, is_small, until_a_plateau
from beliefrl.methods.deterministic.config import (
    ActingConfig,
    Assembly,
    DeterministicConfig,
    ReplayConfig,
)
from beliefrl.methods.deterministic.learner import DeterministicLearner
from beliefrl.methods.offpolicy.defaults import discount, trials_for
from beliefrl.methods.presets import read_presets
from beliefrl.nets.values import LayersConfig


@dataclass(frozen=True, kw_only=True)
class MQLConfig(DeterministicConfig):
    td3: TD3 = field(default_factory=TD3)


def _defaults(spec: Spec) -> MQLConfig:
    frames = int(round(100_000 * difficulty(spec), -4))
    return MQLConfig(
        run=RunConfig(
            frames=frames, trials_per_iteration=trials_for(spec, 2400), evaluation_trials=24
        ),
        policy=LayersConfig(layers=(64, 64) if is_small(spec) else (128, 128)),
        acting=ActingConfig(
            noise=0.5, final_noise=0.2, noise_frames=frames // 2, random_frames=frames // 50
        ),
        replay=ReplayConfig(warmup_frames=frames // 50),
        td=StepConfig(discount=min(0.97, discount(spec)), steps=1, target_rate=0.02),
    )


MQL = Method(
    summary="TD3 with a context, which can adapt its weights [needs continuous actions]",
    defaults=_defaults,
    build=lambda config, spec: DeterministicLearner(Assembly(config, config.td3), spec),
    untuned=until_a_plateau,
    presets=read_presets("mql"),
)
