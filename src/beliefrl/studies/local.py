"""Running jobs in processes on this machine. This module is also their program."""

import os
import pickle
import queue
import subprocess
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import cloudpickle

from beliefrl.importing import files_named_in, import_file
from beliefrl.processes import death_notice, start_process
from beliefrl.studies.cells import Unit
from beliefrl.studies.jobs import Failures, Job, perform, process_variables

# Compiled programs pile up in a process.
_JOBS_IN_A_LIFE, _SAVING_SECONDS = 16, 120
Done = tuple[list[Unit], Failures]


class _Process:
    """Takes jobs on standard input and answers on standard output, as every system allows."""

    def __init__(self, cores: int, log: Path) -> None:
        self.jobs = 0
        with log.open("ab") as output:
            streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": output}
            variables = os.environ | process_variables(cores)
            self.process: Any = start_process(__name__, (), variables, **streams)

    def perform(self, message: Any) -> Failures | None:
        """None if the process has died."""
        try:
            _send(self.process.stdin, message)
            return pickle.load(self.process.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            return None

    def close(self) -> int:
        with suppress(OSError):
            self.process.stdin.close()
        try:
            return self.process.wait(_SAVING_SECONDS)
        except BaseException:
            self.process.kill()
            raise


class Processes:
    def __init__(self, slots: int, cores: int, log: Path) -> None:
        self.slots, self._cores, self._log = slots, cores, log
        self._processes: dict[int, _Process] = {}
        self._busy: dict[int, list[Unit]] = {}
        self._answers: queue.SimpleQueue[tuple[int, Failures | None]] = queue.SimpleQueue()

    def submit(self, units: list[Unit], job: Job) -> None:
        slot, pickled = min(set(range(self.slots)) - self._busy.keys()), cloudpickle.dumps(job)
        if slot not in self._processes:
            self._processes[slot] = _Process(self._cores, self._log)
        self._busy[slot], each = units, self._processes[slot]
        message = (files_named_in(pickled), pickled, slot)
        threading.Thread(
            target=lambda: self._answers.put((slot, each.perform(message))), daemon=True
        ).start()

    def finished(self, seconds: float) -> list[Done]:
        with suppress(queue.Empty):
            answer = self._answers.get(timeout=seconds)
            return [self._take(*answer)]
        return []

    def close(self) -> None:
        """Runs that are under way save themselves first."""
        for each in self._processes.values():
            each.process.terminate()
        while self._processes:
            with suppress(subprocess.TimeoutExpired):
                self._processes.popitem()[1].close()

    def _take(self, slot: int, failures: Failures | None) -> Done:
        each, units = self._processes[slot], self._busy.pop(slot)
        if failures is None:
            notice = death_notice(self._processes.pop(slot).close())
            return units, {x.seed: f"{notice} See {self._log.name}." for x in units}
        each.jobs += 1
        if each.jobs == _JOBS_IN_A_LIFE:
            self._processes.pop(slot).close()
        return units, failures


def _send(pipe: IO[bytes], message: Any) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def serve(descriptor: int) -> None:
    jobs, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(descriptor, "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    while True:
        try:
            files, pickled, slot = pickle.load(jobs)
        except EOFError:
            return
        for file in files:
            import_file(file)
        _send(answers, perform(cloudpickle.loads(pickled), slot))
