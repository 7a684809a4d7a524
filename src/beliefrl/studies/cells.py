"""A study's cells, one for each method on each environment, and the runs in them."""

import hashlib
import re
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple

from beliefrl.studies.definition import Settings


@dataclass(frozen=True, kw_only=True, eq=False)
class Cell:
    kind: Literal["train", "collect", "distill"]
    env: str
    method: str
    arguments: dict[str, Any]
    """For the function that `kind` names."""
    facts: dict[str, Any]
    """All that decides its results, as plain data."""
    defaults: dict[str, Any]
    """The default of each fact, for a stored study that is older than that fact."""
    frames: int
    evaluation: dict[str, Any] = field(default_factory=dict)
    certification: dict[str, Any] = field(default_factory=dict)
    candidates: list[Settings] = field(default_factory=list)
    source: "Cell | None" = None
    """The cell whose run of the same seed gives this one its logs or its teacher."""
    modules: list[ModuleType] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    batches: bool = False
    """Whether its seeds can train in one program."""

    @property
    def key(self) -> str:
        """Where it is in the study's `runs` and `tuning`."""
        return cell_key(self.env, self.method)

    @property
    def label(self) -> str:
        return f"{self.method} on {self.env}"


class Unit(NamedTuple):
    """One run, or one set of logs."""

    cell: Cell
    seed: int
    candidate: int | None = None

    @property
    def key(self) -> str:
        if self.candidate is None:
            return f"runs/{self.cell.key}/seed-{self.seed}"
        return f"tuning/{self.cell.key}/candidate-{self.candidate}/seed-{self.seed}"

    @property
    def source(self) -> "Unit | None":
        return Unit(self.cell.source, self.seed) if self.cell.source else None


def cell_key(env: str, method: str) -> str:
    return f"{_folder_name(env)}/{_folder_name(method)}"


def _folder_name(name: str) -> str:
    """Safe on any file system, even one that ignores case, and distinct for distinct names."""
    plain = re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-")[:48]
    return (
        plain
        if plain == name
        else f"{plain or 'x'}.{hashlib.sha256(name.encode()).hexdigest()[:6]}"
    )
