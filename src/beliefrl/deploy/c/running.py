"""A C export as an agent in Python, so that exactly what will ship can be played."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from beliefrl.deploy.calls import AgentCalls
from beliefrl.envs.spaces import offsets
from beliefrl.errors import UsageError

SOURCES = ("controller.c", "controller.h")


def compiled(folder: Path) -> ctypes.CDLL:
    """Without the estimate."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        library = Path(scratch, "controller.so")
        compile_library(folder / SOURCES[0], library, "-DCONTROLLER_EVIDENCE=0")
        return ctypes.CDLL(str(library))


def compile_library(source: Path, library: Path, *flags: str) -> None:
    """With the compiler that CC names, and any CFLAGS."""
    command = [*_compiler(), "-shared", "-fPIC", *flags, "-o", str(library), str(source), "-lm"]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except OSError as error:
        raise UsageError(f"This needs a C compiler ({error}). Set CC.") from error
    except subprocess.CalledProcessError as error:
        raise UsageError(f"{source} does not compile: {error.stderr:.500}") from error


def describe_compiler() -> str:
    """The command and its version, since another may round differently."""
    said = subprocess.run([*_compiler(), "--version"], capture_output=True, text=True).stdout
    version = said.partition("\n")[0]
    return f"{shlex.join(_compiler())} ({version})"


def _compiler() -> list[str]:
    return shlex.split(f"{os.environ.get('CC', 'cc')} -O2 {os.environ.get('CFLAGS', '')}")


class CompiledAgent(AgentCalls):
    """`facts` are those of agent.json."""

    def __init__(self, library: ctypes.CDLL, facts: dict[str, Any]) -> None:
        spaces = facts["observation_space"], facts["action_space"]
        estimate = {"why_none": "It is compiled without one."}
        super().__init__(*spaces, {}, np.zeros(0), estimate, facts.get("job", {}))
        self._library, self._offsets = library, offsets(spaces[0])
        library.controller_state_size.restype = ctypes.c_ulong
        self._state = ctypes.create_string_buffer(library.controller_state_size())

    def new_task(self, task: Any = None) -> None:
        super().new_task(task)
        self._library.controller_new_task(self._state)

    def _act(self, deterministic: bool) -> None:
        self._call("act", self._vectors["observation"] + self._offsets, self._vectors["action"])

    def _observe(self) -> None:
        vectors = self._vectors
        reward, ends = ctypes.c_float(vectors["reward"][0]), int(vectors["episode_end"][0])
        self._call("executed", vectors["action"])
        self._call("observe", vectors["next_observation"] + self._offsets, reward, ends)

    def _call(self, name: str, *given: Any) -> None:
        arguments = [x.ctypes if isinstance(x, np.ndarray) else x for x in given]
        if error := getattr(self._library, f"controller_{name}")(self._state, *arguments):
            raise UsageError(f"controller_{name} returned the error {error}; see controller.h.")
