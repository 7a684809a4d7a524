"""Which of a study's runs can start, and what has come of the others."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

from beliefrl.envs.host.members import registrations
from beliefrl.store.files import DamagedFile, read_versioned, write_versioned
from beliefrl.store.folder import Folder
from beliefrl.store.outcomes import Outcome
from beliefrl.studies.cells import Cell, Unit
from beliefrl.studies.definition import Definition
from beliefrl.studies.folder import OUTCOME, StudyFolder
from beliefrl.studies.jobs import LOGS, Job
from beliefrl.studies.local import Done
from beliefrl.studies.watching import Watch
from beliefrl.training.display import Display


class Executor(Protocol):
    @property
    def slots(self) -> int:
        """How many jobs it takes at once."""

    def submit(self, units: list[Unit], job: Job) -> None: ...

    def finished(self, seconds: float) -> list[Done]:
        """The jobs that have finished, after waiting at most `seconds`."""

    def close(self) -> None: ...


class Schedule:
    """A unit is done once its folder has an outcome. Failures are forgotten, and so tried again."""

    def __init__(
        self, study: Definition, cells: list[Cell], folder: StudyFolder, base: Path
    ) -> None:
        self._study, self._folder, self._base = study, folder, base
        self._registered = registrations()
        files = {cell: folder.choice_file(cell) for cell in cells if cell.candidates}
        # A stored choice is final, or a retried candidate could change it after runs used it.
        self.choices = {cell: read_versioned(x) for cell, x in files.items() if x.exists()}
        self._tuning = {
            cell: [
                Unit(cell, seed, i)
                for i in range(len(cell.candidates))
                for seed in study.tuning_seeds
            ]
            for cell in files
            if cell not in self.choices
        }
        self.reported = [Unit(cell, seed) for seed in study.seeds for cell in cells]
        wanted = [*(unit for units in self._tuning.values() for unit in units), *self.reported]
        self.units = list(dict.fromkeys([*(x.source for x in wanted if x.source), *wanted]))
        self.done = {unit for unit in self.units if self._has_outcome(unit)}
        self.failures: dict[Unit, str] = {}
        self._running: list[list[Unit]] = []
        self._retried: set[Unit] = set()

    def run(self, executor: Executor, batch: int, cores: int, display: Display) -> None:
        changed, watch = True, Watch(self._base)
        while True:
            if changed or not self._running:
                self._settle(display)
                for units in self._ready(batch):
                    if len(self._running) >= executor.slots:
                        break
                    watch.require_unchanged(units[0].cell)
                    executor.submit(units, self._job(units, cores))
                    self._running.append(units)
            if not self._running:
                return
            self._show(display)
            changed = bool(finished := executor.finished(1.0))
            for units, failures in finished:
                self._running.remove(units)
                for unit in units:
                    self._note(unit, failures.get(unit.seed), display)

    def outcome(self, unit: Unit) -> Outcome:
        file = self._folder.path / unit.key / OUTCOME
        try:
            return Outcome(**read_versioned(file))
        except (TypeError, DamagedFile) as error:
            raise DamagedFile(f"{file} is damaged. Delete it, and it is measured again.") from error

    def _ready(self, batch: int) -> Iterator[list[Unit]]:
        taken = {*self.done, *self.failures, *(unit for units in self._running for unit in units)}
        groups: dict[tuple[Cell, int | None], list[Unit]] = {}
        for unit in self.units:
            chosen = (
                unit.candidate is not None or not unit.cell.candidates or unit.cell in self.choices
            )
            if unit in taken or not chosen or (unit.source and unit.source not in self.done):
                continue
            if batch == 1 or not unit.cell.batches:
                yield [unit]
            else:
                groups.setdefault((unit.cell, unit.candidate), []).append(unit)
        for units in groups.values():
            size = math.ceil(len(units) / math.ceil(len(units) / batch))
            yield from (units[start : start + size] for start in range(0, len(units), size))

    def _settle(self, display: Display) -> None:
        """Make the choices that are due, and give up on what can no longer start."""
        while True:
            before = len(self.failures)
            for cell, units in list(self._tuning.items()):
                if all(unit in self.done or unit in self.failures for unit in units):
                    self._choose(cell, self._tuning.pop(cell), display)
            for unit in self.units:
                if unit.source in self.failures and unit not in self.done:
                    assert unit.source is not None
                    self.failures.setdefault(unit, f"It needs {unit.source.key}, which failed.")
            if len(self.failures) == before:
                return

    def _choose(self, cell: Cell, units: list[Unit], display: Display) -> None:
        """Chooses the candidate with the best mean return, of those that failed on no seed."""
        returns: list[Any] = []
        for index in range(len(cell.candidates)):
            own = [unit for unit in units if unit.candidate == index]
            whole = self.done.issuperset(own)
            returns.append(
                fmean(self.outcome(x).evaluation["trial_return"] for x in own) if whole else None
            )
        if all(mean is None for mean in returns):
            lost = [unit for unit in self.reported if unit.cell is cell]
            self.failures |= dict.fromkeys(lost, "Every candidate of the search failed.")
            return
        best = returns.index(max(mean for mean in returns if mean is not None))
        self.choices[cell] = {"chosen": best, "returns": returns}
        write_versioned(self._folder.choice_file(cell), self.choices[cell])
        # Those failures are a finding of the search, and its table shows them.
        self.done.update(unit for unit in units if self.failures.pop(unit, None))
        display.say(f"Chose for {cell.label}: {cell.candidates[best]}")

    def _job(self, units: list[Unit], cores: int) -> Job:
        (cell, _, candidate), root = units[0], self._folder.path
        arguments, evaluation = dict(cell.arguments), cell.evaluation
        if candidate is not None and self._study.search is not None:
            evaluation = evaluation | {"split": self._study.search.split}
        elif cell.candidates:
            candidate = self.choices[cell]["chosen"]
        searched = {} if candidate is None else cell.candidates[candidate]
        count = cores if cores > 1 and os.name == "posix" else 0
        workers = {} if "run.ray" in arguments["config"] else {"run.workers": count}
        arguments["config"] = workers | arguments["config"] | searched
        names: dict[str, Any] = {"env": cell.env, "method": cell.method}
        names["inputs"] = cell.facts
        if (source := units[0].source) is not None and cell.kind == "distill":
            arguments["teacher"], names["teacher"] = str(root / source.key), source.cell.method
        elif source is not None:
            arguments["data"] = str(root / source.key / LOGS)
        return Job(
            kind=cell.kind,
            folders={unit.seed: str(root / unit.key) for unit in units},
            arguments=arguments,
            evaluation=evaluation,
            certification=cell.certification,
            names=names,
            directory=str(self._base),
            registered=self._registered,
        )

    def _note(self, unit: Unit, failure: str | None, display: Display) -> None:
        title = f"{unit.cell.label}, seed {unit.seed}"
        title += f", candidate {unit.candidate}" * (unit.candidate is not None)
        if self._has_outcome(unit):
            self.done.add(unit)
            result = "done"
            if unit.cell.kind != "collect":
                result = f"return {self.outcome(unit).evaluation['trial_return']:.5g}"
            display.tell(f"[{len(self.done)}/{len(self.units)}] {title}: {result}")
        elif failure is not None and unit.candidate is not None and unit not in self._retried:
            # Its failure would rule the candidate out for good, and may only have been a kill.
            self._retried.add(unit)
            display.say(f"Trying once more: {title}: {failure}")
        elif failure is not None:
            self.failures[unit] = failure
            display.say(f"Failed: {title}: {failure}")

    def _show(self, display: Display) -> None:
        running = [unit for units in self._running for unit in units]
        saved = (max(Folder(self._folder.path / x.key).checkpoints(), default=0) for x in running)
        under_way = sum(
            min(1, frames / x.cell.frames) for frames, x in zip(saved, running, strict=True)
        )
        display.advance(len(self.done) + len(self.failures) + under_way)
        failed = f", {len(self.failures)} failed" * bool(self.failures)
        display.describe(
            f"{len(self.done)} of {len(self.units)} done, {len(running)} running{failed}"
        )

    def _has_outcome(self, unit: Unit) -> bool:
        return (self._folder.path / unit.key / OUTCOME).exists()
