"""`run.json`: what was asked for, fully resolved."""

import dataclasses
import importlib.metadata
import json
import platform
import typing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from beliefrl.envs.spec import References, Spec
from beliefrl.errors import UsageError
from beliefrl.runs.storage import FORMAT_VERSION, DamagedFile, check_version, write_atomically


def _versions() -> dict[str, str]:
    libraries = ("beliefrl", "jax", "jaxlib", "equinox", "optax", "numpy", "gymnasium")
    versions = {name: importlib.metadata.version(name) for name in libraries}
    return {"python": platform.python_version()} | versions


@dataclass(frozen=True, kw_only=True)
class Record:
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
    versions: dict[str, str] = field(default_factory=_versions)

    @property
    def has_simulator(self) -> bool:
        return self.logs.get("simulator", True)

    @property
    def reads_images(self) -> bool:
        return "pixels.stack" in self.settings

    def asks_the_same(self, other: "Record") -> bool:
        names = ("method", "env", "seed", "settings", "env_settings")
        return all(json.dumps(getattr(self, x)) == json.dumps(getattr(other, x)) for x in names)

    def write(self, path: Path) -> None:
        content = {"format_version": FORMAT_VERSION} | dataclasses.asdict(self)
        write_atomically(path, (json.dumps(content, indent=1) + "\n").encode())

    @staticmethod
    def of(content: dict[str, Any]) -> "Record":
        return dataclasses.replace(Record(**content), spec=Spec(**content["spec"]))

    @staticmethod
    def read(path: Path) -> "Record":
        try:
            content = json.loads(path.read_bytes())
            version = content.pop("format_version", None)
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
        except (ValueError, TypeError, AttributeError) as error:
            raise DamagedFile(f"{path} is damaged ({error}). Restore it from a copy.") from error
        check_version(path, version)
        try:
            record = Record.of(content)
            for name, kind in typing.get_type_hints(Record).items():
                container = dict if typing.get_origin(kind) is dict else kind
                if not isinstance(getattr(record, name), container):
                    raise TypeError(f"{name} has the wrong type")
        except (KeyError, TypeError) as error:
            raise DamagedFile(f"{path} is damaged ({error}). Restore it from a copy.") from error
        return record
