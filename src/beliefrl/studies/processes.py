"""Running jobs in processes on this machine. This module is also their program."""

import os
import selectors
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle

from beliefrl.envs.host import worker
from beliefrl.importing import files_named_in, import_file
from beliefrl.studies.cells import Unit
from beliefrl.studies.jobs import Failures, Job, perform, process_variables

# Compiled programs pile up in a process.
_JOBS_IN_A_LIFE, _SAVING_SECONDS = 16, 120
Done = tuple[list[Unit], Failures]


class _Process:
    def __init__(self, cores: int, log: Path) -> None:
        self.channel, theirs = socket.socketpair()
        self.jobs = 0
        paths = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        with theirs, log.open("ab") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(os.getpid()), str(theirs.fileno())],
                env=os.environ | process_variables(cores) | paths,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def close(self) -> int:
        self.channel.close()
        try:
            return self.process.wait(_SAVING_SECONDS)
        except BaseException:
            self.process.kill()
            raise


class Processes:
    def __init__(self, slots: int, cores: int, log: Path) -> None:
        self.slots, self._cores, self._log = slots, cores, log
        self._processes: dict[int, _Process] = {}
        self._selector = selectors.DefaultSelector()

    def submit(self, units: list[Unit], job: Job) -> None:
        busy = {key.data[0] for key in self._selector.get_map().values()}
        slot, pickled = min(set(range(self.slots)) - busy), cloudpickle.dumps(job)
        if slot not in self._processes:
            self._processes[slot] = _Process(self._cores, self._log)
        channel = self._processes[slot].channel
        with suppress(ConnectionError):
            worker.send(channel, (files_named_in(pickled), pickled, slot))
        self._selector.register(channel, selectors.EVENT_READ, (slot, units))

    def finished(self, seconds: float) -> list[Done]:
        return [self._take(*key.data) for key, _ in self._selector.select(seconds)]

    def close(self) -> None:
        """Runs that are under way save themselves first."""
        for each in self._processes.values():
            each.process.terminate()
        while self._processes:
            with suppress(subprocess.TimeoutExpired):
                self._processes.popitem()[1].close()
        self._selector.close()

    def _take(self, slot: int, units: list[Unit]) -> Done:
        each = self._processes[slot]
        self._selector.unregister(each.channel)
        try:
            failures = worker.receive(each.channel)
        except (EOFError, ConnectionError):
            code = self._processes.pop(slot).close()
            how = f"of {signal.Signals(-code).name}" if code < 0 else f"with exit code {code}"
            return units, {x.seed: f"Its process died {how}. See {self._log.name}." for x in units}
        each.jobs += 1
        if each.jobs == _JOBS_IN_A_LIFE:
            self._processes.pop(slot).close()
        return units, failures


def _serve(parent: int, descriptor: int) -> None:
    worker.end_with(parent)
    channel = socket.socket(fileno=descriptor)
    channel.set_inheritable(False)
    while True:
        try:
            message: Any = worker.receive(channel)
        except (EOFError, ConnectionError):
            return
        files, pickled, slot = message
        for file in files:
            import_file(file)
        worker.send(channel, perform(cloudpickle.loads(pickled), slot))


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
