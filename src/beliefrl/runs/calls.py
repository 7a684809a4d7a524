"""The three calls of an agent, and their checks. Needs only NumPy: exports carry this code."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from beliefrl.envs.spaces import (
    Space,
    action_scaling,
    checked,
    finite_numbers,
    observation_to_vector,
)
from beliefrl.errors import UsageError


class AgentCalls(ABC):
    """Call `new_task`, then `act` and `observe` in turn."""

    def __init__(
        self, observation_space: Space, action_space: Space, privileges: dict[str, int], start: Any
    ) -> None:
        """`privileges` has the size of each privileged input; `start` is the first memory."""
        self._observation_space, self._action_space = observation_space, action_space
        self._privileges, self._start, self._memory = privileges, start, start
        _, _, self._low, self._high = action_scaling(action_space)
        self._dtype, self._shape = np.dtype(action_space["dtype"]), tuple(action_space["shape"])
        self._told: dict[str, Any] | None = None
        self._pending: tuple[Any, Any] | None = None

    def new_task(self, task: Any = None) -> None:
        """Start a trial: forget everything. Only an agent that reads the task takes `task`."""
        self._told = self._privileged("task", task)
        self._memory, self._pending = self._start, None

    def act(self, observation: Any, *, deterministic: bool = True, exact_belief: Any = None) -> Any:
        """The action to take, in the environment's own type.

        Only an agent that was trained on the exact belief takes `exact_belief`.
        """
        if self._told is None:
            raise UsageError("Call new_task() before the first act().")
        if self._pending is not None:
            raise UsageError("act() was called twice in a row. Call observe() after each step.")
        vector = _vector(self._observation_space, observation, "observation")
        inputs = {"memory": self._memory, "observation": vector, **self._told}
        if self._privileges or exact_belief is not None:
            inputs |= self._privileged("exact_belief", exact_belief)
        action = self._act(inputs, deterministic)
        self._pending = (vector, action)
        # Bounds that float32 cannot hold exactly are met here.
        legal = np.minimum(np.maximum(action, self._low), self._high)
        return legal.astype(self._dtype).reshape(self._shape)[()]

    def observe(
        self, next_observation: Any, reward: float, episode_end: bool, *, action: Any = None
    ) -> None:
        """Learn from the step just taken.

        At an episode's end, give the final observation here and the reset one to the next `act`.
        Give `action` if another one was executed than `act` returned.
        """
        if self._pending is None:
            raise UsageError("observe() must follow act(), once for each step.")
        observation, executed = self._pending
        if action is not None:
            start = np.array(self._action_space.get("start", 0), np.float32)
            executed = _vector(self._action_space, action, "action") + start
        inputs = {
            "memory": self._memory,
            "observation": observation,
            "action": executed,
            "reward": _numbers("reward", reward, 1),
            "next_observation": _vector(self._observation_space, next_observation, "observation"),
            "episode_end": _numbers("episode_end", episode_end, 1),
        }
        self._memory, self._pending = self._observe(inputs), None

    @abstractmethod
    def _act(self, inputs: dict[str, Any], deterministic: bool) -> Any:
        """The action as a float vector in the environment's units."""

    @abstractmethod
    def _observe(self, inputs: dict[str, Any]) -> Any:
        """The next memory."""

    def _privileged(self, name: str, value: Any) -> dict[str, Any]:
        if name not in self._privileges:
            if value is not None:
                raise UsageError(f"This agent does not read the {name}. Leave out {name}=.")
            return {}
        if value is None:
            raise UsageError(f"This agent was trained to read the {name}. Give it with {name}=.")
        return {name: _numbers(name, value, self._privileges[name])}


def _vector(space: Space, value: Any, name: str) -> Any:
    try:
        # A copy, in case the environment goes on to change its array.
        return checked(space, observation_to_vector(space, value, name=name).copy(), name)
    except ValueError as error:
        raise UsageError(str(error)) from None


def _numbers(name: str, value: Any, size: int) -> Any:
    try:
        return finite_numbers(name, value, size)
    except ValueError as error:
        raise UsageError(str(error)) from None
