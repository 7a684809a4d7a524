"""Dark Key-to-Door (Laskin et al., 2022), with the sizes of AMAGO (Grigsby et al., 2024)."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from beliefrl.envs.compiled.base import CompiledEnv, Step
from beliefrl.envs.spec import References
from beliefrl.settings.values import Count, Range

_MOVES = np.array([[0, 0], [0, 1], [1, 0], [0, -1], [-1, 0]], np.int32)
_ORACLE_TASKS = 100_000
Room = Int[Array, "3 2"]
"""The cells of the start, the key and the door."""


class Attempt(NamedTuple):
    cell: Int[Array, "2"]
    has_key: Bool[Array, ""]
    steps: Int[Array, ""]


@dataclass
class KeyDoor(CompiledEnv):
    """Find a key and then a door in a dark room, as often as the time allows.

    Each pays 1. Opening the door, or running out of steps, starts another attempt in the same
    room. A trial has as many attempts as fit, so all of them are one episode.
    """

    size: Annotated[int, Range(2, 100)] = 9
    """Cells along each wall."""
    attempt_steps: Count = 50
    """The most steps in one attempt."""
    max_episode_steps: Count = 500
    """Steps in all attempts together."""

    episodes_per_trial = 1
    reward_values = (0.0, 1.0)

    def __post_init__(self) -> None:
        self.observation_space = spaces.MultiDiscrete([self.size, self.size, 2])
        self.action_space = spaces.Discrete(len(_MOVES))

    def sample_task(self, key: PRNGKeyArray) -> Room:
        return jax.random.randint(key, (3, 2), 0, self.size)

    def reset(self, task: Room, key: PRNGKeyArray) -> tuple[Attempt, Array]:
        return Attempt(task[0], jnp.array(False), jnp.int32(0)), jnp.append(task[0], 0)

    def step(self, task: Room, state: Attempt, action: Array, key: PRNGKeyArray) -> Step:
        cell = jnp.clip(state.cell + jnp.asarray(_MOVES)[action], 0, self.size - 1)
        opens = state.has_key & (cell == task[2]).all()
        finds = ~state.has_key & (cell == task[1]).all()
        over = opens | (state.steps + 1 >= self.attempt_steps)
        state = Attempt(
            jnp.where(over, task[0], cell),
            (state.has_key | finds) & ~over,
            (state.steps + 1) * ~over,
        )
        return (
            state,
            jnp.append(state.cell, state.has_key),
            opens | finds,
            False,
            {"success": opens},
        )

    def references(self) -> References:
        """The oracle walks straight to each. An attempt that cannot reach the door waits."""
        rooms = np.random.default_rng(0).integers(self.size, size=(_ORACLE_TASKS, 3, 2))
        paid_at = np.maximum(np.abs(np.diff(rooms, axis=1)).sum(axis=-1), 1).cumsum(axis=1)
        period = np.minimum(paid_at[:, 1:], self.attempt_steps)
        times = np.maximum((self.max_episode_steps - paid_at) // period + 1, 0)
        return {"oracle": [float((times * (paid_at <= period)).sum(axis=1).mean())]}
