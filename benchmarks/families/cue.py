"""A test of long memory, as the T-maze of Bakker (2001) is."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from gymnasium import spaces

import beliefrl


@dataclass
class Cue(beliefrl.CompiledEnv):
    """A sign is shown once, then noise on the same channel. The last action must repeat it."""

    noise_steps: int = 1000
    shown_at: int = 0

    observation_space, action_space = spaces.Box(-1, 1, (3,)), spaces.Discrete(2)
    episodes_per_trial = 1

    @property
    def max_episode_steps(self) -> int:
        return self.shown_at + self.noise_steps + 2

    def sample_task(self, key: Any) -> Any:
        return jax.random.bernoulli(key).astype(jnp.int32)

    def reset(self, task: Any, key: Any) -> Any:
        return jnp.int32(0), self._seen(task, 0, key)

    def step(self, task: Any, time: Any, action: Any, key: Any) -> Any:
        reward = (time == self.max_episode_steps - 1) * jnp.where(action == task, 1.0, -1.0)
        return time + 1, self._seen(task, time + 1, key), reward, False, {}

    def references(self) -> Any:
        return {"random": [0.0], "oracle": [1.0]}

    def _seen(self, task: Any, time: Any, key: Any) -> Any:
        """(the sign or noise, whether it is the sign, whether it is asked for)"""
        shows, asks = time == self.shown_at, time == self.max_episode_steps - 1
        signal = jnp.where(shows, 2.0 * task - 1, jax.random.uniform(key, minval=-1))
        return jnp.array([signal, shows, asks], jnp.float32)
