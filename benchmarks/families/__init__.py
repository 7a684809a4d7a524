"""The untuned suite. `benchmarks.families:Motor` names a family, and `:Motor_shifted` a variant."""

from typing import Any

import gymnasium
from gymnasium.wrappers import TransformObservation, TransformReward

from benchmarks.families import development, later

SUITE = {kind.__name__: kind for kind in development.FAMILIES + later.FAMILIES}


def _shifted(env: gymnasium.Env) -> gymnasium.Env:
    space = env.observation_space
    moved = gymnasium.spaces.Box(space.low + 1000, space.high + 1000)
    return TransformObservation(env, lambda observation: observation + 1000, moved)


VARIANTS = {
    "large": lambda env: TransformReward(env, lambda reward: reward * 1000),
    "small": lambda env: TransformReward(env, lambda reward: reward / 1000),
    "shifted": _shifted,
}


def __getattr__(name: str) -> Any:
    kind, _, variant = name.partition("_")
    if name in ("Pulls", "Brief"):
        return getattr(development, name).family()
    if kind not in SUITE:
        raise AttributeError(name)
    return SUITE[kind].family(VARIANTS[variant]) if variant else SUITE[kind].family()
