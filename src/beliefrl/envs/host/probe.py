"""Short trials with random actions, recorded in enough detail to find mistakes in a family."""

import copy
import itertools
import pickle
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces
from jaxtyping import Float

from beliefrl.envs.host.contents import generators, restored, state_of, walk
from beliefrl.envs.host.conventions import (
    attribute,
    close_env,
    five_values,
    global_generators,
    globals_restored,
    modern_space,
    one_number,
    seed_globals,
    seeded_reset,
    two_values,
)
from beliefrl.envs.host.family import TaskFamily, task_source
from beliefrl.envs.host.masks import asker, offered, permitted
from beliefrl.envs.host.seeding import Seeding, build, start_trial
from beliefrl.envs.host.simulator import Simulator
from beliefrl.envs.spaces import (
    categories,
    observation_to_vector,
    random_action,
    structured,
    task_to_vector,
    vector_to_action,
)
from beliefrl.envs.spec import describe_actions, describe_observations

_SAMPLED_EPISODES, _SAMPLED_STEPS, _MOST_KEPT = 4, 15, 4096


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
    fixes_global_seed: bool = False
    """Whether reset gives a global generator the same seed, whatever it is given."""
    own_generators: set[str] = field(default_factory=set)
    """The paths of those that outlast a seeded reset; of spaces, only if they were used."""
    drawn_from: set[str] = field(default_factory=set)
    """The paths among `own_generators` that this trial drew from."""
    late_generator: bool = False
    """Whether one of them was made only by the first reset."""
    running_statistics: str | None = None
    """The path of a running mean and variance that this trial changed."""
    redrawn: str | None = None
    """What held the task, and changed at a reset."""
    reward_follows_state: bool = False
    """Whether the same action was ever paid differently twice in a row."""
    reports_success: bool = False
    first_mask: Any = None
    step_seconds: float = 0.0

    @property
    def behaviour(self) -> Any:
        return self.observations, repr(self.rewards), self.ends

    @property
    def sums(self) -> list[float]:
        seen = np.frombuffer(b"".join(self.observations), np.float32)
        return [float(np.abs(seen).sum(dtype=float)), float(np.abs(self.rewards).sum())]


def condensed(vector: Float[np.ndarray, " value"]) -> Float[np.ndarray, " kept"]:
    """A copy that is small enough to keep for each step: of an image, sums of its parts."""
    return np.add.reduceat(vector, np.arange(0, len(vector), 1 + len(vector) // _MOST_KEPT))


def random_actions(env: Any, seed: int) -> Iterator[tuple[Any, bool]]:
    """Each with whether it repeats the last. Held for a few steps, it gets further than noise."""
    space, rng = describe_actions(modern_space(env.action_space)), np.random.default_rng(seed)
    size, held = len(categories(space)), False
    while True:
        if not held:
            uniform = rng.random(size)
        yield structured(space, vector_to_action(space, random_action(space, uniform))), held
        held = rng.random() < 0.6


def sample_states(family: TaskFamily, limit: int) -> list[tuple[Any, Any]]:
    """Observations with their infos, from a training task. The first begins an episode."""
    source = task_source(family, "train")
    task = source(np.random.default_rng(0)) if callable(source) else source[0]
    states: list[tuple[Any, Any]] = []
    with globals_restored(), restored(generators(family)):
        env = build(family, task, 0)
        for seed in range(_SAMPLED_EPISODES):
            observation, info = start_trial(family, env, task, seed, Seeding())
            states.append((copy.deepcopy(observation), info))
            for action, _ in itertools.islice(
                random_actions(env, seed), min(limit, _SAMPLED_STEPS)
            ):
                action = permitted(env, action, observation, info)
                observation, _, *ends, info = five_values(env.step(action), False)
                if any(ends):
                    break
                states.append((copy.deepcopy(observation), info))
        close_env(env)
    return states


def record(
    simulator: Simulator, trial: int, env: Any, task: Any, limit: int, steps: int, warm_up: bool
) -> Recording:
    """Two episodes or more on a new `env`, of `steps` in all, with the same actions each time."""
    simulator.at(trial, 0)
    family, seed = simulator.family, simulator.tickets[trial].seed
    space = modern_space(env.observation_space)
    layout, actions = describe_observations(space), random_actions(env, seed)
    holders, recording = _task_holders(env, task), Recording()
    at_first, counts = generators(env), counts_of_statistics(env)
    made = {path for path, x in at_first.items() if not isinstance(x, spaces.Space)}
    kept: Any = None

    def note(observation: Any, step: int) -> None:
        nonlocal kept
        vector = observation_to_vector(layout, observation)
        if kept and observation_to_vector(layout, kept[0]).tobytes() != kept[1]:
            recording.reused_array = recording.reused_array or step
        kept = (observation, vector.tobytes())
        recording.observations.append(condensed(vector).tobytes())
        if not np.isfinite(vector).all():
            recording.not_finite = step if recording.not_finite is None else recording.not_finite
        elif recording.outside_space is None and not _within(space, observation):
            recording.outside_space = step

    observation, info = start_trial(family, env, task, seed, Seeding(own=True, warm_up=warm_up))
    note(observation, 0)
    recording.first_mask = offered(asker(env), observation, info)
    recording.redrawn = _changed(env, holders)
    after_reset = global_generators()
    states = {id(x): state_of(x) for x in generators(env).values()}
    in_episode = 0
    for step in range(1, steps + 1):
        simulator.at(trial, step)
        action, held = next(actions)
        action = permitted(env, action, observation, info)
        in_episode, started = in_episode + 1, time.perf_counter()
        observation, reward, terminated, truncated, info = five_values(env.step(action), False)
        recording.step_seconds += (time.perf_counter() - started) / steps
        note(observation, step)
        recording.rewards.append(one_number(reward))
        recording.reward_follows_state |= held and recording.rewards[-1] != recording.rewards[-2]
        recording.ends.append(bool(terminated or truncated))
        recording.reports_success |= bool(info) and ("success" in info or "is_success" in info)
        if not np.isfinite(recording.rewards[-1]) and recording.not_finite is None:
            recording.not_finite = step
        if terminated or truncated or in_episode >= min(limit, steps // 2):
            in_episode = 0
            observation, info = two_values(env.reset())
            note(observation, step)
            recording.redrawn = recording.redrawn or _changed(env, holders)
    at_end, now = generators(env), global_generators()
    used = {path for path, x in at_end.items() if state_of(x) != states.get(id(x))}
    changed = (path for path, x in counts_of_statistics(env).items() if x != counts.get(path))
    recording.running_statistics = next(changed, None)
    seed_globals(seed)
    recording.uses_global_generator = now != global_generators()
    seed_globals(seed + 1)
    seeded_reset(env, seed + 1)
    recording.fixes_global_seed = any(map(bytes.__eq__, after_reset, global_generators()))
    lasting = {path for path, x in generators(env).items() if x is at_end.get(path)}
    recording.own_generators, recording.drawn_from = lasting & (made | used), lasting & used
    recording.late_generator = bool(recording.drawn_from - at_first.keys())
    close_env(env)
    return recording


def counts_of_statistics(env: Any) -> dict[str, float]:
    """Gymnasium's RunningMeanStd and its many relatives have these three attributes."""
    leaves = dict(walk(env))
    owners = [path.removesuffix(".count") for path in leaves if path.endswith(".count")]
    return {
        path: float(np.sum(leaves[f"{path}.count"]))
        for path in owners
        if f"{path}.mean" in leaves and {f"{path}.var", f"{path}.std"} & leaves.keys()
    }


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
    if isinstance(task, tuple) and not task:
        return {}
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
