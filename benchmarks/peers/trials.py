"""A trial of one of the suite's families as one episode, with the inputs that RL² needs."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from benchmarks.families import SUITE

_EVALUATION_TRIALS = 256
_REWARD_SCALES = {"Rooms": 1.0, "Beacon": 0.3}
"""Into [-1, 1], outside which PufferLib clips."""


class Trial(gymnasium.Env):
    """It shows the observation, the last action and reward, and how far episode and trial are."""

    def __init__(self, name: str, seed: int) -> None:
        self.kind, self.scale = SUITE[name], _REWARD_SCALES[name]
        self.rng, self.length = np.random.default_rng(seed), self.kind.episodes * self.kind.steps
        self.env, actions = self.kind(None), self.kind.action_space
        self.discrete = isinstance(actions, spaces.Discrete)
        self.action_space = actions if self.discrete else spaces.Box(-1, 1, actions.shape)
        self._size = spaces.flatdim(self.kind.observation_space)
        width = self._size + spaces.flatdim(actions) + 3
        self.observation_space = spaces.Box(-np.inf, np.inf, (width,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        self.env.task, self.time = self.kind.draw(self.rng), 0
        return self._shown(self.env.reset()[0]), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        if not self.discrete:
            action = np.minimum(np.maximum(action, -1), 1)
        given = action if self.discrete else action * self.kind.action_space.high
        observation, reward, *_ = self.env.step(given)
        self.time += 1
        if not self.time % self.kind.steps:
            observation = self.env.reset()[0]
        shown = self._shown(observation)
        if self.discrete:
            shown[self._size + action] = 1
        else:
            shown[self._size : -3] = action
        shown[-3] = reward
        shown[-2], shown[-1] = (
            self.time % self.kind.steps / self.kind.steps,
            self.time / self.length,
        )
        return shown, self.scale * reward, self.time == self.length, False, {}

    def _shown(self, observation: Any) -> np.ndarray:
        # By hand, since `spaces.flatten` would cost the peer more than the simulator does.
        shown = np.zeros(self.observation_space.shape, np.float32)
        if isinstance(observation, dict):
            shown[observation["x"]] = shown[self._size // 2 + observation["y"]] = 1
        else:
            shown[: self._size] = observation
        return shown


def evaluate(name: str, act: Callable[[np.ndarray, Any], tuple[np.ndarray, Any]]) -> float:
    """`act` takes and returns a memory, which starts as None."""
    trials, memory, total = [Trial(name, 10**6 + x) for x in range(_EVALUATION_TRIALS)], None, 0.0
    shown = [trial.reset()[0] for trial in trials]
    for _ in range(trials[0].length):
        actions, memory = act(np.array(shown), memory)
        shown, rewards, *_ = zip(*map(Trial.step, trials, actions), strict=True)
        total += np.mean(rewards) / trials[0].scale
    return float(total)
