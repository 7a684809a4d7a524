"""Logs in memory."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from beliefrl.core.trials import Transition

LOGS_VERSION = 1
Place = Callable[[int, str, int], str]
"""(step, role, entry) -> the file, row and column that it came from, for a message."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Logs:
    """Whole episodes, sorted by task and then by episode."""

    steps: Any
    """A Transition of flat NumPy arrays, in the environment's own units."""
    borders: Int[np.ndarray, " episode_plus_1"]
    """Episode e is the steps from borders[e] up to borders[e + 1]."""
    episode_task: Int[np.ndarray, " episode"]
    tasks: list[str]
    parameters: Float[np.ndarray, "task parameter"]
    """The numbers that describe each task, if the logs have them."""
    held_out: Bool[np.ndarray, " task"]
    facts: dict[str, Any] = field(default_factory=dict)
    """What the files say of the family: its spaces, its time limit and its trial length."""
    notes: list[str] = field(default_factory=list)
    """All that was left out or filled in while reading."""
    name: str = "the logs"
    place: Place = lambda step, role, entry: f"step {step}"
    rewarded: bool = True
    """False while a table with no rewards has not been given any."""
    names: dict[str, list[str]] = field(default_factory=dict)
    """Of the columns of `obs` and `action`."""
    understood: dict[str, str] = field(default_factory=dict)
    """How the table was read, for the user to check."""

    @property
    def continuing(self) -> bool:
        """Whether the job never ends. Its episodes are then the stretches between gaps."""
        return self.facts.get("continuing", False)

    @property
    def lengths(self) -> Int[np.ndarray, " episode"]:
        return np.diff(self.borders)

    @property
    def first_episodes(self) -> Int[np.ndarray, " task_plus_1"]:
        return np.searchsorted(self.episode_task, np.arange(len(self.tasks) + 1))

    def returns(self) -> Float[np.ndarray, " episode"]:
        return np.add.reduceat(self.steps.reward, self.borders[:-1], dtype=float)

    def episodes_of(self, steps: Int[np.ndarray, "*batch"]) -> Int[np.ndarray, "*batch"]:
        return np.searchsorted(self.borders, steps, "right") - 1

    def take(self, steps: Any) -> Any:
        return Transition(*(array[steps] for array in self.steps))

    def fingerprint(self) -> str:
        """A hash of the data, which does not depend on the format that it was read from."""
        value = zlib.crc32("\n".join(self.tasks).encode())
        whole = (self.borders.astype(np.int64), self.episode_task.astype(np.int64))
        for array in (*self.steps, *whole, self.parameters, self.held_out):
            value = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, value)
        return f"{value:08x}"
