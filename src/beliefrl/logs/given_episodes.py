"""A user's own episodes on one task, as `Trials`."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from beliefrl.core.trials import Transition, Trials
from beliefrl.envs.spaces import action_scaling, checked, observation_to_vector
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError

_FIELDS = ("observations", "actions", "rewards")
_SLACK = 1e-4


def as_trial(episodes: Sequence[Mapping[str, Any]], spec: Spec, repeat: int = 1) -> Trials:
    """One trial, in which they follow each other. Each action must last `repeat` steps."""
    if isinstance(episodes, Mapping):
        episodes = [episodes]
    if not isinstance(episodes, Sequence) or isinstance(episodes, str) or not episodes:
        raise UsageError(f"episodes must be a list of dicts with {', '.join(_FIELDS)}.")
    parts = []
    for number, episode in enumerate(episodes):
        try:
            parts.append(_steps(episode, spec, repeat))
        except (TypeError, ValueError) as error:
            raise UsageError(f"episodes[{number}]: {error}") from None
    steps = jax.tree.map(lambda *leaves: np.concatenate(leaves)[None], *parts)
    facts: Any = (np.ones(steps.reward.shape, bool), np.zeros((1, spec.task_size), np.float32))
    task_id: Any = np.zeros(1, np.int32)
    return Trials(steps, facts[0], facts[1], task_id, {}, None)


def _steps(episode: Mapping[str, Any], spec: Spec, repeat: int) -> Any:
    if not isinstance(episode, Mapping) or any(name not in episode for name in _FIELDS):
        raise ValueError(f"An episode is a dict with {', '.join(_FIELDS)}.")
    if stray := episode.keys() - {*_FIELDS, "terminated"}:
        raise ValueError(f"Unknown entry {min(stray)!r}. Beside the steps, there is `terminated`.")
    observations, actions = (
        _vectors(space, episode[f"{name}s"], name)
        for space, name in ((spec.observation_space, "observation"), (spec.action_space, "action"))
    )
    rewards = np.asarray(episode["rewards"], np.float32).ravel()
    if not len(rewards) or not len(observations) - 1 == len(actions) == len(rewards):
        raise ValueError(
            f"It has {len(observations)} observations, {len(actions)} actions and {len(rewards)} "
            "rewards. It needs a reward for each action, and one observation more: the final one."
        )
    if not np.isfinite(rewards).all():
        raise ValueError(f"The reward at step {np.isfinite(rewards).argmin()} is not finite.")
    centre, radius, _, _ = action_scaling(spec.action_space)
    actions = ((actions - centre) / radius).astype(np.float32)
    if (outside := (np.abs(actions) > 1 + _SLACK).any(axis=1)).any():
        raise ValueError(f"The action at step {outside.argmax()} is outside the action space.")
    held = actions[np.arange(len(actions)) // repeat * repeat]
    if (changed := (np.abs(actions - held) > _SLACK).any(axis=1)).any():
        raise ValueError(
            f"The action changes at step {changed.argmax()}, but this agent holds each for "
            f"{repeat} steps. Give episodes that do too, or train with acting.repeat = 1."
        )
    last = np.arange(len(rewards)) == len(rewards) - 1
    terminated = bool(np.any(episode.get("terminated", False)))
    steps: Any = (observations[:-1], actions, rewards, observations[1:])
    ends: Any = (last & terminated, last & (not terminated))
    return Transition(*steps, *ends)


def _vectors(space: Any, values: Any, name: str) -> np.ndarray:
    if isinstance(values, Mapping):
        raise ValueError(f"{name}s must be a list, with one {name} for each step.")
    vectors = [checked(space, observation_to_vector(space, x, name=name), name) for x in values]
    return np.array(vectors)
