"""Settings that several methods derive from a family in the same way."""

import numpy as np

from beliefrl.envs.spec import Spec
from beliefrl.nets.encoder import EncoderConfig

_BUFFER_BYTES = 64e6


def is_small(spec: Spec) -> bool:
    return len(spec.observation_categories) <= 12 and len(spec.action_categories) <= 3


def difficulty(spec: Spec) -> float:
    """Longer trials and more actions need more frames, but far from in proportion."""
    return (max(1, spec.trial_steps / 64) * max(1, len(spec.action_categories) / 2)) ** 0.5


def buffer_trials(spec: Spec) -> int:
    step_bytes = 4 * (2 * len(spec.observation_categories) + len(spec.action_categories) + 2)
    return int(np.clip(_BUFFER_BYTES / (step_bytes * spec.trial_steps), 1, 4096))


def encoder_defaults(spec: Spec) -> EncoderConfig:
    return EncoderConfig(hidden_size=32 if is_small(spec) else 64)
