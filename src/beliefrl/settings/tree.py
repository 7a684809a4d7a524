"""Reading and changing nested dataclasses by dotted name."""

import dataclasses
import typing
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple, TypeVar, cast

from beliefrl.errors import UsageError, unknown_name
from beliefrl.settings.values import read_value

Config = TypeVar("Config")
NOT_A_SETTING = {"setting": False}
"""Metadata for a dataclass field that flags and files must not reach."""
SECTION = {"section": True}
"""Metadata for a field that holds a dataclass of settings, or None if there is no such part."""


class Setting(NamedTuple):
    name: str
    value: Any
    kind: Any
    marks: tuple[Any, ...]
    """Those of `Common`, `Rare` and `Frames`, on the setting or on its section."""
    owner: type


def described(config: Any, prefix: str = "", marks: tuple[Any, ...] = ()) -> Iterator[Setting]:
    """Every setting of `config`, with what its declaration says. Other objects have none."""
    if not dataclasses.is_dataclass(config):
        return
    kinds = typing.get_type_hints(type(config), include_extras=True)
    for field in _settings(config):
        value, kind = getattr(config, field.name), kinds[field.name]
        own = marks + getattr(kind, "__metadata__", ())
        if dataclasses.is_dataclass(value):
            yield from described(value, f"{prefix}{field.name}.", own)
        elif _is_plain(value):
            yield Setting(prefix + field.name, value, kind, own, type(config))


def with_sections(config: Config, **sections: Any) -> Config:
    """A copy of `config` that has these dataclasses as further sections of settings."""
    if taken := sections.keys() & set(dir(config)):
        raise UsageError(f"The method already has something named {min(taken)}. Use another name.")
    kinds: Any = tuple((name, type(value)) for name, value in sections.items())
    return _extended(cast(Any, type(config)), kinds)(**vars(config), **sections)


@cache
def _extended(base: type, kinds: tuple[tuple[str, type], ...]) -> Any:
    """Cached, so that equal settings are equal and share their compiled programs."""
    kind = dataclasses.make_dataclass(
        base.__name__, kinds, bases=(base,), frozen=True, kw_only=True
    )
    kind.__module__ = base.__module__
    return kind


def flatten(config: Any, prefix: str = "") -> dict[str, Any]:
    """Every setting of `config`, by dotted name. Other objects have none."""
    if not dataclasses.is_dataclass(config):
        return {}
    values: dict[str, Any] = {}
    for field in _settings(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            values |= flatten(value, f"{prefix}{field.name}.")
        elif _is_plain(value):
            values[prefix + field.name] = value
    return values


def field_defaults(kind: type, prefix: str = "") -> dict[str, Any]:
    """The settings of a flat dataclass that have a default, with that default."""
    fields = _settings(kind) if dataclasses.is_dataclass(kind) else []
    return {prefix + x.name: x.default for x in fields if _is_plain(x.default)}


def dotted(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables as dotted names, with underscores for hyphens."""
    flat: dict[str, Any] = {}
    if prefix.count(".") > 32:
        raise UsageError(f"{prefix[:40]}… is nested too deeply to be a setting.")
    for key, value in values.items():
        name = prefix + str(key).strip().replace("-", "_")
        entries = dotted(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
        if repeated := flat.keys() & entries.keys():
            raise UsageError(f"The setting {min(repeated)} is given twice. Remove one.")
        flat |= entries
    return flat


def section(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name.startswith(prefix)}


def override(config: Config, values: Mapping[str, Any], prefix: str = "") -> Config:
    """A copy of `config` with `values` in place, each checked against its field's type."""
    known = flatten(config, prefix)
    for name in values:
        if name not in known and name.startswith("env.vary"):
            raise UsageError("--vary works only with a gym:ID or gymnax environment. Leave it out.")
        if name not in known:
            likeliest = sorted(
                described(config, prefix),
                key=lambda x: ("common" not in x.marks, "rare" in x.marks),
            )
            raise unknown_name("setting", name, [x.name for x in likeliest])
    return _replace(config, values, prefix) if values else config


def _replace(config: Any, values: Mapping[str, Any], prefix: str) -> Any:
    kinds = typing.get_type_hints(type(config), include_extras=True)
    changes = {}
    for field in _settings(config):
        name, current = prefix + field.name, getattr(config, field.name)
        if dataclasses.is_dataclass(current):
            changes[field.name] = _replace(current, values, f"{name}.")
        elif name in values:
            changes[field.name] = read_value(name, values[name], kinds[field.name])
    return dataclasses.replace(config, **changes)


def _settings(config: Any) -> list[dataclasses.Field]:
    fields = [f for f in dataclasses.fields(config) if f.init and f.metadata.get("setting", True)]
    return [f for f in fields if f.metadata != SECTION or getattr(config, f.name) is not None]


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | str)
