"""Running a study, and writing what it found."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax

from beliefrl.cluster import connected
from beliefrl.errors import UsageError
from beliefrl.jax_options import with_our_options
from beliefrl.machine import usable_cores
from beliefrl.reporting.comparing.page import write_comparison
from beliefrl.settings.files import read_toml
from beliefrl.settings.values import Count, read_value
from beliefrl.store.folder import Folder, PathLike
from beliefrl.store.outcomes import Results
from beliefrl.studies.checking import Checker
from beliefrl.studies.definition import read_definition
from beliefrl.studies.folder import StudyFolder
from beliefrl.studies.local import Processes
from beliefrl.studies.on_ray import RayTasks
from beliefrl.studies.scheduling import Executor, Schedule
from beliefrl.training.display import Display


@dataclass(frozen=True, kw_only=True)
class Study:
    """A study's folder and results. It can stand wherever a path can."""

    path: Path
    report: Path
    results: list[dict[str, Any]]
    """One for each finished run: its `env`, `method`, `seed`, `evaluation` and more."""
    failures: dict[str, str]
    """The reason, by the run's folder within the study's."""
    summary: str

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        files = self.report.with_suffix("")
        return f"{self.summary}\n\nReport: {self.report}\nFigures and tables: {files}".lstrip()


@with_our_options
def study(
    file: PathLike | Mapping[str, Any],
    *,
    out: PathLike,
    ray: str | None = None,
    jobs: int | None = None,
    cores: int = 1,
    batch: int | None = None,
    redo_changed: bool = False,
    progress: bool = True,
) -> Study:
    """Train and evaluate each method on each environment with each seed, and compare them.

    Called again, it does only what is missing. A run that fails does not stop the others.

    Args:
        file: A TOML file with the lists `methods`, `envs` and `seeds`, or the same as a dict.
        out: A new or empty folder, or that of this study.
        ray: `local`, or a Ray cluster's address. By default, processes on this machine.
        jobs: The most at once. By default, as many as fit the cores, or one for each GPU.
        cores: For each job.
        batch: Seeds of a compiled environment that train as one job, with `vmap`. By default 1 on
            a CPU, and an even share of the seeds on each GPU.
        redo_changed: If the file has changed, set aside the runs that this affects, and redo them.
        progress: Show progress on standard error.
    """
    jobs, batch = read_value("jobs", jobs, Count | None), read_value("batch", batch, Count | None)
    cores, ray = read_value("cores", cores, Count), read_value("ray", ray, str | None)
    (folder := StudyFolder(out)).require_usable()
    content, base, origin, stored = file, Path.cwd(), "", folder.stored()["cells"]
    if not isinstance(file, Mapping):
        path = Path(file).expanduser()
        content, base, origin = read_toml(path), path.resolve().parent, f"{path}: "
    try:
        definition = read_definition(content)  # type: ignore[arg-type]
        with contextlib.chdir(base):
            checked = Checker(definition, stored)
    except UsageError as error:
        raise UsageError(f"{origin}{error}") from error
    with _executor(ray, jobs, cores, folder) as (executor, gpus), Folder(folder.path).locked():
        news = folder.reconcile(checked.cells, list(definition.seeds), redo_changed)
        schedule = Schedule(definition, checked.cells, folder, base)
        batch = batch or (math.ceil(len(definition.seeds) / gpus) if gpus else 1)
        with Display(
            "Study", len(schedule.done), len(schedule.units), progress, "starting"
        ) as display:
            for line in [*(f"Warning: {text}" for text in checked.warnings), *news]:
                display.say(line)
            try:
                with closing(executor):
                    schedule.run(executor, batch, cores, display)
            except KeyboardInterrupt:
                display.say("Stopped. The same command goes on from here.")
                raise
        results = _gathered(schedule, checked)
        results.write(folder.results_file)
        summary = write_comparison(results, report := folder.path / "report.html")
    return Study(
        path=folder.path,
        report=report,
        results=[dataclasses.asdict(outcome) for outcome in results.outcomes],
        failures=results.failures,
        summary=summary,
    )


@contextmanager
def _executor(
    ray: str | None, jobs: int | None, cores: int, folder: StudyFolder
) -> Iterator[tuple[Executor, int]]:
    """Also gives the number of accelerators."""
    gpus = jax.local_device_count() * (jax.default_backend() != "cpu")
    if ray is None:
        slots = jobs or gpus or max(1, usable_cores() // cores)
        yield Processes(slots, cores, folder.log_file), gpus
        return
    with connected(ray) as library:
        largest = max(node["Resources"].get("CPU", 0) for node in library.nodes() if node["Alive"])
        if 0 < largest < cores:
            raise UsageError(
                f"No node of the cluster has {cores} cores. Lower cores to {largest:g}."
            )
        # Ray counts every card, even one that JAX has no plugin for.
        if ray != "local":
            gpus = int(library.cluster_resources().get("GPU", 0)) * bool(find_spec("jax_plugins"))
        yield RayTasks(library, jobs, cores, folder.path, gpus), gpus


def _gathered(schedule: Schedule, checked: Checker) -> Results:
    order = {cell: index for index, cell in enumerate(checked.cells)}
    units = [x for x in schedule.reported if x in schedule.done and x.cell.kind != "collect"]
    return Results(
        outcomes=[schedule.outcome(x) for x in sorted(units, key=lambda unit: order[unit.cell])],
        failures={unit.key: reason for unit, reason in schedule.failures.items()},
        scales=checked.scales,
        tuning=[
            {"env": cell.env, "method": cell.method, "candidates": cell.candidates}
            | schedule.choices[cell]
            for cell in checked.cells
            if cell in schedule.choices
        ],
    )
