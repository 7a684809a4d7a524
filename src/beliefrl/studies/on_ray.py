"""Running jobs as Ray tasks, on nodes that share no file system with this one."""

import dataclasses
import importlib.metadata
import os
import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle
import jax

from beliefrl.importing import describe_failure
from beliefrl.ray_code_upload import Parcel, mirrored, source_files, unzip, zipped
from beliefrl.store.files import FORMAT_VERSION, read_versioned, write_versioned, writing
from beliefrl.store.folder import Folder
from beliefrl.store.record import RUN_VERSION
from beliefrl.studies.cells import Unit
from beliefrl.studies.folder import OUTCOME
from beliefrl.studies.jobs import Failures, Job, perform, process_variables
from beliefrl.studies.local import Done

# A run is sent back this often, which bounds the work that a dead node loses.
SLICE_SECONDS = 600
_RETRIES = 3


class RayTasks:
    """Only the driver writes to the study's folder, so a retried task cannot double a run."""

    def __init__(self, ray: Any, most: int | None, cores: int, study: Path, gpus: int) -> None:
        self._ray, self._most, self._cores, self._study = ray, most, cores, study
        self._gpus, self._losses = gpus, Counter[Unit]()
        # Ray's own retries have no end for a task that runs out of memory.
        options = {"num_cpus": cores, "num_gpus": min(gpus, 1), "max_retries": 0}
        self._task = ray.remote(max_calls=1, **options)(_on_node)
        self._running: dict[Any, tuple[list[Unit], Job]] = {}

    @property
    def slots(self) -> int:
        """One more than fit, so that no node waits for us, and an autoscaler sees the demand."""
        fitting = self._gpus or int(self._ray.cluster_resources().get("CPU", 0)) // self._cores
        return self._most or fitting + 1

    def submit(self, units: list[Unit], job: Job) -> None:
        cell = units[0].cell
        sources = [self._study / unit.source.key for unit in units if unit.source]
        paths = [*cell.files, *sources, *map(Path, job.folders.values())]
        moved = [*paths, *(file for module in cell.modules for file in source_files(module))]
        settings = (tuple(map(str, moved)), self._cores, SLICE_SECONDS, _versions())
        parcel = Parcel.of(paths, cell.modules)
        self._running[self._task.remote(parcel, cloudpickle.dumps(job), *settings)] = (units, job)

    def finished(self, seconds: float) -> list[Done]:
        ready, _ = self._ray.wait(list(self._running), timeout=seconds)
        return [self._take(reference) for reference in ready]

    def close(self) -> None:
        for reference in self._running:
            self._ray.cancel(reference, force=True)

    def _take(self, reference: Any) -> Done:
        units, job = self._running.pop(reference)
        try:
            failures, archives = self._ray.get(reference)
        except self._ray.exceptions.RayError as error:
            self._losses.update(units)
            raised = isinstance(error, self._ray.exceptions.RayTaskError)
            if not raised and self._losses[units[0]] <= _RETRIES:
                return units, {}
            cause = describe_failure(error.cause if raised else error)
            return units, {unit.seed: f"Its Ray task failed: {cause}" for unit in units}
        for seed, archive in archives.items():
            _put_in_place(archive, Path(job.folders[seed]))
        return units, failures


def _put_in_place(archive: bytes, folder: Path) -> None:
    incoming, outgoing = (folder.with_name(f"{folder.name}.{x}") for x in ("incoming", "outgoing"))
    with writing(folder):
        shutil.rmtree(incoming, ignore_errors=True)
        shutil.rmtree(outgoing, ignore_errors=True)
        incoming.mkdir(parents=True)
        unzip(archive, incoming)
        with suppress(FileNotFoundError):
            folder.rename(outgoing)
        incoming.rename(folder)
        shutil.rmtree(outgoing, ignore_errors=True)


def _on_node(
    parcel: Parcel,
    pickled: bytes,
    moved: tuple[str, ...],
    cores: int,
    seconds: float,
    versions: str,
) -> tuple[Failures, dict[int, bytes]]:
    if _versions() != versions:
        raise RuntimeError(f"A node has {_versions()}, not {versions}. Install the same on all.")
    os.environ.update(process_variables(cores))
    with tempfile.TemporaryDirectory(prefix="beliefrl-") as scratch:
        mirror = Path(scratch).resolve()

        def here(value: Any) -> Any:
            return (
                f"{mirror}{value}" if isinstance(value, str) and value.startswith(moved) else value
            )

        def at_home(value: Any) -> Any:
            return value.replace(str(mirror), "") if isinstance(value, str) else value

        parcel.open(mirror)
        job: Job = cloudpickle.loads(pickled)
        (directory := mirrored(Path(job.directory), mirror)).mkdir(parents=True, exist_ok=True)
        job = dataclasses.replace(
            job,
            folders=_each(here, job.folders),
            arguments=_each(here, job.arguments),
            directory=str(directory),
        )
        folders = {seed: Path(folder) for seed, folder in job.folders.items()}
        _rewrite_records(folders, here)
        failures = perform(job, max_seconds=seconds)
        _rewrite_records(folders, at_home)
        return _each(at_home, failures), {seed: zipped([x], x) for seed, x in folders.items()}


def _rewrite_records(folders: dict[int, Path], change: Any) -> None:
    """Applies `change` to the runs' records, which name files by their paths."""
    for path in folders.values():
        folder = Folder(path)
        for file in filter(Path.exists, (folder.record_file, folder.sources_file, path / OUTCOME)):
            version = RUN_VERSION if file == folder.record_file else FORMAT_VERSION
            write_versioned(file, _each(change, read_versioned(file, version)), version)


def _each(change: Any, value: Any) -> Any:
    if type(value) is dict:
        return {key: _each(change, entry) for key, entry in value.items()}
    return (
        type(value)(_each(change, x) for x in value)
        if type(value) in (list, tuple)
        else change(value)
    )


def _versions() -> str:
    return f"beliefrl {importlib.metadata.version('beliefrl')} and JAX {jax.__version__}"
