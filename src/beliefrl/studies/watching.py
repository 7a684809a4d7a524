"""The user's code and files behind a cell, and whether they have changed."""

import ast
import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from beliefrl.errors import UsageError
from beliefrl.ray_code_upload import files_under, source_files
from beliefrl.studies.cells import Cell


def file_facts(modules: Iterable[ModuleType], paths: Iterable[Path], base: Path) -> dict[str, str]:
    """A hash of each file. Those of Python files leave out comments and layout."""
    facts = {}
    for file in _files(modules, paths):
        with file.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256")
        if file.suffix == ".py":
            with suppress(SyntaxError, ValueError):
                digest = hashlib.sha256(ast.unparse(ast.parse(file.read_bytes())).encode())
        name = file.relative_to(base) if file.is_relative_to(base) else file
        facts[f"the file {name}"] = digest.hexdigest()[:8]
    return facts


def _files(modules: Iterable[ModuleType], paths: Iterable[Path]) -> list[Path]:
    return [*(x for module in modules for x in source_files(module)), *files_under(paths)]


class Watch:
    """Each job reads the files anew, so an edit while the study runs would mix two versions."""

    def __init__(self, base: Path) -> None:
        self._base = base
        self._facts: dict[tuple[Path, int], dict[str, str]] = {}

    def require_unchanged(self, cell: Cell) -> None:
        for file in _files(cell.modules, cell.files):
            if (stamp := (file, file.stat().st_mtime_ns)) not in self._facts:
                self._facts[stamp] = file_facts([], [file], self._base)
            for name, digest in self._facts[stamp].items():
                if cell.facts.get(name, digest) != digest:
                    raise UsageError(
                        f"{file} was edited while the study ran, so it has stopped. Undo that, or "
                        "give --redo-changed."
                    )
