"""Families written after the default settings were frozen, and never used to choose any."""

from typing import Any

import numpy as np
from gymnasium import spaces

from benchmarks.families.base import Step, SuiteEnv

Rng = np.random.Generator


class Puck(SuiteEnv):
    """an unknown mass, pushed blind"""

    episodes, steps = 4, 6
    observation_space, action_space = spaces.Box(-1, 50, (2,)), spaces.Box(0, 4, (1,))

    @staticmethod
    def draw(rng: Rng) -> Any:
        return rng.uniform(1, 4)

    def start(self) -> Any:
        self.time, self.place = 0, 0.0
        return np.zeros(2)

    def advance(self, force: Any) -> Any:
        """It must end at 5, and where it is shows only at the end."""
        self.time, self.place = self.time + 1, self.place + float(force[0]) / self.task
        last = self.time == self.steps
        return np.array([self.time, self.place * last]), -abs(self.place - 5) * last, False

    @classmethod
    def scripted(cls, history: list[Step], seen: Any) -> Any:
        """First push for a mass of 2, which has the least mean error; then the mass is known."""
        if len(history) < cls.steps:
            return cls.oracle(2.0, seen)
        return cls.oracle(2 * 5 / history[cls.steps - 1].next_observation[1], seen)

    @classmethod
    def oracle(cls, mass: float, seen: Any) -> Any:
        return np.array([5 * mass / cls.steps])


class Guess(SuiteEnv):
    """a number to find by higher or lower"""

    episodes, steps = 2, 10
    observation_space = spaces.Tuple((spaces.Discrete(15, start=1), spaces.MultiBinary(2)))
    action_space = spaces.Discrete(15, start=1)

    @staticmethod
    def draw(rng: Rng) -> Any:
        return int(rng.integers(1, 16))

    def start(self) -> Any:
        return 1, np.zeros(2, np.int8)

    def advance(self, guess: int) -> Any:
        hint, right = np.int8([self.task > guess, self.task < guess]), bool(guess == self.task)
        return (guess, hint), 0 if right else -1, right

    @staticmethod
    def scripted(history: list[Step], seen: Any) -> int:
        """Bisection."""
        low = max(
            [
                1,
                *(
                    s.action + s.next_observation[1][0]
                    for s in history
                    if not s.next_observation[1][1]
                ),
            ]
        )
        high = min(
            [
                15,
                *(
                    s.action - s.next_observation[1][1]
                    for s in history
                    if not s.next_observation[1][0]
                ),
            ]
        )
        return int(low + high) // 2

    @staticmethod
    def oracle(number: int, seen: Any) -> int:
        return number


class Compass(SuiteEnv):
    """controls turned by a hidden angle"""

    episodes, steps = 1, 20
    observation_space, action_space = (
        spaces.Box(-30, 30, (2,), np.int64),
        spaces.MultiDiscrete([3, 3]),
    )

    @staticmethod
    def draw(rng: Rng) -> Any:
        return int(rng.integers(4))

    def start(self) -> Any:
        self.place = self.np_random.integers(-5, 6, 2)
        return self.place

    def advance(self, stick: Any) -> Any:
        move = complex(*(stick - 1)) * 1j**self.task
        self.place = self.place + np.array([round(move.real), round(move.imag)])
        return self.place, not self.place.any(), False

    @classmethod
    def scripted(cls, history: list[Step], place: Any) -> Any:
        """One move shows the angle."""
        if not history:
            return np.array([2, 1])
        moved = complex(*(history[0].next_observation - history[0].observation))
        return cls.oracle(round(np.angle(moved) / (np.pi / 2)), place)

    @staticmethod
    def oracle(turns: int, place: Any) -> Any:
        stick = complex(*-np.sign(place)) / 1j**turns
        return np.array([round(stick.real), round(stick.imag)]) + 1


FAMILIES = (Puck, Guess, Compass)
