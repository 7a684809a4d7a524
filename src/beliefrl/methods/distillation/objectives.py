"""The objectives by name, with their defaults and presets."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from beliefrl.envs.spec import Spec
from beliefrl.methods.base import Presets, RunConfig
from beliefrl.methods.defaults import difficulty
from beliefrl.methods.distillation.config import (
    DistillConfig,
    MimicConfig,
    PriorityConfig,
    StepsConfig,
)
from beliefrl.methods.distillation.controller import Blueprint
from beliefrl.methods.distillation.imitation import Imitation, ImitationMethodConfig
from beliefrl.methods.distillation.objective import Objective
from beliefrl.methods.distillation.vae import VAE, VAEMethodConfig
from beliefrl.methods.distillation.wae import WAE, WAEMethodConfig
from beliefrl.methods.presets import read_presets
from beliefrl.nets.features import feature_size
from beliefrl.nets.mixture import MixtureConfig

_REPLAY_BYTES = 2**26


class Distillation(NamedTuple):
    defaults: Callable[[Spec], DistillConfig]
    objective: Callable[[Blueprint], Objective]
    presets: Presets


def _shared(spec: Spec, share: float, **steps: Any) -> dict[str, Any]:
    frames = int(round(120_000 * difficulty(spec), -4))
    run = RunConfig(
        frames=frames,
        trials_per_iteration=min(64, max(16, math.ceil(3200 / spec.trial_steps))),
        evaluations=10,
        evaluation_trials=64,
        keep_agents=3,
        default_agent="best",
        evaluation_split="train" if spec.task_classes else "test",
    )
    move_bytes = 8 * feature_size(spec.observation_categories)
    return {
        "run": run,
        "replay": PriorityConfig(capacity=min(max(_REPLAY_BYTES // move_bytes, 2**12), 2**18)),
        "mimic": MimicConfig(share=share, warmup_frames=frames // 40),
        "steps": StepsConfig(**steps),
    }


def _imitation(spec: Spec) -> DistillConfig:
    # With a fixed scale, the latent actions share out the squared error and not the density.
    decoder = MixtureConfig(min_scale=0.3, max_scale=0.3)
    return ImitationMethodConfig(action_decoder=decoder, **_shared(spec, 1.0))


OBJECTIVES = {
    "imitation": Distillation(_imitation, Imitation, {}),
    "vae": Distillation(
        lambda spec: VAEMethodConfig(**_shared(spec, 0.5, learning_rate=1e-3)),
        VAE,
        read_presets("vae"),
    ),
    "wae": Distillation(
        lambda spec: WAEMethodConfig(**_shared(spec, 0.5, learning_rate=1e-3, momentum=0.5)),
        WAE,
        read_presets("wae"),
    ),
}
