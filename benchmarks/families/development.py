"""The families that the default settings were chosen on."""

from typing import Any

import numpy as np
from gymnasium import spaces

from benchmarks.families.base import Step, SuiteEnv

Rng = np.random.Generator


class Arms(SuiteEnv):
    """bandit: 3 Bernoulli arms"""

    episodes, steps = 1, 15
    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(3)

    @staticmethod
    def draw(rng: Rng) -> Any:
        return rng.random(3)

    def start(self) -> int:
        return 0

    def advance(self, arm: int) -> Any:
        return 0, self.np_random.random() < self.task[arm], False

    @staticmethod
    def exact() -> dict[str, float]:
        from beliefrl.envs.compiled.bandit import Bandit

        known = Bandit(arms=3, pulls=15).references()
        return {"best": sum(known["bayes_optimal"]), "oracle": sum(known["oracle"])}


class Pulls(Arms):
    """bandit: 5 Bernoulli arms, 100 pulls"""

    steps, action_space = 100, spaces.Discrete(5)

    @staticmethod
    def draw(rng: Rng) -> Any:
        return rng.random(5)


class Rooms(SuiteEnv):
    """sparse goal on a 4 x 4 grid"""

    episodes, steps = 3, 10
    observation_space = spaces.Dict(x=spaces.Discrete(4), y=spaces.Discrete(4))
    action_space = spaces.Discrete(5)
    goals = tuple((x, y) for x in range(4) for y in range(4) if x > 1 or y > 1)

    @classmethod
    def draw(cls, rng: Rng) -> Any:
        return cls.goals[rng.integers(len(cls.goals))]

    def start(self) -> Any:
        self.x = self.y = 0
        return {"x": 0, "y": 0}

    def advance(self, move: int) -> Any:
        dx, dy = ((0, 0), (0, 1), (1, 0), (0, -1), (-1, 0))[move]
        self.x, self.y = min(max(self.x + dx, 0), 3), min(max(self.y + dy, 0), 3)
        return {"x": self.x, "y": self.y}, (self.x, self.y) == self.task, False

    @staticmethod
    def exact() -> dict[str, float]:
        from beliefrl.envs.compiled.grid_values import bayes_optimal_hits, oracle_hits

        return {"best": sum(bayes_optimal_hits(4, 3, 10)), "oracle": sum(oracle_hits(4, 3, 10))}


class Beacon(SuiteEnv):
    """dense goal in the plane"""

    episodes, steps = 2, 15
    observation_space, action_space = spaces.Box(-4, 4, (2,)), spaces.Box(-0.2, 0.2, (2,))
    candidates = np.random.default_rng(0).uniform(-1, 1, (3000, 2))

    @staticmethod
    def draw(rng: Rng) -> Any:
        return rng.uniform(-1, 1, 2)

    def start(self) -> Any:
        self.place = np.zeros(2)
        return self.place

    def advance(self, move: Any) -> Any:
        self.place = self.place + move
        return self.place, -np.hypot(*(self.place - self.task)), False

    @classmethod
    def scripted(cls, history: list[Step], place: Any) -> Any:
        """Head for a goal that fits the distances so far; three of them fix it."""
        if not history:
            return np.array([0.05, 0.0])
        if len(history) < 4:
            distances = [np.hypot(*(cls.candidates - step.next_observation).T) for step in history]
            misfit = sum((d + step.reward) ** 2 for d, step in zip(distances, history, strict=True))
            return cls.candidates[misfit.argmin()] - place
        places = np.array([step.next_observation for step in history[:4]])
        squares = (places**2).sum(axis=1) - np.array([step.reward for step in history[:4]]) ** 2
        return np.linalg.lstsq(2 * (places[1:] - places[0]), squares[1:] - squares[0])[0] - place

    @staticmethod
    def oracle(goal: Any, place: Any) -> Any:
        return goal - place


class Brief(Beacon):
    """the same, ending by itself after 10 steps"""

    steps = 10

    def start(self) -> Any:
        self.time = 0
        return super().start()

    def advance(self, move: Any) -> Any:
        self.time += 1
        return *super().advance(move)[:2], self.time == self.steps


class Motor(SuiteEnv):
    """a motor that may be reversed"""

    episodes, steps = 2, 25
    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-12, 12, (1,))

    @staticmethod
    def draw(rng: Rng) -> Any:
        return rng.choice([-1, 1]) * rng.uniform(0.002, 0.006)

    def start(self) -> Any:
        self.error, self.speed = self.np_random.uniform(-1, 1), 0.0
        return np.array([self.error, self.speed])

    def advance(self, volts: Any) -> Any:
        self.speed = 0.9 * self.speed + self.task * float(volts[0])
        self.error += self.speed
        return np.array([self.error, self.speed]), abs(self.error) < 0.1, False

    @classmethod
    def scripted(cls, history: list[Step], state: Any) -> Any:
        """One small pulse shows the gain."""
        return cls.oracle(history[0].next_observation[1], state) if history else np.ones(1)

    @staticmethod
    def oracle(gain: float, state: Any) -> Any:
        error, speed = state
        wanted = -np.sign(error) * min(abs(error), np.sqrt(2 * 12 * abs(gain) * abs(error)))
        return np.array([(wanted - 0.9 * speed) / gain])


class Exits(SuiteEnv):
    """early termination: 3 exits, 1 pays"""

    episodes, steps = 4, 8
    observation_space, action_space = spaces.Discrete(7, start=-3), spaces.Discrete(3, start=-1)
    exits = (1, 3, -2)

    @classmethod
    def draw(cls, rng: Rng) -> Any:
        return cls.exits[rng.integers(3)]

    def start(self) -> int:
        self.place = 0
        return 0

    def advance(self, move: int) -> Any:
        """Action 0 takes the exit, if there is one here."""
        self.place = min(max(self.place + int(move), -3), 3)
        if move == 0 and self.place in self.exits:
            return self.place, 10 if self.place == self.task else -2, True
        return self.place, -0.5, False

    @classmethod
    def scripted(cls, history: list[Step], place: int) -> int:
        """Try the exits from near to far."""
        wrong = {step.observation for step in history if step.reward == -2}
        return cls.oracle(min(set(cls.exits) - wrong, key=abs), place)

    @staticmethod
    def oracle(goal: int, place: int) -> int:
        return int(np.sign(goal - place))


FAMILIES = (Arms, Rooms, Beacon, Motor, Exits)
