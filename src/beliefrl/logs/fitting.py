"""The family that logs come from: inferred from them, or checked against an environment."""

import dataclasses
from typing import Any

import numpy as np

from beliefrl.envs.spaces import Space, action_scaling, categories, offsets
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.logs.config import DataConfig
from beliefrl.logs.source import BLOCK_ROWS
from beliefrl.logs.table import Logs

_FEW_ACTIONS, _MOST_VALUES, _FEW_REWARDS = 32, 10_000, 2
_WINDOW, MOST_STATES = 100, 256
INFERRED = "the space taken for these logs"


def facts_of(spec: Spec) -> dict[str, Any]:
    names = ("observation_space", "action_space", "episodes_per_trial", "max_episode_steps")
    unusual = {"continuing": True} if spec.continuing else {}
    unusual |= {} if spec.shows_reward else {"shows_reward": False}
    return {name: getattr(spec, name) for name in names} | unusual


def as_continuing(spec: Spec) -> Spec:
    """For an agent that learns from a plant that never stops, and is tested in episodes."""
    return dataclasses.replace(spec, continuing=True, episodes_per_trial=1)


def infer_spec(logs: Logs, config: DataConfig) -> Spec:
    """From the settings, then from what the files store, then from the training tasks' values."""
    steps, facts = logs.steps, logs.facts
    episodes = (~logs.held_out | logs.held_out.all())[logs.episode_task]
    training = np.repeat(episodes, logs.lengths)
    observation_space, action_space = facts.get("observation_space"), facts.get("action_space")
    if action_space is None or config.actions != "auto" or config.action_low or config.action_high:
        action_space = _action_space(steps.action, training, config)
    rewards = _few_values(steps.reward, training)
    may_be_grid = rewards and action_space["kind"] == "discrete" and not logs.continuing
    unknown = config.observations == "auto" and observation_space is None
    is_grid = unknown and may_be_grid and _is_grid(steps, training)
    if config.observations == "discrete" or is_grid:
        ranges = [_range(x, training) for x in (steps.observation, steps.next_observation)]
        low, high = np.min(ranges, axis=(0, 1)), np.max(ranges, axis=(0, 1))
        observation_space = _discrete(low, high, "observations")
    elif config.observations == "continuous" or observation_space is None:
        observation_space = {
            "kind": "box",
            "shape": [steps.observation.shape[1]],
            "dtype": "float32",
        }
    # A search of a grid takes several episodes.
    usual, longest = 4 if is_grid else 2, int(logs.lengths[episodes].max())
    limit = facts.get("max_episode_steps") or (
        min(_WINDOW, longest) if logs.continuing else longest
    )
    if config.window if not logs.continuing else config.episodes_per_trial not in (None, 1):
        setting, kind = ("episodes_per_trial", "no") if logs.continuing else ("window", "its own")
        raise UsageError(f"{logs.name} has {kind} episodes. Leave out data.{setting}.")
    return Spec(
        observation_space=observation_space,
        action_space=action_space,
        episodes_per_trial=1
        if logs.continuing
        else config.episodes_per_trial or facts.get("episodes_per_trial", usual),
        max_episode_steps=config.window or limit,
        task_size=0,
        reward_values=rewards,
        continuing=logs.continuing,
        shows_reward=facts.get("shows_reward", not logs.continuing),
    )


