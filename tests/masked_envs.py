"""Environments that fail on any action that they do not allow. Workers import this."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Squares(gymnasium.Env):
    """Each choice has a few options open, which change at every step. Low options pay most."""

    observation_space = spaces.Box(0, 9, (1,))

    def __init__(self, counts=(4,)):
        self.counts = counts
        self.action_space = spaces.MultiDiscrete(counts) if counts[1:] else spaces.Discrete(*counts)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.last = 0, self.np_random.integers(2, 6)
        return self.shown()

    def step(self, action):
        if not all(x[choice] for x, choice in zip(self.open, np.ravel(action), strict=True)):
            raise ValueError("That square is taken.")
        self.time += 1
        observation, info = self.shown()
        return observation, -float(np.sum(action)), self.time == self.last, False, info

    def shown(self):
        self.open = [self.np_random.permutation(n) < n // 2 for n in self.counts]
        return np.float32([self.time]), {}

    def mask(self):
        return np.concatenate(self.open)


class ByMethod(Squares):
    action_masks = Squares.mask


class ByInfo(Squares):
    def shown(self):
        return super().shown()[0], {"action_mask": self.mask().astype(np.int8)}


class InObservation(Squares):
    def __init__(self, counts=(4,)):
        super().__init__(counts)
        mask = spaces.MultiBinary(sum(counts))
        self.observation_space = spaces.Dict(action_mask=mask, time=Squares.observation_space)

    def shown(self):
        return {"time": super().shown()[0], "action_mask": self.mask().astype(np.int8)}, {}
