"""One running instance of an FMU for co-simulation, of FMI 2 or 3, through FMPy."""

import ctypes
import tempfile
from collections.abc import Callable
from contextlib import chdir, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from beliefrl.errors import UsageError
from beliefrl.importing import describe_failure, import_extra

_ACCESSORS = {"Enumeration": ("Integer", "Int64")}
_NOT_NUMBERS = ("String", "Binary", "Clock")


class Archive:
    """An unpacked FMU, whose folder lasts as long as this does."""

    def __init__(self, path: Path) -> None:
        fmpy = import_extra("fmpy", "fmu")
        self._folder = tempfile.TemporaryDirectory(prefix="beliefrl-", ignore_cleanup_errors=True)
        try:
            self.folder = fmpy.extract(path, self._folder.name)
            self.description = fmpy.read_model_description(self.folder, validate=False)
        except Exception as error:
            raise UsageError(f"Cannot read {path} as an FMU: {describe_failure(error)}") from error
        if self.description.coSimulation is None or self.description.fmiVersion == "1.0":
            raise UsageError(f"Export {path.name} for co-simulation, as FMI 2 or 3.")
        if fmpy.platform not in (platforms := fmpy.supported_platforms(path)):
            remedy = f"Run: fmpy compile {path}" if "c-code" in platforms else "Export it here."
            raise UsageError(f"{path.name} has no binary for {fmpy.platform}. {remedy}")
        self.variables = {
            x.name: x
            for x in self.description.modelVariables
            if x.type not in _NOT_NUMBERS and not x.dimensions
        }

    @staticmethod
    def of(path: Path) -> "Archive":
        """Shared with other callers, until the file changes."""
        if not path.is_file():
            raise UsageError(f"There is no FMU at {path}.")
        return _shared(path, path.stat().st_mtime_ns)


@lru_cache(4)
def _shared(path: Path, version: int) -> Archive:
    return Archive(path)


class Model:
    def __init__(self, path: Path) -> None:
        self._archive = Archive.of(path)
        if self._archive.description.coSimulation.canBeInstantiatedOnlyOncePerProcess:
            # A copy of its library has global variables of its own.
            self._archive = Archive(path)
        self._is_third = self._archive.description.fmiVersion.startswith("3")
        self._instance: Any = None
        self._steps = 0

    def start(self, values: dict[str, Any]) -> None:
        """A new instance, since many FMUs do not reset fully."""
        from fmpy import instantiate_fmu

        self.close()
        archive, self._steps = self._archive, 0
        # FMPy enters the library's folder, and stays there if it cannot load the library.
        with chdir("."):
            self._instance = instantiate_fmu(archive.folder, archive.description, "CoSimulation")
        if not self._is_third:
            self._instance.setupExperiment(startTime=0.0)
        self.write({k: x for k, x in values.items() if archive.variables[k].causality != "input"})
        self._instance.enterInitializationMode()
        self.write({k: x for k, x in values.items() if archive.variables[k].causality == "input"})
        self._instance.exitInitializationMode()

    def advance(self, seconds: float) -> bool:
        """Returns whether the model has ended its simulation."""
        time, self._steps = self._steps * seconds, self._steps + 1
        if self._is_third:
            return bool(self._instance.doStep(time, seconds)[1])
        try:
            self._instance.doStep(time, seconds)
        except Exception as error:
            if not self._has_ended(error):
                raise
            return True
        return False

    def write(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            is_real = self._archive.variables[name].type.startswith(("Real", "Float"))
            self._accessor("set", name)([float(value) if is_real else round(value)])

    def read(self, names: list[str]) -> dict[str, float]:
        return {name: float(self._accessor("get", name)()[0]) for name in names}

    def close(self) -> None:
        if self._instance is not None:
            instance, self._instance = self._instance, None
            # Keeps the library loaded, which saves most of the next start.
            self._library = ctypes.CDLL(instance.dll._name)
            instance.freeInstance()

    def _has_ended(self, error: Exception) -> bool:
        """An FMI 2 model ends its simulation by discarding a step, and says so if it is asked."""
        from fmpy import fmi1, fmi2

        with suppress(fmi1.FMICallException):
            discarded = getattr(error, "status", None) == fmi2.fmi2Discard
            return discarded and self._instance.getBooleanStatus(fmi2.fmi2Terminated)
        return False

    def _accessor(self, verb: str, name: str) -> Callable[..., Any]:
        variable = self._archive.variables[name]
        kind = _ACCESSORS.get(variable.type, (variable.type,) * 2)[self._is_third]
        call = getattr(self._instance, verb + kind)
        return lambda *values: call([variable.valueReference], *values)
