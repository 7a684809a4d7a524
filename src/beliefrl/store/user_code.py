"""Finding the user's code behind a reference or an object, and hashing it."""

import ast
import hashlib
import io
import sys
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import gymnasium

from beliefrl.errors import UsageError
from beliefrl.importing import absolute_reference, module_of
from beliefrl.ray_code_upload import is_users, modules_named_in

WHOLE, _LOOSE = "the whole file", "its top-level code"


def modules_behind(code: Any) -> list[ModuleType]:
    """The user's own modules behind a reference or an object."""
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


def script_facts(objects: Iterable[Any]) -> dict[str, str]:
    """A hash of the objects' functions that come from the calling script or notebook."""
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


def hash_file(file: Path, by_name: bool = True) -> dict[str, str]:
    """Hashes of the file and, for Python, of each definition without comments and layout."""
    with file.open("rb") as content:
        hashes = {WHOLE: hashlib.file_digest(content, "sha256").hexdigest()}
    return hashes | (_definitions(file.read_bytes()) if file.suffix == ".py" and by_name else {})


@lru_cache(256)
def _definitions(source: bytes) -> dict[str, str]:
    texts = {_LOOSE: ""}
    try:
        for each in ast.walk(tree := ast.parse(source)):
            if isinstance(each, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(each):
                each.body = each.body[1:] or [ast.Pass()]
        for node in tree.body:
            for name in _names_defined(node):
                texts[name] = texts.get(name, "") + ast.unparse(node)
    except (SyntaxError, ValueError):
        return {}
    return {name: hashlib.sha256(text.encode()).hexdigest()[:8] for name, text in texts.items()}


def _names_defined(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Import | ast.ImportFrom) and node.names[0].name != "*":
        return [alias.asname or alias.name for alias in node.names]
    if isinstance(node, ast.Assign | ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        parts = [x for target in targets for x in getattr(target, "elts", [target])]
        return [part.id if isinstance(part, ast.Name) else _LOOSE for part in parts]
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    is_main = isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
    return [] if is_text or is_main else [_LOOSE]
