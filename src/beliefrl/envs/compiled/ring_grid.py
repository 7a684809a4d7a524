"""The gridworld of LDM (Lee and Chung, 2021), whose test goals lie where no training goal does."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Int, PRNGKeyArray

from beliefrl.envs.compiled.base import Step
from beliefrl.envs.compiled.gridworld import HIT, MISS, Gridworld
from beliefrl.envs.spec import References, Split
from beliefrl.settings.values import Count

_RINGS = {"train": (2, 6), "test": (3, 4, 5)}


@dataclass
class RingGrid(Gridworld):
    """A hidden goal on a 7 x 7 grid: training goals lie on two rings, test goals between them."""

    size: int = field(default=7, init=False)
    max_episode_steps: Count = 30
    """Steps in an episode."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # Coordinates: from one-hot cells, a decoder could imagine no goal between the rings.
        self.observation_space = spaces.Box(0, self.size - 1, (2,))

    def reset(self, task: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
        cell = super().reset(task, key)[0]
        return cell, cell.astype(float)

    def step(self, task: Array, state: Array, action: Array, key: PRNGKeyArray) -> Step:
        cell, _, reward, terminated, info = super().step(task, state, action, key)
        return cell, cell.astype(float), reward, terminated, info

    def tasks(self, split: Split) -> Sequence[Int[np.ndarray, "2"]]:
        cells = np.ndindex(self.size, self.size)
        return [np.array(cell, np.int32) for cell in cells if max(cell) in _RINGS[split]]

    def task_class(self, task: Any) -> str:
        return f"ring {max(task)}"

    def prior(self) -> Any:
        """No one prior is exact for both splits."""
        return None

    def references(self) -> References:
        if self.varied_starts:
            return {}
        steps = self.max_episode_steps
        hits = np.maximum(steps + 1 - np.sum(self.tasks("test"), axis=1), 0).mean()
        return {"oracle": [MISS * steps + (HIT - MISS) * hits] * self.episodes_per_trial}
