"""What the suite's environments share. Each brings the policies that it is compared with."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np

import beliefrl


class Step(NamedTuple):
    observation: Any
    action: Any
    reward: float
    next_observation: Any


class SuiteEnv(gymnasium.Env):
    """A subclass gives `draw`, `start`, `advance`, and `exact` or the two scripted policies."""

    episodes: int
    steps: int

    def __init__(self, task: Any) -> None:
        self.task = task

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        return self.start(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        observation, reward, terminated = self.advance(action)
        return observation, float(reward), terminated, False, {}

    @classmethod
    def family(
        cls, change: Callable[[gymnasium.Env], Any] = lambda env: env
    ) -> beliefrl.TaskFamily:
        return beliefrl.TaskFamily(
            lambda task: change(cls(task)),
            cls.draw,
            episodes_per_trial=cls.episodes,
            max_episode_steps=cls.steps,
        )

    @classmethod
    def known_returns(cls) -> dict[str, Any]:
        """The best known adaptive return, what kind it is, and the oracle's."""
        if hasattr(cls, "exact"):
            return cls.exact() | {"kind": "Bayes-optimal"}
        return {
            "best": cls._play(lambda task, history, seen: cls.scripted(history, seen)),
            "oracle": cls._play(lambda task, history, seen: cls.oracle(task, seen)),
            "kind": "scripted",
        }

    @classmethod
    def _play(cls, policy: Callable[[Any, list[Step], Any], Any], trials: int = 2000) -> float:
        rng, total = np.random.default_rng(0), 0.0
        for trial in range(trials):
            task, history = cls.draw(rng), []
            env = cls(task)
            for episode in range(cls.episodes):
                observation, _ = env.reset(seed=None if episode else trial)
                for _ in range(cls.steps):
                    action = policy(task, history, observation)
                    if isinstance(env.action_space, gymnasium.spaces.Box):
                        action = np.clip(action, env.action_space.low, env.action_space.high)
                    following, reward, terminated, _, _ = env.step(action)
                    history.append(Step(observation, action, reward, following))
                    observation, total = following, total + reward
                    if terminated:
                        break
        return total / trials
