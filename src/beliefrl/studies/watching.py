"""The user's code and files behind a cell, and whether they have changed."""

import ast
import hashlib
import io
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import gymnasium

from beliefrl.errors import UsageError
from beliefrl.importing import absolute_reference, module_of
from beliefrl.shipping import files_under, is_users, modules_named_in, source_files
from beliefrl.studies.cells import Cell


def modules_behind(code: Any) -> list[ModuleType]:
    """The user's own, behind a reference or an object."""
    if isinstance(code, str):
        registered = gymnasium.registry.get(code.rpartition(":")[2]) if code[:4] == "gym:" else None
        source = absolute_reference(code.removeprefix("gym:")).rpartition(":")[0]
        module = module_of(source) if source.endswith(".py") else sys.modules.get(source)
        own = [module] if module and is_users(module) else []
        return own + (modules_behind(registered.entry_point) if registered else [])
    try:
        return modules_named_in(cloudpickle.dumps(code))
    except Exception as error:
        raise UsageError(f"It cannot be sent to a process ({error}). Use file.py:name.") from error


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


def script_facts(objects: Iterable[Any]) -> dict[str, str]:
    """A hash of the functions in them that come from the calling script or notebook."""
    found = set()

    class Noting(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, FunctionType) and value.__module__ == "__main__":
                found.add(_instructions(value.__code__))
            return super().reducer_override(value)

    Noting(io.BytesIO()).dump(list(objects))
    digest = hashlib.sha256("".join(sorted(found)).encode()).hexdigest()[:8]
    return {"the script's code": digest} if found else {}


def _instructions(value: Any) -> str:
    if isinstance(value, CodeType):
        return repr((value.co_code, value.co_names, [*map(_instructions, value.co_consts)]))
    return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)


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
