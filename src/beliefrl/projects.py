"""Importing the user's files so that each folder gets its own `import params`.

Python has one module for each name. Here the first to take a name keeps it, and another project's
module of that name stands in for it only while one of that project's import statements runs.
"""

import builtins
import hashlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

USER_MODULE = "_beliefrl_user_"
_projects: dict[Path, "Project"] = {}


def unique_name(path: Path) -> str:
    return f"{USER_MODULE}{hashlib.sha256(bytes(path)).hexdigest()[:12]}"


def is_users_file(file: Any) -> bool:
    """Whether it is Python source that is neither installed nor ours."""
    return isinstance(file, str) and file.endswith(".py") and _is_users_place(file)


class Project:
    """The files of one folder, and the user's modules that they import."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._paths = folder, set[str]()
        """The second has what importing its files has added to `sys.path`."""
        self._packages: dict[str, dict[str, ModuleType] | None] = {}
        """The modules under each top-level name; None for one that is not the user's."""
        self._importing: set[str] = set()
        self._builtins = vars(builtins) | {"__import__": self._import}

    @staticmethod
    def of(folder: Path) -> "Project":
        return _projects.get(folder) or _projects.setdefault(folder, Project(folder))

    @property
    def files(self) -> list[Path]:
        """The files of the modules that it has imported so far."""
        files = (getattr(module, "__file__", None) for module in self._modules().values())
        return sorted({Path(file) for file in files if file and is_users_file(file)})

    def run(self, path: Path, name: str) -> ModuleType:
        if any(map(_was_edited, (modules := self._modules()).values())):
            # All go, since one that stayed would keep what it took from the edited one.
            for key, module in modules.items():
                if sys.modules.get(key) is module and isinstance(module.__loader__, _Loader):
                    del sys.modules[key]
            self._packages.clear()
        PathFinder.invalidate_caches()
        loader, before = _Loader(name, str(path), self._builtins), set(sys.path)
        sys.path += [str(self._folder)] * (str(self._folder) not in sys.path)
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec is not None
        sys.modules.pop(name, None)
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
        self._paths |= set(sys.path) - before
        # A worker is given this order, and does not know which project added what.
        sys.path.sort(key=self._is_anothers)
        return module

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Makes this a finder, which is in place only during its own imports."""
        if self._packages.get(name.partition(".")[0]) is None:
            return None
        spec = self._locate(name) if path is None else PathFinder.find_spec(name, path)
        if spec is not None and is_users_file(spec.origin):
            spec.loader = _Loader(name, str(spec.origin), self._builtins)
        return spec

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        top = (globals.get("__package__") or "" if level else name).partition(".")[0]
        if top not in self._packages:
            self._packages[top] = self._adopted(top)
        if self._packages[top] is None:
            return builtins.__import__(name, globals, locals, fromlist, level)
        with self._in_place(top):
            return builtins.__import__(name, globals, locals, fromlist, level)

    def _adopted(self, top: str) -> dict[str, ModuleType] | None:
        """Modules that are already there are shared, if they come from the same place."""
        if top in ("", "__main__", *sys.stdlib_module_names) or not (spec := self._locate(top)):
            return None
        usual = getattr(sys.modules.get(top), "__spec__", None) or PathFinder.find_spec(top)
        # A file that is named like an installed package must not hide that.
        if not all(_is_users_place(_place(x)) for x in (spec, usual or spec)):
            return None
        present = _under(top)
        same = top in present and _place(present[top].__spec__) == _place(spec)
        return present if same and not any(map(_was_edited, present.values())) else {}

    def _locate(self, top: str) -> ModuleSpec | None:
        own = [str(self._folder), *(x for x in sys.path if not self._is_anothers(x))]
        spec = PathFinder.find_spec(top, own) or PathFinder.find_spec(top)
        if spec is not None and spec.origin is None:
            # A folder with no __init__.py would otherwise follow sys.path into other projects.
            places = [x for x in (str(Path(x, top)) for x in own) if Path(x).is_dir()]
            spec.submodule_search_locations = list(dict.fromkeys(places)) or None
        return spec

    @contextmanager
    def _in_place(self, top: str) -> Iterator[None]:
        own: Any = self._packages[top]
        # Inside another import of the same package, its modules are in place already.
        nested = top in self._importing
        others = {} if nested or sys.modules.get(top) is own.get(top) else _under(top)
        outer, self._importing = self._importing, self._importing | {top}
        for name in others:
            del sys.modules[name]
        sys.modules.update(own)
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            self._importing = outer
            own.update(_under(top))
            if others:
                self._set_aside(own)
                sys.modules.update(others)

    def _set_aside(self, modules: dict[str, ModuleType]) -> None:
        for name, module in modules.items():
            sys.modules.pop(name, None)
            if not module.__package__ and module.__file__:
                # By this name a pickle that refers to it still finds this very file.
                module.__name__ = unique_name(Path(module.__file__))
                sys.modules[module.__name__] = module

    def _modules(self) -> dict[str, ModuleType]:
        return {k: x for package in self._packages.values() for k, x in (package or {}).items()}

    def _is_anothers(self, entry: str) -> bool:
        return entry not in self._paths and any(entry in x._paths for x in _projects.values())


class _Loader(SourceFileLoader):
    """Reads the source, since Python's bytecode misses an edit that keeps size and second."""

    def __init__(self, name: str, path: str, own_builtins: dict[str, Any]) -> None:
        super().__init__(name, path)
        self._builtins, self.source = own_builtins, b""

    def get_code(self, fullname: str | None) -> CodeType:
        self.source = self.get_data(self.path)
        return compile(self.source, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._builtins
        super().exec_module(module)


def _under(top: str) -> dict[str, ModuleType]:
    if top not in sys.modules:
        return {}
    names = [top]
    if hasattr(sys.modules[top], "__path__"):
        names += [name for name in list(sys.modules) if name.startswith(f"{top}.")]
    return {name: sys.modules[name] for name in names}


def _place(spec: ModuleSpec | None) -> str:
    places = [spec.origin] if spec and spec.origin else spec and spec.submodule_search_locations
    return str(Path(next(iter(places or [sys.prefix]))).resolve())


@cache
def _is_users_place(place: str) -> bool:
    others = [Path(sysconfig.get_path("stdlib")), Path(__file__).parent]
    installed = {"site-packages", "dist-packages"} & set(Path(place).parts)
    return not installed and not any(Path(place).is_relative_to(other) for other in others)


def _was_edited(module: ModuleType) -> bool:
    if isinstance(loader := getattr(module, "__loader__", None), _Loader):
        with suppress(OSError):
            return Path(loader.path).read_bytes() != loader.source
    return False
