"""The facts about a state that properties can speak of."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Float

from beliefrl.envs.labelling import EXTREMES, Labeller
from beliefrl.envs.spaces import Space, categories, observation_to_vector, vector_to_observation
from beliefrl.errors import UsageError, unknown_name
from beliefrl.importing import absolute_reference, import_object
from beliefrl.settings import expressions
from beliefrl.settings.files import read_toml
from beliefrl.settings.values import read_range, read_value

END, RESET = "end", "reset"
NO_LABELS = (
    'Give labels with --labels: a TOML file with lines such as unsafe = "obs[0] > 1.5", or '
    "file.py:function."
)
_RESERVED = (END, RESET, "init", "deadlock")
_GIVEN = ("obs", "observation", "reward", *expressions.CONSTANTS)
_MOST_LABELS = 24
_SHIPPED = Path(__file__).with_name("labels.toml")
LabelSource = Callable[..., Any] | Mapping[str, Any] | str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True, eq=False)
class Labels:
    """The labels' definitions, as plain data that a run can store."""

    definitions: dict[str, str] = field(default_factory=dict)
    """Named quantities that later expressions may use."""
    expressions: dict[str, str] = field(default_factory=dict)
    function: str | None = None
    """The name that imports the function; None without one, or if it was given in Python."""
    function_names: list[str] = field(default_factory=list)
    reward_range: list[float] | None = None
    return_range: list[float] | None = None

    @property
    def names(self) -> list[str]:
        """In the order of a code's bits."""
        return [*self.expressions, *self.function_names, END, RESET]

    def of_expressions(
        self, space: Space, vector: Float[ArrayLike, " observation"], reward: Any, xp: Any
    ) -> list[Any]:
        observation = vector_to_observation(space, vector, xp, typed=False)
        scope = {"obs": observation, "observation": observation, "reward": reward}
        scope |= expressions.CONSTANTS
        for name, text in (self.definitions | self.expressions).items():
            try:
                node = expressions.parse(text)
                scope[name] = expressions.evaluate(node, scope, xp)
                if name in self.expressions:
                    expressions.boolean(scope[name], node)
            except (ValueError, RecursionError) as error:
                raise UsageError(f"Cannot use {name} = {text[:200]!r}. {error}") from None
        return [scope[name] for name in self.expressions]

    @property
    def meanings(self) -> dict[str, str]:
        called = f"from {self.function or 'a function given in Python'}"
        return self.definitions | self.expressions | dict.fromkeys(self.function_names, called)

    def as_source(self) -> dict[str, Any]:
        """A table from which `read_labels` rebuilds these, apart from `return_range`."""
        if self.function_names and self.function is None:
            raise UsageError(
                "This run's label function was given in Python. Give it again with labels= or "
                "--labels."
            )
        own = {"define": self.definitions, "labels": self.expressions}
        return own | {"function": self.function, "reward_range": self.reward_range}

    def true_for_no_reward(self, space: Space, vector: Any) -> list[str]:
        """The expressions that hold in this first state only because its reward counts as 0."""
        with np.errstate(all="ignore"):
            table = [self.of_expressions(space, vector, np.float32(x), np) for x in (0, *EXTREMES)]
        each = zip(self.expressions, *table, strict=True)
        return [name for name, at_zero, *others in each if at_zero and not all(others)]

    def check(self, space: Space) -> None:
        own = [*self.definitions, *self.expressions, *self.function_names]
        for name in own:
            if not re.fullmatch(r"[A-Za-z_]\w{0,99}", name, re.ASCII):
                raise UsageError(
                    f"Model checkers cannot read the name {name!r}. "
                    "Use up to 100 letters, digits and _."
                )
            if name in _RESERVED or (name in _GIVEN and name not in self.function_names):
                raise UsageError(f"The name {name!r} is taken by beliefrl. Choose another.")
            if own.count(name) > 1:
                raise UsageError(f"The name {name!r} is given twice in the labels. Remove one.")
        if not 0 < (count := len(self.names) - 2) <= _MOST_LABELS:
            raise UsageError(f"Give from 1 to {_MOST_LABELS} labels, not {count}.")
        with np.errstate(all="ignore"):
            self.of_expressions(space, np.zeros(len(categories(space)), "f"), np.float32(0), np)


def checked_labels(
    labels: Labels, function: Callable[..., Any] | None, space: Space, observation: Any, info: Any
) -> tuple[Labels, list[str]]:
    """The labels with the function's names added, and warnings from an episode's first state."""
    early = []
    if function is not None:
        labeller = Labeller.discover(function, observation, info)
        labels = replace(labels, function_names=list(labeller.names))
        early = labeller.true_for_no_reward(observation, info)
    labels.check(space)
    early += labels.true_for_no_reward(space, observation_to_vector(space, observation))
    return labels, [
        f"The label {name!r} holds in an episode's first state, where the reward counts as 0."
        for name in early
    ]


def shipped_labels() -> dict[str, Any]:
    return read_toml(_SHIPPED)


def read_labels(source: LabelSource) -> tuple[Labels, Callable[..., Any] | None]:
    """(the labels, any label function). `checked_labels` adds the function's names."""
    if callable(source):
        return Labels(), source
    if isinstance(source, Mapping):
        return _from_table(source, Path())
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"Labels are a function, a dict or a file, not {type(source).__name__}.")
    text, path, shipped = os.fspath(source), Path(source).expanduser(), shipped_labels()
    if text in shipped and not path.is_file():
        return _from_table(shipped[text], Path())
    if path.suffix == ".py":
        raise UsageError(f"Say which function in {text} gives the labels: {text}:name.")
    if ":" in text and not path.is_file():
        return _from_table({"function": text}, Path())
    if not path.exists():
        raise UsageError(f"The label file {text} does not exist.")
    return _from_table(read_toml(path), path.parent)


def label_function(reference: str) -> Callable[..., Any]:
    if not callable(function := import_object(reference)):
        raise UsageError(f"{reference} must be a function of (observation, reward, info).")
    return function


def _from_table(table: Mapping[str, Any], folder: Path) -> tuple[Labels, Callable[..., Any] | None]:
    rest = {str(key).strip(): value for key, value in table.items()}
    function = rest.pop("function", None)
    ranges: Any = {
        name: read_range(name, rest.pop(name, rest.pop(name.replace("_", "-"), None)))
        for name in ("reward_range", "return_range")
    }
    sections = {x: rest.pop(x) for x in ("define", "labels") if isinstance(rest.get(x), Mapping)}
    for name, value in rest.items():
        if isinstance(value, Mapping):
            raise unknown_name("table in the labels", name, ("define", "labels"))
        if name in sections.get("labels", {}):
            raise UsageError(f"The name {name!r} is given twice in the labels. Remove one.")

    def texts(entries: Mapping[str, Any]) -> dict[str, str]:
        for name, value in entries.items():
            if not isinstance(value, str | int | float):
                raise UsageError(
                    f"{name} must be an expression in quotes. Ranges go above all tables."
                )
        return {str(name): str(value) for name, value in entries.items()}

    reference = None
    if function is not None and not callable(function):
        source, _, name = read_value("function", function, str).rpartition(":")
        if not source:
            raise UsageError(f"function must be file.py:name or module:name, got {function!r}.")
        beside = str(folder / Path(source).expanduser()) if source.endswith(".py") else source
        reference = absolute_reference(f"{beside}:{name}")
        function = label_function(reference)
    labels = Labels(
        definitions=texts(sections.get("define", {})),
        expressions=texts({**rest, **sections.get("labels", {})}),
        function=reference,
        **ranges,
    )
    return labels, function
