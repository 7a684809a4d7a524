"""Off-policy settings for a family that nobody has tuned."""

import math
from typing import Any

import numpy as np

from beliefrl.envs.spec import Spec
from beliefrl.learners.td import TDConfig
from beliefrl.methods.base import RunConfig
from beliefrl.methods.defaults import buffer_trials, difficulty, is_small
from beliefrl.methods.offpolicy.config import ReplayConfig
from beliefrl.nets.values import ValuePolicyConfig


def discount(spec: Spec) -> float:
    return round(float(np.clip(1 - 1 / spec.max_episode_steps, 0.9, 0.99)), 4)


def trials_for(spec: Spec, frames: int) -> int:
    return math.ceil(frames / spec.trial_steps)


def single_task(spec: Spec) -> dict[str, Any]:
    frames = int(round(60_000 * difficulty(spec), -4))
    return {
        "run": RunConfig(
            frames=frames, trials_per_iteration=trials_for(spec, 800), evaluation_trials=16
        ),
        "policy": ValuePolicyConfig(
            inputs=("state",),
            layers=(64, 64) if is_small(spec) else (128, 128),
            # Without it, DQN's values can grow without bound under a long horizon.
            layer_norm=all(spec.action_categories),
        ),
        "td": TDConfig(discount=discount(spec), target_rate=0.01, updates=128, batch_steps=128),
        "replay": ReplayConfig(
            buffer_trials=buffer_trials(spec),
            batch_trials=trials_for(spec, 16_000),
            warmup_frames=frames // 50,
        ),
    }
