"""Short trials with random actions, recorded in enough detail to find mistakes in a family."""

import copy
import pickle
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from beliefrl.envs.host.conventions import (
    attribute,
    close_env,
    five_values,
    global_generators,
    modern_space,
    seed_globals,
    seeded_reset,
    two_values,
)
from beliefrl.envs.host.simulator import Simulator
from beliefrl.envs.spaces import (
    categories,
    observation_to_vector,
    random_action,
    task_to_vector,
    vector_to_action,
)
from beliefrl.envs.spec import describe_actions, describe_observations


@dataclass
class Recording:
    """What one task did. The steps named are the first at which each thing was seen."""

    observations: list[bytes] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    ends: list[bool] = field(default_factory=list)
    outside_space: int | None = None
    not_finite: int | None = None
    reused_array: int | None = None
    uses_global_generator: bool = False
    redrawn: str | None = None
    """What held the task, and changed at a reset."""
    reward_follows_state: bool = False
    """Whether the same action was ever paid differently twice in a row."""
    reports_success: bool = False
    step_seconds: float = 0.0

    @property
    def behaviour(self) -> Any:
        return self.observations, repr(self.rewards), self.ends


def record(
    simulator: Simulator, trial: int, task: Any, limit: int, steps: int, seed: int
) -> Recording:
    """Two episodes or more, of `steps` in all. The same `seed` gives the same actions."""
    simulator.at(trial, 0)
    seed_globals(seed)
    env = simulator.family.make_env(task)
    seed_globals(seed)
    generators = global_generators()
    space = modern_space(env.observation_space)
    layout, actions = describe_observations(space), describe_actions(modern_space(env.action_space))
    rng = np.random.default_rng(seed)
    holders, recording = _task_holders(env, task), Recording()
    kept: Any = None

    def note(observation: Any, step: int) -> None:
        nonlocal kept
        vector = observation_to_vector(layout, observation)
        if kept and observation_to_vector(layout, kept[0]).tobytes() != kept[1]:
            recording.reused_array = recording.reused_array or step
        kept = (observation, vector.tobytes())
        recording.observations.append(kept[1])
        if not np.isfinite(vector).all():
            recording.not_finite = step if recording.not_finite is None else recording.not_finite
        elif recording.outside_space is None and not _within(space, observation):
            recording.outside_space = step

    note(seeded_reset(env, seed)[0], 0)
    recording.redrawn = _changed(env, holders)
    in_episode = 0
    for step in range(1, steps + 1):
        simulator.at(trial, step)
        # Held for a few steps, an action gets further than white noise does.
        if not (held := step > 1 and rng.random() < 0.6):
            uniform = rng.random(len(categories(actions)))
        action = vector_to_action(actions, random_action(actions, uniform))
        in_episode, started = in_episode + 1, time.perf_counter()
        observation, reward, terminated, truncated, info = five_values(env.step(action), False)
        recording.step_seconds += (time.perf_counter() - started) / steps
        note(observation, step)
        recording.rewards.append(np.asarray(reward, float).item())
        recording.reward_follows_state |= held and recording.rewards[-1] != recording.rewards[-2]
        recording.ends.append(bool(terminated or truncated))
        recording.reports_success |= bool(info) and ("success" in info or "is_success" in info)
        if not np.isfinite(recording.rewards[-1]) and recording.not_finite is None:
            recording.not_finite = step
        if terminated or truncated or in_episode >= min(limit, steps // 2):
            in_episode = 0
            note(two_values(env.reset())[0], step)
            recording.redrawn = recording.redrawn or _changed(env, holders)
    recording.uses_global_generator = generators != global_generators()
    close_env(env)
    return recording


def _within(space: Any, value: Any) -> bool:
    """`space.contains`, but a float64 array in a float32 space is no mistake."""
    if isinstance(space, spaces.Dict):
        return all(_within(part, value[key]) for key, part in space.items())
    if isinstance(space, spaces.Tuple):
        return all(map(_within, space, value))
    array = np.reshape(value, space.shape)
    if isinstance(space, spaces.Box):
        array = array.astype(space.dtype) if space.dtype.kind == "f" else array
        return bool((array >= space.low).all() and (array <= space.high).all())
    return bool((array % 1 == 0).all()) and space.contains(array.astype(space.dtype))


def _task_holders(env: Any, task: Any) -> dict[str, Any]:
    """Where the environment keeps its task, and what is there now."""
    if getter := attribute(env, "get_task"):
        return {"get_task()": copy.deepcopy(getter())}
    named = task if isinstance(task, dict) else {}
    return {
        name: copy.deepcopy(value)
        for name, value in getattr(getattr(env, "unwrapped", env), "__dict__", {}).items()
        if (name in named and _equal(value, named[name]))
        or (name.strip("_") in ("task", "goal", "target") and _equal(value, task))
    }


def _changed(env: Any, holders: dict[str, Any]) -> str | None:
    inner = getattr(env, "unwrapped", env)
    for name, before in holders.items():
        now = attribute(env, "get_task")() if name == "get_task()" else getattr(inner, name, None)
        if not _equal(now, before):
            return name
    return None


def _equal(one: Any, other: Any) -> bool:
    try:
        return np.array_equal(task_to_vector(one), task_to_vector(other), equal_nan=True)
    except (TypeError, ValueError):
        return pickle.dumps(one) == pickle.dumps(other)