def _is_grid(steps: Any, counted: Any) -> bool:
    """Whether observations are whole numbers that fill most of a small range."""
    low, high = _range(steps.next_observation, counted)
    if (states := np.prod(high - low + 1)) > MOST_STATES or len(low) < 2:
        return False
    if any(
        np.any(x % 1, where=counted[:, None]) for x in (steps.observation, steps.next_observation)
    ):
        return False
    rows = np.flatnonzero(counted)[:: 1 + len(counted) // BLOCK_ROWS]
    return 2 * len(np.unique(steps.next_observation[rows], axis=0)) > states


def check_fit(logs: Logs, spec: Spec, family: str, tasks: Any = None) -> None:
    """Refuse logs that `family`, which names the spec in messages, could not have produced.

    With a mask of `tasks`, the values of the others may be anything.
    """
    episodes = np.ones(len(logs.lengths), bool) if tasks is None else tasks[logs.episode_task]
    counted = np.repeat(episodes, logs.lengths)
    steps, space = logs.steps, spec.observation_space
    for role, array, size in (
        ("obs", steps.observation, len(spec.observation_categories)),
        ("action", steps.action, len(spec.action_categories)),
    ):
        if array.shape[1] != size:
            shrunk = role == "obs" and "'shrunk'" in str(space)
            raise UsageError(
                f"{logs.name} has {array.shape[1]} {role} columns, but {family} has {size}."
                + " Its images are shrunk: set run.image_size to the logged side." * shrunk
            )
    if not spec.continuing and (long := episodes & (logs.lengths > spec.max_episode_steps)).any():
        row = logs.borders[long.argmax()] + spec.max_episode_steps
        raise UsageError(
            f"{logs.place(row, 'episode', 0)}: this episode has {logs.lengths[long.argmax()]} "
            f"steps, but {family} allows {spec.max_episode_steps}."
        )
    counts = np.array(categories(space))
    low = np.where(counts, offsets(space), -np.inf)
    high = np.where(counts, offsets(space) + counts - 1, np.inf)
    if counts.any():
        for role, values in (("obs", steps.observation), ("next_obs", steps.next_observation)):
            _check_values(logs, role, values, counted, (low, high, counts > 0), family)
    _, radius, low, high = action_scaling(spec.action_space)
    whole = np.array(spec.action_categories) > 0
    # Logged values are often rounded.
    slack = np.where(whole, 0, 1e-3 * radius)
    _check_values(logs, "action", steps.action, counted, (low - slack, high + slack, whole), family)
    if spec.reward_values:
        allowed = np.array(spec.reward_values, np.float32)
        for start in range(0, len(steps.reward), BLOCK_ROWS):
            rewards = steps.reward[start : start + BLOCK_ROWS]
            known = np.isclose(rewards[:, None], allowed, 1e-4, 1e-6).any(axis=1)
            known |= ~counted[start : start + BLOCK_ROWS]
            if not known.all():
                raise UsageError(
                    f"{logs.place(start + int(known.argmin()), 'reward', 0)} is "
                    f"{rewards[known.argmin()]:g}, but {family} pays only "
                    f"{' or '.join(f'{value:g}' for value in allowed)}."
                )


def _check_values(
    logs: Logs, role: str, values: Any, counted: Any, limits: Any, family: str
) -> None:
    low, high, whole = limits
    for start in range(0, len(values), BLOCK_ROWS):
        block = values[start : start + BLOCK_ROWS]
        wrong = (block < low) | (block > high) | (whole & (block != np.floor(block)))
        if (wrong := wrong & counted[start : start + BLOCK_ROWS, None]).any():
            row, entry = np.argwhere(wrong)[0]
            kind = "whole numbers" if whole[entry] else "values"
            raise UsageError(
                f"{logs.place(start + row, role, entry)} is {block[row, entry]:g}, but {family} "
                f"has {kind} from {low[entry]:.3g} to {high[entry]:.3g} there."
            )


def _action_space(actions: Any, training: Any, config: DataConfig) -> Space:
    size, bounds = actions.shape[1], list(_range(actions, training))
    for side, (name, given) in enumerate(
        (("low", config.action_low), ("high", config.action_high))
    ):
        if len(given) not in (0, 1, size):
            raise UsageError(f"data.action_{name} needs 1 or {size} numbers, not {len(given)}.")
        if given:
            bounds[side] = np.broadcast_to(np.array(given, float), size)
    low, high = bounds
    few = (high - low < _FEW_ACTIONS).all() and not (np.concatenate(bounds) % 1).any()
    if config.actions == "discrete" or (
        config.actions == "auto" and few and not np.any(actions % 1, where=training[:, None])
    ):
        return _discrete(low, high, "actions")
    box = {"kind": "box", "shape": [size], "dtype": "float32"}
    return box | {"low": low.tolist(), "high": high.tolist()}


def _discrete(low: Any, high: Any, setting: str) -> Space:
    start, counts = np.floor(low), np.floor(high) - np.floor(low) + 1
    if counts.max() > _MOST_VALUES:
        raise UsageError(
            f"data.{setting} = discrete would give {counts.max():,.0f} values. Use continuous."
        )
    return {
        "kind": "discrete",
        "shape": [len(low)] if len(low) > 1 else [],
        "dtype": "int64",
        "counts": counts.astype(int).tolist(),
        "start": start.astype(int).tolist(),
    }


def _range(values: Any, counted: Any) -> tuple[Any, Any]:
    low = [column.min(where=counted, initial=np.inf) for column in values.T]
    high = [column.max(where=counted, initial=-np.inf) for column in values.T]
    return np.array(low, float), np.array(high, float)


def _few_values(rewards: Any, counted: Any) -> list[float] | None:
    values: set[float] = set()
    for start in range(0, len(rewards), BLOCK_ROWS):
        block = slice(start, start + BLOCK_ROWS)
        values.update(np.unique(rewards[block][counted[block]]).tolist())
        if len(values) > _FEW_REWARDS:
            return None
    return sorted(values) if len(values) > 1 else None
