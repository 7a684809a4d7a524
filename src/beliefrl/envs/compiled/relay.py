"""A family whose tasks are made of parts, with some combinations held out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Float, Int, PRNGKeyArray

from beliefrl.envs.compiled.base import CompiledEnv, Step
from beliefrl.envs.compiled.episodes import Position, simulate
from beliefrl.envs.spec import References, Split
from beliefrl.settings.values import Count

BEACONS = np.array([[0.5, 0.5], [-0.5, 0.5], [-0.5, -0.5], [0.5, -0.5]], np.float32)
_SPEED, _LEG_STEPS, _REACH, _ARRIVED = 0.25, 10, 0.6, 0.2
_TURNS = {"train": (1, 2), "test": (3,)}


@dataclass
class Relay(CompiledEnv):
    """Visit one hidden beacon of four and then another; some pairs are held out."""

    episodes_per_trial: Count = 2
    """Episodes played on each pair."""

    max_episode_steps = 2 * _LEG_STEPS
    observation_space = spaces.Box(-1, 1, (4,))
    action_space = spaces.Box(-1, 1, (2,))
    reward_range = (0.0, 10.0)

    def tasks(self, split: Split) -> Sequence[Int[np.ndarray, "2"]]:
        return [np.array([i, (i + x) % 4], np.int32) for i in range(4) for x in _TURNS[split]]

    def task_class(self, task: Any) -> str:
        return f"{task[0]} then {task[1]}"

    def sample_task(self, key: PRNGKeyArray) -> Int[Array, "2"]:
        return jax.random.choice(key, np.stack(self.tasks("train")))

    def reset(self, task: Array, key: PRNGKeyArray) -> tuple[Any, Array]:
        point, time = jnp.zeros(2), jnp.int32(0)
        return (point, time, jnp.zeros(2)), _seen(point, time)

    def step(self, task: Array, state: Any, action: Array, key: PRNGKeyArray) -> Step:
        point, time, stayed = state
        point, second_leg = jnp.clip(point + _SPEED * action, -1, 1), time >= _LEG_STEPS
        distance = jnp.linalg.norm(point - _target(task, second_leg))
        stayed += (distance <= _ARRIVED) * jnp.stack([~second_leg, second_leg])
        # Not "there when each leg ends": the best return comes from leaving the first one early.
        time, success = time + 1, (stayed >= _LEG_STEPS / 2).all()
        reward = 10 * jnp.maximum(0, 1 - distance / _REACH)
        return (point, time, stayed), _seen(point, time), reward, False, {"success": success}

    def references(self) -> References:
        def oracle(task: Array, memory: None, at: Position, reward: Array, key: Array) -> Any:
            way = _target(task, at.step >= _LEG_STEPS - 1) - at.observation[:2]
            return None, way / _SPEED

        return {"oracle": simulate(self, oracle)}


def _target(task: Array, second_leg: Array) -> Float[Array, "2"]:
    return jnp.asarray(BEACONS)[jnp.where(second_leg, task[1], task[0])]


def _seen(point: Array, time: Array) -> Float[Array, "4"]:
    """The place, the leg that the next step belongs to, and the share of the episode gone."""
    return jnp.append(point, jnp.stack([time >= _LEG_STEPS, time / (2 * _LEG_STEPS)]))
