"""One small family in every form: compiled or in Python, for any kind of action, or as images."""

import csv
from dataclasses import dataclass

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from log_samples import CORRIDOR_HEADER

import beliefrl

STEPS, SIDE = 5, 16


def spaces_of(form):
    seen = spaces.Box(0, 1, (SIDE, SIDE)) if form == "images" else spaces.Box(-9, 9, (1,))
    return seen, spaces.Discrete(3, start=-1) if form == "discrete" else spaces.Box(-1, 1, (1,))


def shown(form, place, xp):
    if form != "images":
        return xp.float32(place).reshape(1)
    row = xp.exp(-((xp.arange(SIDE) - SIDE / 2 - place) ** 2))
    return xp.tile(row, (SIDE, 1)).astype(xp.float32)


@dataclass
class Compiled(beliefrl.CompiledEnv):
    """Move to a hidden place on a line. Going too far ends the episode."""

    form: str = "discrete"
    episodes_per_trial, max_episode_steps = 2, STEPS
    observation_space = property(lambda self: spaces_of(self.form)[0])
    action_space = property(lambda self: spaces_of(self.form)[1])

    def sample_task(self, key):
        return jax.random.uniform(key, minval=-2, maxval=2)

    def reset(self, task, key):
        place = jax.random.uniform(key, minval=-2, maxval=2)
        return place, shown(self.form, place, jnp)

    def step(self, task, state, action, key):
        place = state + jnp.sum(action)
        return place, shown(self.form, place, jnp), -abs(place - task), abs(place) > 3, {}


class InPython(gymnasium.Env):
    def __init__(self, form, task):
        self.form, self.task = form, task
        self.observation_space, self.action_space = spaces_of(form)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-2, 2)
        return shown(self.form, self.place, np), {}

    def step(self, action):
        self.place += float(np.sum(action))
        reward = -abs(self.place - self.task)
        return shown(self.form, self.place, np), reward, abs(self.place) > 3, False, {}


def family(form):
    return beliefrl.TaskFamily(
        lambda task: InPython(form, task), lambda rng: rng.uniform(-2, 2), max_episode_steps=STEPS
    )


host_discrete, host_continuous, host_images = map(family, ("discrete", "continuous", "images"))
compiled_discrete, compiled_continuous = Compiled("discrete"), Compiled("continuous")
compiled_images = Compiled("images")


def steps_of(env, choose, seed):
    """(observation, action, reward, next observation, terminated, truncated) of one episode."""
    observation = env.reset(seed=seed)[0]
    for step in range(STEPS):
        action = choose(observation)
        following, reward, terminated, _, _ = env.step(action)
        yield (
            observation,
            action,
            reward,
            following,
            terminated,
            step == STEPS - 1 and not terminated,
        )
        if terminated:
            return
        observation = following


def random_logs(form, path):
    with path.open("w", newline="") as file:
        (writer := csv.writer(file)).writerow(CORRIDOR_HEADER)
        for episode in range(40):
            env = InPython(form, task := episode % 4 - 1.5)
            env.action_space.seed(episode)
            for step in steps_of(env, lambda _, env=env: env.action_space.sample(), episode):
                writer.writerow([task, episode, *(np.asarray(x).item() for x in step)])
    return path
