"""Environments with state of their own. In each, a plain loop's rate of harm is known exactly."""

import itertools
import random
from typing import Any

import gymnasium as gym
import numpy as np

STEPS, GUST = 5, 0.1
GUSTY = 1 - (1 - GUST) ** STEPS
LABELS = {"unsafe": "obs[0] > 0.5"}
_MODULES_OWN = np.random.default_rng(0)


class Sound(gym.Env):
    """Shows whether this step did harm, and a start that the seed decides."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Discrete(2)
    max_episode_steps = STEPS

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.begin()
        return np.float32([0, self.np_random.random()]), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        harm = self.harm()
        return np.float32([harm, 0]), 1.0 - harm, False, False, {}

    def begin(self) -> None:
        """Called by each reset."""

    def harm(self) -> bool:
        return self.np_random.random() < GUST


class OwnGenerator(Sound):
    def __init__(self, seed: int | None = 0) -> None:
        self.rng = np.random.default_rng(seed)

    def harm(self) -> bool:
        return self.rng.random() < GUST


class GeneratorInAClosure(Sound):
    def __init__(self) -> None:
        weather = random.Random(0)
        self.parts = {"wind": [lambda: weather.random() < GUST]}

    def harm(self) -> bool:
        return self.parts["wind"][0]()


class ModuleGenerator(Sound):
    def harm(self) -> bool:
        return _MODULES_OWN.random() < GUST


class GeneratorAtFirstReset(OwnGenerator):
    def __init__(self) -> None:
        self.rng: Any = None

    def begin(self) -> None:
        self.rng = self.rng or np.random.RandomState(0)


class SeededSpace(Sound):
    def __init__(self) -> None:
        self.winds = gym.spaces.Discrete(round(1 / GUST), seed=0)

    def harm(self) -> bool:
        return self.winds.sample() == 0


class DrawnInConstructor(Sound):
    def __init__(self) -> None:
        self.gust = np.random.uniform(0, 2 * GUST)

    def harm(self) -> bool:
        return self.np_random.random() < self.gust


class Days(Sound):
    """Two days in five are stormy, but not the first three."""

    day, year, calm = -1, 5, 3

    def begin(self) -> None:
        self.day = (self.day + 1) % self.year

    def harm(self) -> bool:
        return self.day >= self.calm


class LateStorms(Days):
    """So late that no short probe gets there."""

    year, calm = 1000, 600


class OpaqueRecord(Sound):
    """Nothing in Python shows where this record stands, as with a generator in compiled code."""

    def __init__(self) -> None:
        self.record = itertools.cycle([False] * 3 * STEPS + [True] * 2 * STEPS)

    def harm(self) -> bool:
        return next(self.record)


class Wear(Sound):
    """Never repaired, so that in the long run every episode does harm."""

    wear = 0.0

    def harm(self) -> bool:
        self.wear += self.np_random.random()
        return self.wear > 20


class WornFromASeed(Wear):
    """A seed repairs it, but a plain loop gives only one."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        result = super().reset(seed=seed)
        self.wear = self.wear if seed is None else 14 + self.np_random.random()
        return result


def normalised() -> gym.Env:
    return gym.wrappers.NormalizeReward(Sound())
