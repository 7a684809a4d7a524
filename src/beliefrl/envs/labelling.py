"""Calling the user's label function on every state of a trial. Needs only NumPy."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from beliefrl.errors import UsageError
from beliefrl.importing import describe_failure

EXTREMES = (1e30, -1e30)


class _ResetInfo(dict):
    """A reset lacks the entries that steps report, and most label functions need not care."""

    def __init__(self, info: Any, stand_in: float = 0.0) -> None:
        super().__init__(info)
        self.stand_in = stand_in
        self.missed: Any = None

    def __missing__(self, key: Any) -> float:
        self.missed = key
        return self.stand_in


class Labeller(NamedTuple):
    function: Callable[..., Any]
    names: tuple[str, ...]

    @staticmethod
    def discover(function: Callable[..., Any], observation: Any, info: Any) -> "Labeller":
        """From the first state of an episode."""
        return Labeller(function, tuple(_called(function, observation, 0.0, _ResetInfo(info))))

    def __call__(self, observation: Any, reward: float, info: Any) -> list[Any]:
        given = _called(self.function, observation, reward, info)
        if len(given) != len(self.names) or not all(name in given for name in self.names):
            raise UsageError(
                f"The label function gave {list(given)} and before that {list(self.names)}. "
                "Return every label for every state."
            )
        values = [given[name] for name in self.names]
        for name, value in zip(self.names, values, strict=True):
            plain = isinstance(value, bool | np.bool_)
            if not plain and (np.size(value) != 1 or np.asarray(value).item() not in (0, 1)):
                raise UsageError(f"The label {name!r} must be true or false, got {value!r}.")
        return [bool(value) for value in values]

    def at_start(self, observation: Any, info: Any) -> list[Any]:
        """No label may be true only because a missing entry of `info` was read as 0."""
        values = self(observation, 0.0, filled := _ResetInfo(info))
        if filled.missed is not None and any(values):
            others = [(observation, 0.0, _ResetInfo(info, x)) for x in EXTREMES]
            if invented := self._true_only_for(values, others):
                raise UsageError(
                    f"The label {invented[0]!r} reads info[{filled.missed!r}], which an episode's "
                    f"first state lacks. Say what holds there: info.get({filled.missed!r}, VALUE)."
                )
        return values

    def true_for_no_reward(self, observation: Any, info: Any) -> list[str]:
        """The labels that hold in this first state only because its reward counts as 0."""
        others = [(observation, x, _ResetInfo(info)) for x in EXTREMES]
        return self._true_only_for(self.at_start(observation, info), others)

    def _true_only_for(self, values: list[Any], others: list[tuple[Any, ...]]) -> list[str]:
        true = [name for name, value in zip(self.names, values, strict=True) if value]
        try:
            given = [self.function(*arguments) for arguments in others]
            return [name for name in true if not all(labels[name] for labels in given)]
        except Exception:
            return true


class LabelLog:
    """`table[trial, time]` holds the labels of the state before a step and of the one after."""

    def __init__(self, labeller: Labeller, trials: int, steps: int) -> None:
        self._labeller = labeller
        self._table = np.zeros((trials, steps + 1, 2, len(labeller.names)), np.float32)
        self.table = self._table[:, :-1]

    def started(self, trial: int, time: int, observation: Any, info: Any) -> None:
        self._table[trial, time, 0] = self._labeller.at_start(observation, info)

    def stepped(self, trial: int, time: int, observation: Any, reward: float, info: Any) -> None:
        labels = self._labeller(observation, reward, info)
        self._table[trial, time, 1] = self._table[trial, time + 1, 0] = labels


def _called(function: Callable[..., Any], *arguments: Any) -> Mapping[str, Any]:
    try:
        given = function(*arguments)
    except Exception as error:
        raise UsageError(
            f"The label function, called with (observation, reward, info), failed: "
            f"{describe_failure(error)}"
        ) from error
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise UsageError(f"The label function must return {{name: bool}}, got {given!r:.200}.")
    return given
