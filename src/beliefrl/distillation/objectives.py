"""The objectives by name, with their defaults and presets."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from beliefrl.agents.defaults import difficulty
from beliefrl.core.method import Presets, RunConfig, Settings
from beliefrl.core.randomness import Stream, generator
from beliefrl.distillation.config import (
    DistillConfig,
    MimicConfig,
    PriorityConfig,
    StepsConfig,
)
from beliefrl.distillation.controller import Blueprint
from beliefrl.distillation.imitation import Imitation, ImitationMethodConfig
from beliefrl.distillation.learner import Distiller
from beliefrl.distillation.mixture import MixtureConfig
from beliefrl.distillation.objective import Objective
from beliefrl.distillation.vae import VAE, VAEMethodConfig
from beliefrl.distillation.wae import WAE, WAEMethodConfig
from beliefrl.envs.spec import Spec
from beliefrl.methods.presets import read_presets
from beliefrl.nets.normaliser import feature_size
from beliefrl.store.agents import rebuild_learner
from beliefrl.store.files import DamagedFile
from beliefrl.store.record import Record
from beliefrl.verify.labels import Labels

_REPLAY_BYTES = 2**26
_DIGITS = (7, 6, 6, 6)
"""Bits for each action entry, where the action has one entry, two, three or four."""


class Distillation(NamedTuple):
    """The registry's entry for an objective."""

    defaults: Callable[[Spec], DistillConfig]
    objective: Callable[[Blueprint], Objective]
    presets: Presets
    untuned: Callable[[Spec], Settings] | None = None

    def learner(self, config: Any, spec: Spec, labels: Labels, tracker: Any) -> Distiller:
        return Distiller(self.objective(Blueprint(config, spec, labels)), tracker)

    def rebuild(self, config: Any, record: Record) -> Distiller:
        """The student of a teacher with memory holds a copy of it, whose record it keeps too."""
        facts, tracker = record.distillation, None
        try:
            (labels := Labels(**facts["labels"])).check(record.spec.observation_space)
            teacher = facts["tracker"] and Record.of(facts["tracker"])
        except (KeyError, TypeError, ValueError) as error:
            raise DamagedFile(f"This run's run.json is damaged ({error}). Restore it.") from error
        if teacher:
            learner = rebuild_learner(teacher, None)[1]
            tracker = learner.policy(learner.init(generator(0, Stream.INIT)))
        return self.learner(config, record.spec, labels, tracker)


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


def _quantised(spec: Spec) -> Settings:
    """Learned bits lose over a quarter of a regulator's lead on a PI. With many entries in an
    action, though, a code has too few digits for each."""
    entries = len(spec.action_categories)
    if not spec.has_bounded_reals or entries > len(_DIGITS):
        return {}
    return {"latent.quantised": True, "latent.bits": entries * _DIGITS[entries - 1]}


IMITATION = Distillation(_imitation, Imitation, read_presets("imitation"), _quantised)
VAE_MDP = Distillation(
    lambda spec: VAEMethodConfig(**_shared(spec, 0.5, learning_rate=1e-3)),
    VAE,
    read_presets("vae"),
    lambda spec: {"vae.settling": 0.35},
)
WAE_MDP = Distillation(
    lambda spec: WAEMethodConfig(**_shared(spec, 0.5, learning_rate=1e-3, momentum=0.5)),
    WAE,
    read_presets("wae"),
)
