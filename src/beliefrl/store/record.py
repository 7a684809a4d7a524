"""`run.json`: what was asked for, fully resolved."""

import dataclasses
import importlib.metadata
import json
import platform
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from beliefrl.agents.parts import ComposedConfig
from beliefrl.envs.names import Names, names_of
from beliefrl.envs.registry import default_env_settings
from beliefrl.envs.spec import References, Spec
from beliefrl.methods.registry import Command, find_built_in, is_built_in_method
from beliefrl.settings.tree import flatten
from beliefrl.store.files import DamagedFile, read_versioned, write_versioned
from beliefrl.store.record_checks import check_record

# Version 2 only adds fields and settings, whose defaults are what version 1 meant.
RUN_VERSION = 2


def _versions() -> dict[str, str]:
    libraries = ("beliefrl", "jax", "jaxlib", "equinox", "optax", "numpy", "gymnasium")
    versions = {name: importlib.metadata.version(name) for name in libraries}
    return {"python": platform.python_version()} | versions


@dataclass(frozen=True, kw_only=True)
class Record:
    """A run's method, environment, seed and settings, from which it can be rebuilt."""

    method: str
    env: str | None
    """The name that imports the environment; None if it was built in Python."""
    env_label: str
    preset: str
    seed: int
    settings: dict[str, Any]
    env_settings: dict[str, Any]
    spec: Spec
    references: References
    logs: dict[str, Any] = field(default_factory=dict)
    """Where an offline run's logs are, and how they were read and relabelled."""
    distillation: dict[str, Any] = field(default_factory=dict)
    """The objective, labels and teacher of a distilled controller."""
    adaptation: dict[str, Any] = field(default_factory=dict)
    """The run that this one was adapted from, and to how much data."""
    limits: dict[str, Any] = field(default_factory=dict)
    """The properties that it is trained under, and their labels."""
    init: dict[str, Any] = field(default_factory=dict)
    """The run whose agent it started from."""
    names: dict[str, list[str]] = field(default_factory=dict)
    """Names for the entries of `observations` and `actions`, where the family gives any."""
    parts: dict[str, str] = field(default_factory=dict)
    """The class of each part that the user added, by the name of its settings."""
    versions: dict[str, str] = field(default_factory=_versions)

    @property
    def has_simulator(self) -> bool:
        return self.logs.get("simulator", True)

    @property
    def default_agent(self) -> str:
        return self.settings.get("run.default_agent", "last")

    @property
    def relies_on_last_return(self) -> bool:
        """Whether it loads its last agent, and that had no limit to give up some return for."""
        return self.default_agent != "best" and not self.limits

    @property
    def column_names(self) -> Names:
        usual = names_of(None, self.spec)
        seen = self.names.get("observations", usual.observations)
        return Names(seen, self.names.get("actions", usual.actions))

    @property
    def built_in_method(self) -> Any:
        """None for an outside method."""
        names: dict[Command, str] = {"train": self.method, "collect": self.method}
        names["distill"] = self.distillation.get("objective", "")
        known = [
            (name, command) for command, name in names.items() if is_built_in_method(name, command)
        ]
        return find_built_in(*known[0]) if known else None

    def asks_the_same(self, other: "Record") -> bool:
        def asked(record: Record) -> str:
            defaults = default_settings(record) | default_env_settings(record.env or "")
            settings = defaults | record.settings | record.env_settings
            return json.dumps([record.method, record.env, record.seed, settings], sort_keys=True)

        return asked(self) == asked(other)

    def write(self, path: Path) -> None:
        write_versioned(path, dataclasses.asdict(self), RUN_VERSION)

    @staticmethod
    def of(content: dict[str, Any]) -> "Record":
        record = dataclasses.replace(Record(**content), spec=Spec(**content["spec"]))
        check_record(record)
        record.spec.check_size()
        if record.settings.get("core.levels"):
            # The modules of 0.1.0 did not compete, and its agents must go on acting as they did.
            record.settings.setdefault("core.competes", False)
        return record

    @staticmethod
    def read(path: Path) -> "Record":
        content = read_versioned(path, RUN_VERSION)
        try:
            return Record.of(content)
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise DamagedFile(f"{path} is damaged ({error}). Restore it from a copy.") from error


def part_names(config: Any) -> dict[str, str]:
    own = config.parts if isinstance(config, ComposedConfig) else ()
    return {name: kind.__name__ for name, kind in own}


def default_settings(record: Record) -> dict[str, Any]:
    """The defaults for settings that the record lacks. Empty for an outside method."""
    definition = record.built_in_method
    return json.loads(json.dumps(flatten(definition.defaults(record.spec)))) if definition else {}
