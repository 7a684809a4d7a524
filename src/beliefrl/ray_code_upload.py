"""Sending the user's code and files to a machine that shares no file system with this one."""

import ast
import io
import sys
import zipfile
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from beliefrl.importing import import_file
from beliefrl.projects import USER_MODULE, is_users_file


class Parcel(NamedTuple):
    """Files by their absolute paths, which the other side mirrors under a folder of its own."""

    archive: bytes
    import_roots: list[Path]
    named_files: dict[str, Path]
    """Modules that were imported from `file.py:name`, and that a pickle refers to."""

    @staticmethod
    def of(paths: Iterable[Path], modules: Iterable[ModuleType]) -> "Parcel":
        modules = list(modules)
        paths = [*paths, *(file for module in modules for file in source_files(module))]
        named = {x.__name__: _file(x) for x in modules if x.__name__.startswith(USER_MODULE)}
        return Parcel(zipped(paths, Path("/")), [*map(_import_root, modules)], named)

    def open(self, mirror: Path) -> None:
        unzip(self.archive, mirror)
        sys.path[:0] = [str(mirrored(root, mirror)) for root in self.import_roots]
        for name, file in self.named_files.items():
            import_file(mirrored(file, mirror), name)


def mirrored(path: Path, mirror: Path) -> Path:
    return mirror / path.relative_to(path.anchor)


def files_under(paths: Iterable[Path]) -> list[Path]:
    found = (file for path in paths for file in ([path] if path.is_file() else path.rglob("*")))
    return sorted({x for x in found if x.is_file() and "__pycache__" not in x.parts})


def zipped(paths: Iterable[Path], base: Path) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", strict_timestamps=False) as archive:
        for file in files_under(paths):
            archive.write(file, file.relative_to(base))
    return content.getvalue()


def unzip(content: bytes, folder: Path) -> None:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        archive.extractall(folder)


def is_users(module: ModuleType | None) -> bool:
    """Whether it is neither installed nor ours, so that another machine cannot have it."""
    return is_users_file(getattr(module, "__file__", None))


def modules_named_in(pickled: bytes) -> list[ModuleType]:
    named = [x for name, x in list(sys.modules.items()) if name.encode() in pickled]
    return [module for module in named if is_users(module) and module.__name__ != "__main__"]


def source_files(module: ModuleType) -> list[Path]:
    """Its file, and all beside it that it imports, even inside a function. Packages go whole."""
    root, package = _import_root(module), (module.__package__ or "").partition(".")[0]
    waiting, found = [_file(module), *(_sources(root, package) if package else ())], set()
    names = {package}
    while waiting:
        if (file := waiting.pop()) not in found:
            found.add(file)
            new = set(_imports(file.read_bytes())) - names
            waiting += [source for name in new for source in _sources(root, name)]
            names |= new
    return sorted(found)


def _sources(root: Path, name: str) -> list[Path]:
    if name == "beliefrl":
        return []
    single = root / f"{name}.py"
    return [single] if single.is_file() else list((root / name).rglob("*.py"))


@lru_cache(1024)
def _imports(source: bytes) -> list[str]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return []
    names = [alias.name for x in nodes if isinstance(x, ast.Import) for alias in x.names]
    names += [x.module for x in nodes if isinstance(x, ast.ImportFrom) and x.module and not x.level]
    return list({name.partition(".")[0] for name in names})


def _file(module: ModuleType) -> Path:
    return Path(module.__file__ or "").absolute()


def _import_root(module: ModuleType) -> Path:
    depth = len(module.__package__.split(".")) if module.__package__ else 0
    return _file(module).parents[depth]
