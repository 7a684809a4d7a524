"""A noisy walk to a goal, past a ledge. Its probabilities can be computed exactly."""

import gymnasium as gym
import numpy as np

import beliefrl

STEPS, SLIP = 6, 0.3


class Ledge(gym.Env):
    observation_space = gym.spaces.Box(-9, 9, (1,))
    action_space = gym.spaces.Discrete(2, start=1)
    max_episode_steps = STEPS
    slip = SLIP

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        slipped = self.np_random.random() < self.slip
        self.place += (1 if action == 2 else -1) * (-1 if slipped else 1)
        observation = np.array([self.place], np.float32)
        return observation, -1.0, self.place == 2, False, {"slipped": slipped}


class Steadier(Ledge):
    slip = 0.2


steadier = beliefrl.TaskFamily(lambda task: Steadier(), train_tasks=[()])
family = beliefrl.TaskFamily(lambda task: Ledge(), train_tasks=[()])


def teacher(observation):
    return 2 if observation[0] > -2 else 1


def labels(observation, reward, info):
    return {"slipped": info["slipped"]}
