"""Small environments with images, for DrQ-v2 and MQL."""

import gymnasium
import numpy as np
from gymnasium import spaces

import beliefrl

SMALL = {
    "run.frames": 240,
    "run.trials_per_iteration": 4,
    "run.evaluations": 3,
    "run.evaluation_trials": 4,
    "run.workers": 0,
    "policy.layers": 16,
    "replay.warmup_frames": 40,
    "acting.random_frames": 40,
    "td.batch_steps": 8,
}
PIXELS = SMALL | {"pixels.channels": 4, "pixels.trunk": 6, "pixels.stack": 2, "context.steps": 3}


class Dot(gymnasium.Env):
    """A dot is pushed along a line, and one hidden direction pays. Either end stops the episode."""

    action_space = spaces.Box(-2, 2, (1,))
    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (16, 16, 3), np.uint8), place=spaces.Box(-20, 20, (1,))
    )

    def __init__(self, direction):
        self.direction = direction

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-3, 3)
        return self._seen(), {}

    def step(self, action):
        self.place += float(action[0])
        return self._seen(), self.direction * float(action[0]), abs(self.place) > 4, False, {}

    def _seen(self):
        image = self.np_random.integers(60, size=(16, 16, 3), dtype=np.uint8)
        image[6:10, int(8 + self.place)] = 255
        return {"image": image, "place": np.array([self.place], np.float32)}


def dots():
    return beliefrl.TaskFamily(Dot, train_tasks=[-1, 1], max_episode_steps=7)


def play(agent, env, seed, steps=7):
    """One episode, in the form that `beliefrl.adapt` takes."""
    episode = {"observations": [env.reset(seed=seed)[0]], "actions": [], "rewards": []}
    for step in range(1, steps + 1):
        action = agent.act(episode["observations"][-1])
        observation, reward, terminated, _, _ = env.step(action)
        agent.observe(observation, reward, terminated or step == steps)
        for name, value in zip(episode, (observation, action, reward), strict=True):
            episode[name].append(value)
        if terminated:
            break
    return episode | {"terminated": terminated}
