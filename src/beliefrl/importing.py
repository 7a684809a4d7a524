"""Finding the user's own objects from `file.py:name` and `module:name`."""

import hashlib
import importlib
import importlib.util
import json
import sys
import sysconfig
import traceback
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.metadata import distribution
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from beliefrl.errors import UsageError, unknown_name
from beliefrl.jax_options import callers_options

USER_MODULE = "_beliefrl_user_"


def absolute_reference(reference: str) -> str:
    """The same reference in a form that works from any working directory."""
    source, _, name = reference.rpartition(":")
    return f"{Path(source).expanduser().resolve()}:{name}" if source.endswith(".py") else reference


@callers_options()
def import_object(reference: str) -> Any:
    source, _, name = absolute_reference(reference).rpartition(":")
    if source.endswith(".py") and not Path(source).is_file():
        raise UsageError(f"Cannot import {reference}: there is no file {source}.")
    try:
        module = import_file(Path(source)) if source.endswith(".py") else import_module(source)
    except Exception as error:
        raise UsageError(f"Importing {source} failed: {describe_failure(error)}") from error
    if not hasattr(module, name):
        public = [other for other in vars(module) if not other.startswith("_")]
        raise unknown_name(f"name in {source}:", name, public)
    return getattr(module, name)


def describe_failure(error: BaseException) -> str:
    """An exception in one line, with the innermost place in the user's own code."""
    text = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    ours = str(Path(__file__).parent)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        in_library = frame.filename.startswith((ours, "<", sys.base_prefix, sys.prefix))
        if not in_library:
            return f"{text} ({frame.filename}, line {frame.lineno})"
    return text


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"This needs the {extra} extra ({error}). {how_to_add(extra)}") from error


def how_to_add(extra: str) -> str:
    """From where this copy was installed."""
    origin = json.loads(distribution("beliefrl").read_text("direct_url.json") or "{}")
    if "url" not in origin or "dir_info" in origin:
        return f"In beliefrl's folder, run: pip install '.[{extra}]'"
    url = origin["url"]
    if checkout := origin.get("vcs_info"):
        url = f"{checkout['vcs']}+{url}@{checkout['commit_id']}"
    return f"Run: pip install 'beliefrl[{extra}] @ {url}'"


def files_named_in(pickled: bytes) -> list[Path]:
    """The user's files that must be imported before `pickled` can be read in another process."""
    modules = [m for name, m in list(sys.modules.items()) if name.startswith(USER_MODULE)]
    return [Path(m.__file__) for m in modules if m.__file__ and m.__name__.encode() in pickled]


@callers_options()
def import_module(name: str) -> ModuleType:
    # Console scripts, unlike `python -m`, leave the working directory off the path.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def module_of(file: str) -> ModuleType | None:
    """Of a file that has been imported by its absolute path."""
    return sys.modules.get(_module_name(Path(file)))


def _module_name(path: Path) -> str:
    return f"{USER_MODULE}{hashlib.sha256(bytes(path)).hexdigest()[:12]}"


def import_file(path: Path, name: str | None = None) -> ModuleType:
    """Runs the file as it is now. Modules beside it win over the user's others of that name."""
    name = name or _module_name(path)
    spec = importlib.util.spec_from_file_location(name, path, loader=_Uncached(name, str(path)))
    assert spec is not None and spec.loader is not None
    sys.modules.pop(name, None)
    _SIBLINGS.move_to(path.parent)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def is_users_file(file: Any) -> bool:
    """Whether it is Python source that is neither installed nor ours."""
    return isinstance(file, str) and file.endswith(".py") and _is_users_place(file)


@cache
def _is_users_place(file: str) -> bool:
    places = [Path(sysconfig.get_path("stdlib")), Path(__file__).parent]
    installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return not installed and not any(Path(file).is_relative_to(place) for place in places)


class _Uncached(SourceFileLoader):
    """Python's cache of bytecode misses an edit that keeps a file's size and second."""

    source = b""

    def get_code(self, fullname: str) -> CodeType:
        self.source = self.get_data(self.path)
        return compile(self.source, self.path, "exec", dont_inherit=True)


class _Siblings:
    """Finds `import params` beside the file that was imported last, as for a script."""

    def __init__(self) -> None:
        self._folder = Path()

    def move_to(self, folder: Path) -> None:
        self._folder = folder
        if self not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
        PathFinder.invalidate_caches()
        loaded = {name: x for name, x in sys.modules.copy().items() if name != "__main__"}
        beside = {entry.name.removesuffix(".py") for entry in folder.iterdir()}
        own = {name: x for name, x in loaded.items() if name.partition(".")[0] in beside}
        own = {name: x for name, x in own.items() if is_users_file(getattr(x, "__file__", None))}
        # A module that stays would keep what it took from one that goes.
        if any(self._is_stale(name, module) for name, module in own.items()):
            for name, module in own.items():
                if self._is_stale(name, module) or isinstance(module.__loader__, _Uncached):
                    _set_aside(name, module)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        places = [x for x in path or [str(self._folder)] if Path(x).is_relative_to(self._folder)]
        beside = PathFinder.find_spec(name, places)
        if beside is None or not is_users_file(beside.origin):
            return None
        # A file named like an installed package must not hide that from us.
        usual = PathFinder.find_spec(name, path)
        if usual is not None and usual.origin and not is_users_file(usual.origin):
            return None
        beside.loader = _Uncached(name, str(beside.origin))
        return beside

    def _is_stale(self, name: str, module: ModuleType) -> bool:
        file, loader = Path(str(module.__file__)).resolve(), module.__loader__
        if isinstance(loader, _Uncached) and file.is_file() and file.read_bytes() != loader.source:
            return True
        beside = PathFinder.find_spec(name.partition(".")[0], [str(self._folder)])
        if beside is None or beside.origin is None:
            return False
        return not file.is_relative_to(Path(beside.origin).resolve().parent) or (
            "." not in name and file != Path(beside.origin).resolve()
        )


def _set_aside(name: str, module: ModuleType) -> None:
    """Under a name of its own, by which a pickle of what uses it still finds this very file."""
    del sys.modules[name]
    if not module.__package__:
        module.__name__ = _module_name(Path(str(module.__file__)).resolve())
        sys.modules[module.__name__] = module


_SIBLINGS = _Siblings()
