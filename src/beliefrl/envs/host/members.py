"""A simulator in a worker process or in this one, behind the same calls."""

import mmap
import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
from jaxtyping import Int
from threadpoolctl import ThreadpoolController

from beliefrl.envs.host import worker
from beliefrl.envs.host.batched import simulator_for
from beliefrl.envs.host.contents import generators, restored
from beliefrl.envs.host.conventions import globals_restored
from beliefrl.envs.host.family import TaskFamily
from beliefrl.envs.host.simulator import NO_TRIAL
from beliefrl.importing import files_named_in
from beliefrl.jax_options import callers_options
from beliefrl.processes import death_notice, start_process

_START_SECONDS, _LOOKS = 120, 8
Call = Callable[..., Any]
"""A function whose first argument is a Simulator."""


class _Watch:
    """Tells a hang from slow progress, if it is asked several times within the timeout."""

    def __init__(self, whereabouts: Int[np.ndarray, "2"], timeout: float) -> None:
        self._whereabouts, self._timeout = whereabouts, timeout
        self.message = f"It hung for over {timeout:g} s. If it is only slow, raise run.env_timeout."
        self.restart()

    def restart(self) -> None:
        self._seen, self._asked, self._still = self._whereabouts.tolist(), time.monotonic(), 0.0

    def hung(self) -> bool:
        if self._seen != self._whereabouts.tolist():
            self.restart()
        # A long gap between two looks means that we were suspended too, as by Ctrl-Z.
        self._still += min(time.monotonic() - self._asked, self._timeout / 2)
        self._asked = time.monotonic()
        return self._still > self._timeout


class InProcess:
    def __init__(self, family: TaskFamily, timeout: float) -> None:
        self.whereabouts = np.array([NO_TRIAL, 0], np.int64)
        self._simulator, self._timeout = simulator_for(family, self.whereabouts), timeout
        self._watch = _Watch(self.whereabouts, timeout)
        self._busy, self._users_generators = False, generators(family)

    def submit(self, function: Call, *arguments: Any) -> None:
        self._watch.restart()
        self._busy = True
        with callers_options():
            self._outcome = worker.attempt(function, self._simulator, *arguments)
        self._busy = False

    def result(self) -> tuple[str, Any]:
        return self._outcome

    def close(self) -> None:
        self._simulator.close()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Watch for a hang, and give the user's global generators back as they were."""
        interval = self._timeout / _LOOKS
        # Another owner of the alarm, or another thread, means going without the watch.
        watched = (
            hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()
        )
        watched = watched and signal.getitimer(signal.ITIMER_REAL)[0] == 0

        def look(number: int, frame: Any) -> None:
            if self._busy and self._watch.hung():
                self._busy = False
                raise TimeoutError(self._watch.message)

        if watched:
            handler = signal.signal(signal.SIGALRM, look)
            signal.setitimer(signal.ITIMER_REAL, interval, interval)
        try:
            # One thread, as in a worker: BLAS may round otherwise with more.
            one_thread = _thread_pools().limit(limits=1, user_api="blas")
            with one_thread, globals_restored(), restored(self._users_generators):
                yield
        finally:
            if watched:
                signal.setitimer(signal.ITIMER_REAL, 0)
                signal.signal(signal.SIGALRM, handler)


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


class InWorker:
    """A simulator in a worker process, which is watched for hangs and crashes."""

    def __init__(self, shipment: bytes, timeout: float) -> None:
        self._timeout = timeout
        self._channel, theirs = socket.socketpair()
        self._stack = tempfile.TemporaryFile()  # noqa: SIM115
        single = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
        with theirs, tempfile.TemporaryFile() as shared:
            shared.write(np.array([NO_TRIAL, 0], np.int64).tobytes())
            shared.flush()
            self.whereabouts = np.frombuffer(mmap.mmap(shared.fileno(), 16), np.int64)
            descriptors = (theirs.fileno(), shared.fileno(), self._stack.fileno())
            self._process = start_process(
                worker.__name__,
                descriptors,
                single | os.environ | {"JAX_PLATFORMS": "cpu"},
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=descriptors,
            )
        self._channel.settimeout(max(timeout, _START_SECONDS))
        self._loading = (files_named_in(shipment), shipment)

    def keep_to(self, core: int) -> None:
        """Otherwise workers often wake on the caller's core, and wait there for each other."""
        with suppress(OSError):
            os.sched_setaffinity(self._process.pid, {core})
            os.sched_setscheduler(self._process.pid, os.SCHED_BATCH, os.sched_param(0))

    def load(self) -> tuple[str, Any]:
        with suppress(OSError):
            worker.send(self._channel, self._loading)
        self._channel.settimeout(self._timeout / _LOOKS)
        return self.result(max(self._timeout, _START_SECONDS))

    def submit(self, function: Call, *arguments: Any) -> None:
        with suppress(ConnectionError):
            worker.send(self._channel, (function, arguments))

    def result(self, timeout: float | None = None) -> tuple[str, Any]:
        watch = _Watch(self.whereabouts, timeout or self._timeout)
        while True:
            try:
                return worker.receive(self._channel)
            except (EOFError, ConnectionError):
                break
            except TimeoutError:
                if self._process.poll() is not None:
                    break
                if watch.hung():
                    self._process.send_signal(signal.SIGUSR1)
                    time.sleep(0.2)
                    return "failed", watch.message + self._stack_text()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        return "failed", death_notice(self._process.returncode or 0) + self._stack_text()

    def close(self) -> None:
        self._channel.close()
        self._stack.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        # The whole group, for any processes that the environment started.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _stack_text(self) -> str:
        self._stack.seek(0)
        lines = self._stack.read().decode(errors="replace").splitlines()
        ours = (str(Path(__file__).parent), "<frozen", "Extension modules")
        return "".join(f"\n{line}" for line in lines if line and not any(x in line for x in ours))


def registrations() -> dict[str, bytes]:
    """The environments that others than Gymnasium have registered with it."""
    registered = {}
    for name, entry in gymnasium.registry.items():
        if not str(entry.entry_point).startswith("gymnasium."):
            with suppress(Exception):
                registered[name] = cloudpickle.dumps(entry)
    return registered


def pack(family: TaskFamily) -> bytes | None:
    """The family and the registrations; None if it cannot be pickled."""
    try:
        return cloudpickle.dumps((family, registrations()))
    except Exception:
        return None
