"""What a study file says, with each key checked on its own."""

import dataclasses
import typing
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

import numpy as np

from beliefrl.errors import UsageError, unknown_name
from beliefrl.evaluation.protocols import ProtocolName
from beliefrl.settings.tree import dotted
from beliefrl.settings.values import Count, Natural, Range, read_value

Settings = dict[str, Any]
Table = TypeVar("Table")


@dataclass(frozen=True, kw_only=True)
class Entry:
    name: str = ""
    frames: Count | None = None
    settings: Settings = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class MethodEntry(Entry):
    method: str
    preset: str = "default"


@dataclass(frozen=True, kw_only=True)
class EnvEntry(Entry):
    env: Any
    references: tuple[float, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class Collecting:
    tasks: Count | None = None
    frames: Count | None = None
    preset: str = "default"
    settings: Settings = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class OfflineEntry(MethodEntry):
    method: str = "borel"
    envs: tuple[str, ...] | None = None
    data: str | None = None
    reward: str | None = None
    collect: Collecting | None = None


@dataclass(frozen=True, kw_only=True)
class DistillEntry(Entry):
    teacher: str
    envs: tuple[str, ...] | None = None
    labels: Any = None
    objective: Literal["imitation", "vae", "wae"] = "imitation"
    preset: str = "default"
    properties: tuple[str, ...] = ()
    episodes: Annotated[int, Range(2, 10_000_000)] | None = None


@dataclass(frozen=True, kw_only=True)
class Search:
    settings: Any
    samples: Annotated[int, Range(1, 10_000)] | None = None
    seeds: tuple[Natural, ...] | None = None
    split: Literal["train", "test"] = "train"


@dataclass(frozen=True, kw_only=True)
class Evaluating:
    split: Literal["train", "test", "both"] = "test"
    protocol: ProtocolName = "own"
    trials: Annotated[int, Range(2)] | None = None


@dataclass(frozen=True, kw_only=True)
class Definition:
    methods: tuple[MethodEntry, ...] = ()
    envs: tuple[EnvEntry, ...]
    seeds: tuple[Natural, ...]
    frames: Count | None = None
    files: tuple[str, ...] = ()
    settings: Settings = field(default_factory=dict)
    evaluate: Evaluating = field(default_factory=Evaluating)
    search: Search | None = None
    offline: tuple[OfflineEntry, ...] = ()
    distill: tuple[DistillEntry, ...] = ()

    @property
    def tuning_seeds(self) -> tuple[int, ...]:
        return (self.search and (self.search.seeds or (1000, 1001, 1002))) or ()


_SHORT_FORMS: dict[type, str] = {MethodEntry: "method", EnvEntry: "env"}


def read_definition(content: Mapping[str, Any]) -> Definition:
    given = read_table(Definition, content, "")
    study = dataclasses.replace(
        given,
        methods=tuple(_named(x, _default_name(x)) for x in given.methods),
        offline=tuple(_named(x, _default_name(x)) for x in given.offline),
        envs=tuple(_named(x, x.env) for x in given.envs),
        distill=tuple(_named(x, f"{x.teacher} distilled") for x in given.distill),
    )
    methods = [x.name for x in (*study.methods, *study.offline)]
    for key, values in {"methods": methods, "envs": study.envs, "seeds": study.seeds}.items():
        if not values:
            raise UsageError(f"{key} is empty. List at least one.")
    _require_distinct("methods", [*methods, *(x.name for x in study.distill)], "Give each a name.")
    _require_distinct("envs", [x.name for x in study.envs], "Give each a name.")
    _require_distinct("seeds", study.seeds, "List each once.")
    _require_distinct("search.seeds", study.tuning_seeds, "List each once.")
    if shared := set(study.seeds) & set(study.tuning_seeds):
        raise UsageError(
            f"search.seeds and seeds both have {min(shared)}. Settings must be chosen on other "
            "seeds than those that are reported: list others in search.seeds."
        )
    for index, env in enumerate(study.envs):
        if (ends := env.references) is not None and (len(ends) != 2 or ends[0] >= ends[1]):
            raise UsageError(f"envs[{index}].references must be a low return, then a higher one.")
    _check_steps(study, methods)
    return study


def _check_steps(study: Definition, methods: list[str]) -> None:
    envs = [env.name for env in study.envs]
    for key in ("offline", "distill"):
        for index, step in enumerate(getattr(study, key)):
            for name in set(step.envs or ()) - set(envs):
                raise unknown_name(f"environment in {key}[{index}].envs:", name, envs)
            if isinstance(step, DistillEntry) and step.teacher not in methods:
                raise unknown_name(f"method in {key}[{index}].teacher:", step.teacher, methods)
            if isinstance(step, OfflineEntry) and step.data and step.collect:
                raise UsageError(f"offline[{index}] has both data and collect. Remove one.")


def read_table(kind: type[Table], given: Any, key: str) -> Table:
    if kind in _SHORT_FORMS and not isinstance(given, Mapping):
        given = {_SHORT_FORMS[kind]: given}
    if not isinstance(given, Mapping):
        raise UsageError(f"{key} must be a table of `name = value`, got {given!r}.")
    hints, prefix = typing.get_type_hints(kind, include_extras=True), f"{key}." if key else ""
    values = {str(name).strip().replace("-", "_"): value for name, value in given.items()}
    for name in values:
        if name not in hints:
            error = unknown_name("key", prefix + name, [prefix + x for x in hints])
            if key and name in typing.get_type_hints(Definition):
                raise UsageError(f"{error} A key of the whole study goes above all headings.")
            raise error
    for each in dataclasses.fields(kind):  # type: ignore[arg-type]
        if each.default is each.default_factory is dataclasses.MISSING and each.name not in values:
            raise UsageError(f"The key {prefix}{each.name} is missing. Add it.")
    return kind(**{name: _read(hints[name], x, prefix + name) for name, x in values.items()})


def _read(kind: Any, value: Any, key: str) -> Any:
    arguments = typing.get_args(kind)
    if type(None) in arguments:
        return None if value is None else _read(arguments[0], value, key)
    if dataclasses.is_dataclass(kind):
        return read_table(kind, value, key)  # type: ignore[arg-type]
    if typing.get_origin(kind) is tuple:
        if isinstance(value, Mapping) and arguments[0] in (OfflineEntry, DistillEntry):
            value = [value]
        if isinstance(value, str) or not isinstance(value, Sequence | np.ndarray):
            raise UsageError(f"{key} must be a list in square brackets, got {value!r}.")
        return tuple(_read(arguments[0], x, f"{key}[{index}]") for index, x in enumerate(value))
    if kind == Settings:
        if not isinstance(value, Mapping):
            raise UsageError(f"{key} must be a table of settings, got {value!r}.")
        return dotted(value)
    return read_value(key, value.strip() if isinstance(value, str) else value, kind)


def _default_name(entry: MethodEntry) -> str:
    return entry.method if entry.preset == "default" else f"{entry.method} {entry.preset}"


def _named(entry: Any, default: Any) -> Any:
    if not entry.name and not isinstance(default, str):
        raise UsageError(
            f"envs has {default!r:.60}, which is no name. Give a family built in Python as "
            "{'name': ..., 'env': family}."
        )
    return dataclasses.replace(entry, name=" ".join((entry.name or default).split()))


def _require_distinct(key: str, values: Sequence[Any], remedy: str) -> None:
    for value, count in Counter(values).items():
        if count > 1:
            raise UsageError(f"{key} has {value!r} twice. {remedy}")
