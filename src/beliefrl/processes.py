"""Starting a worker process, for an environment or for a study's jobs."""

import ctypes
import importlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

_PR_SET_PDEATHSIG = 1


def start_process(
    module: str, arguments: Sequence[int], variables: Mapping[str, str], **streams: Any
) -> subprocess.Popen:
    """A fresh interpreter: unlike multiprocessing, it never runs the user's script again.

    It calls `module.serve(its standard output's descriptor, *arguments)`. It has our import path,
    and a session of its own, so that Ctrl-C reaches only us.
    """
    path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-P", "-m", __name__, module, *map(str, (os.getpid(), *arguments))]
    return subprocess.Popen(command, env={**variables, **path}, start_new_session=True, **streams)


def death_notice(code: int) -> str:
    how = f"of signal {signal.Signals(-code).name}" if code < 0 else f"with exit code {code}"
    return f"Its process died {how}."


def _end_with(parent: int) -> None:
    """End this process when its parent ends, even while the user's code hangs."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        if os.name == "posix":
            while os.getppid() == parent:
                time.sleep(0.5)
        else:
            # Windows keeps a dead parent's number, and may put a launcher between us.
            importlib.import_module("psutil").Process(parent).wait()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    # What the user's code prints must not end up among the answers.
    _output = os.dup(1)
    os.dup2(2, 1)
    _end_with(int(sys.argv[2]))
    importlib.import_module(sys.argv[1]).serve(_output, *map(int, sys.argv[3:]))
