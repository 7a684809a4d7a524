"""Hidden goals where the agent sees only an image."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from beliefrl.envs.compiled.base import Step
from beliefrl.envs.compiled.gridworld import Gridworld

_CELL = 4


@dataclass
class PicturedGrid(Gridworld):
    """The gridworld as a noisy 20 x 20 picture of the agent's cell. The goal is never drawn."""

    task_is_goal = False
    logged_reward = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.observation_space = spaces.Box(0, 255, (_CELL * self.size,) * 2, np.uint8)

    def reset(self, task: Array, key: Array) -> tuple[Array, Array]:
        start = jnp.zeros(2, jnp.int32)
        return start, self._picture(start, key)

    def step(self, task: Array, state: Array, action: Array, key: Array) -> Step:
        cell, _, *outcome = Gridworld(self.size).step(task, state, action, key)
        return cell, self._picture(cell, key), *outcome

    def prior(self) -> None:
        """An image does not say exactly where the agent is."""

    def _picture(self, cell: Array, key: Array) -> Array:
        rows, columns = (jnp.arange(_CELL * self.size) // _CELL == x for x in cell)
        noise = 60 * jax.random.uniform(key, self.observation_space.shape)
        return (190 * jnp.outer(rows, columns) + noise).astype(jnp.uint8)
