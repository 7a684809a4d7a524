"""The folder that a study writes, and what it remembers of how its runs were asked for."""

from pathlib import Path
from typing import Any

from beliefrl.errors import UsageError
from beliefrl.store.files import PARTIAL, DamagedFile, read_versioned, write_versioned, writing
from beliefrl.store.folder import PathLike
from beliefrl.store.outcomes import RESULTS, differences
from beliefrl.studies.cells import Cell

OUTCOME = "outcome.json"
_RECORD, _SHOWN = "study.json", 6


class StudyFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser().resolve()
        self.results_file, self.log_file = self.path / RESULTS, self.path / "workers.log"

    def choice_file(self, cell: Cell) -> Path:
        return self.path / "tuning" / cell.key / "choice.json"

    def require_usable(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"{self.path} is a file. Choose a new or empty folder.")
        names = {entry.name for entry in self.path.glob("*")} - {".lock", _RECORD + PARTIAL}
        if names and _RECORD not in names:
            raise UsageError(
                f"{self.path} holds no study, and is not empty. Choose another folder."
            )

    def stored(self) -> dict[str, Any]:
        """What was asked the last time."""
        file = self.path / _RECORD
        before = read_versioned(file) if file.exists() else {"cells": {}, "listed": {}}
        parts = [before.get("cells"), before.get("listed")]
        if not all(isinstance(x, dict) for x in parts) or not all(
            isinstance(facts, dict) for facts in before["cells"].values()
        ):
            raise DamagedFile(f"{file} is damaged. Restore it from a copy.")
        return before

    def reconcile(self, cells: list[Cell], seeds: list[int], redo: bool) -> list[str]:
        """Record what is asked now. Returns what differs from the last time, in sentences."""
        before = self.stored()
        for cell in cells:
            _forget_added_defaults(cell, before["cells"].get(cell.key, cell.facts))
        changes = {
            cell: differences(before["cells"][cell.key], cell.facts, "is now")
            for cell in cells
            if before["cells"].get(cell.key, cell.facts) != cell.facts
        }
        stale = {cell: folders for cell in changes if (folders := self._work_of(cell))}
        news = _sentences(changes)
        if stale and not redo:
            raise UsageError(
                f"The study has changed since {self.path} was started. {' '.join(news)} "
                "Old and new results are never mixed: undo that, choose another folder, or give "
                "--redo-changed to set the old runs aside."
            )
        if stale:
            news.append(f"The old runs are now in {self._set_aside(stale)}.")
        listed: dict[str, list[Any]] = {
            "methods": [*dict.fromkeys(cell.method for cell in cells)],
            "envs": [*dict.fromkeys(cell.env for cell in cells)],
            "seeds": seeds,
        }
        for key, old in before["listed"].items():
            for verb, one, other in (
                ("Added to", listed[key], old),
                ("Taken from", old, listed[key]),
            ):
                if names := [str(name) for name in one if name not in other]:
                    news.append(f"{verb} {key}: {', '.join(names)}.")
        # Cells that were taken out stay on record, since their runs stay too.
        kept = before["cells"] | {cell.key: cell.facts for cell in cells}
        write_versioned(self.path / _RECORD, {"listed": listed, "cells": kept})
        return news

    def _work_of(self, cell: Cell) -> list[Path]:
        folders = [self.path / part / cell.key for part in ("runs", "tuning")]
        return [folder for folder in folders if any(x.is_file() for x in folder.rglob("*"))]

    def _set_aside(self, stale: dict[Cell, list[Path]]) -> Path:
        used = [int(x.name) for x in (self.path / "superseded").glob("*") if x.name.isdecimal()]
        aside = self.path / "superseded" / str(1 + max(used, default=0))
        with writing(aside):
            aside.mkdir(parents=True)
            if self.results_file.exists():
                self.results_file.rename(aside / RESULTS)
            for folder in (folder for folders in stale.values() for folder in folders):
                moved = aside / folder.relative_to(self.path)
                moved.parent.mkdir(parents=True, exist_ok=True)
                folder.rename(moved)
        return aside


def _forget_added_defaults(cell: Cell, stored: dict[str, Any]) -> None:
    """At its default, a setting newer than the study changes nothing, not even the hash."""
    for name in cell.facts.keys() & cell.defaults.keys() - stored.keys():
        if cell.facts[name] == cell.defaults[name]:
            del cell.facts[name]


def _sentences(changes: dict[Cell, list[str]]) -> list[str]:
    by_change: dict[str, list[str]] = {}
    for cell, texts in changes.items():
        for text in texts:
            by_change.setdefault(text[:200], []).append(cell.label)
    sentences = [
        f"For {labels[0]}{f' and {len(labels) - 1} more' * (len(labels) > 1)}, {text}."
        for text, labels in by_change.items()
    ]
    rest = len(sentences) - _SHOWN
    return sentences[:_SHOWN] + [f"There are {rest} more changes."] * (rest > 0)
