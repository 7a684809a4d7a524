"""Settings that several methods derive from a family in the same way."""

import numpy as np

from beliefrl.envs.spec import Spec
from beliefrl.methods.base import Settings
from beliefrl.nets.encoder import EncoderConfig
from beliefrl.nets.vision import WINDOW

_BUFFER_BYTES = 64e6


def is_small(spec: Spec) -> bool:
    return len(spec.observation_categories) <= 12 and len(spec.action_categories) <= 3


def is_maze(spec: Spec) -> bool:
    """Whether it shows a grid of symbols, as MiniGrid does. Such rewards are mostly sparse."""
    return min(spec.grid or [0]) >= WINDOW and all(spec.observation_categories)


def difficulty(spec: Spec) -> float:
    """Longer trials and more actions need more frames, but far from in proportion."""
    return (max(1, spec.trial_steps / 64) * max(1, len(spec.action_categories) / 2)) ** 0.5


def until_a_plateau(spec: Spec) -> Settings:
    return {"run.stop": "plateau"}


def buffer_trials(spec: Spec) -> int:
    step_bytes = 4 * (2 * len(spec.observation_categories) + len(spec.action_categories) + 2)
    return int(np.clip(_BUFFER_BYTES / (step_bytes * spec.trial_steps), 1, 4096))


def encoder_defaults(spec: Spec) -> EncoderConfig:
    if is_maze(spec):
        return EncoderConfig(change_embedding=0)
    return EncoderConfig(hidden_size=32 if is_small(spec) else 64)
