"""Python environments for the tests. Workers import this, so it must stay free of JAX."""

import random
from types import SimpleNamespace

import gymnasium
import numpy as np
from gymnasium import spaces

from beliefrl import TaskFamily


class HostDoors(gymnasium.Env):
    """The twin of `helpers.Doors`."""

    observation_space = spaces.Box(-2, 2, (1,))
    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, task):
        self.side = task["side"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = np.zeros(1, np.float32)
        return self.place, {}

    def step(self, action):
        self.place = self.place + np.float32(action)
        ended = bool(abs(self.place[0]) >= 2)
        reward = ended * np.sign(self.place[0]) * self.side
        return self.place, reward, ended, False, {"success": reward > 0}


class NoisyDoors(HostDoors):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + 0.1 * self.np_random.normal(), *rest


class GloballyNoisyDoors(HostDoors):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + 0.1 * (np.random.normal() + random.random()), *rest


def doors(kind=HostDoors, **changes):
    given = {"sample_task": lambda rng: {"side": int(rng.choice([-1, 1]))}, "max_episode_steps": 4}
    return TaskFamily(kind, episodes_per_trial=3, **given | changes)


class EverySpace(gymnasium.Env):
    """Fails on any action that its space does not contain."""

    observation_space = spaces.Dict(
        picture=spaces.Box(0, 255, (40, 36, 3), np.uint8),
        table=spaces.Box(-5, 5, (2, 2), np.int64),
        rest=spaces.Tuple(
            (
                spaces.Discrete(3, start=7),
                spaces.MultiDiscrete([2, 4], start=[-1, 0]),
                spaces.MultiBinary(2),
            )
        ),
    )

    def __init__(self, action_space, task):
        self.action_space, self.task = action_space, task

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observation(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        size = (
            spaces.flatten(self.action_space, action)
            if isinstance(action, dict | tuple)
            else action
        )
        return self._observation(), float(np.sum(size)) * len(self.task), False, False, {}

    def _observation(self):
        draw = self.np_random.integers
        rest = (draw(7, 10), draw([-1, 0], [1, 4]), draw(2, size=2, dtype=np.int8))
        picture = draw(256, size=(40, 36, 3), dtype=np.uint8)
        return {"picture": picture, "table": draw(-5, 6, (2, 2)), "rest": rest}


def every_space(action_space):
    return TaskFamily(
        lambda task: EverySpace(action_space, task), train_tasks=["a", "bc"], max_episode_steps=3
    )


class Box(SimpleNamespace):
    """Stands for the old `gym.spaces.Box`."""


class OldGym:
    """Spaces, seeding, reset and step as they were before Gymnasium."""

    observation_space = action_space = Box(low=-np.ones(1), high=np.ones(1), dtype=np.float64)
    _max_episode_steps, goal = 3, 0.0

    def seed(self, seed):
        self.rng = np.random.RandomState(seed)

    def reset(self):
        self.time = 0
        return self.rng.uniform(-1, 1, 1)

    def step(self, action):
        self.time += 1
        return np.zeros(1), self.goal, self.time == 3 or action[0] > 0.9, {}


class WithResetTask(OldGym):
    def reset_task(self, task=None):
        self.goal = np.random.uniform() if task is None else task

    def get_task(self):
        return self.goal


class WithSetTask(OldGym):
    def sample_tasks(self, count):
        return [{"goal": random.random()} for _ in range(count)]

    def set_task(self, task):
        self.goal = task["goal"]


class WithTaskIndex(OldGym):
    def get_all_task_idx(self):
        return range(4)

    def reset_task(self, index):
        self.goal = float(index)
