"""The work that one process does: finish some seeds of a cell, and evaluate them."""

import dataclasses
import os
import traceback
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax

from beliefrl.distillation.distill import distill
from beliefrl.envs.host.worker import register
from beliefrl.envs.registry import find_env
from beliefrl.errors import BeliefRLError
from beliefrl.importing import describe_failure
from beliefrl.settings.tree import override
from beliefrl.store.files import write_versioned
from beliefrl.store.folder import Folder, Run
from beliefrl.store.outcomes import Outcome, protocol_of
from beliefrl.studies.folder import OUTCOME
from beliefrl.training.starting import train_together
from beliefrl.workflows.certify import certify
from beliefrl.workflows.collect import collect
from beliefrl.workflows.evaluate import evaluate
from beliefrl.workflows.train import resume, train

LOGS = "logs.parquet"
Failures = dict[int, str]
"""The reason, by seed. A seed with no reason and no outcome has only been paused."""


@dataclass(frozen=True, kw_only=True)
class Job:
    kind: str
    folders: dict[int, str]
    """By seed."""
    arguments: dict[str, Any]
    evaluation: dict[str, Any]
    certification: dict[str, Any]
    names: dict[str, Any]
    """The names of its environment, method and teacher, for the outcome."""
    directory: str
    """Where relative paths start."""
    registered: dict[str, bytes]
    """The user's own Gymnasium environments."""


def process_variables(cores: int) -> dict[str, str]:
    """For the environment of a job's process. The number of threads decides a run's last bits."""
    threads = ("PJRT_NPROC", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
    return dict.fromkeys(threads, str(cores)) | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def perform(job: Job, slot: int = 0, max_seconds: float | None = None) -> Failures:
    """Runs a job on the device of its slot. Slots are assigned to devices round-robin."""
    os.chdir(job.directory)
    register(job.registered)
    device, failures = jax.local_devices()[slot % jax.local_device_count()], {}
    with jax.default_device(device):
        if len(job.folders) > 1:
            # One seed's failure stops them all, so each then goes on alone.
            with suppress(Exception):
                if not train_together(job.folders, **job.arguments, max_seconds=max_seconds):
                    return {}
        for seed, folder in job.folders.items():
            try:
                _finish(job, seed, Path(folder), str(device), max_seconds)
            except BeliefRLError as error:
                failures[seed] = str(error)
            except Exception as error:
                traceback.print_exc()
                failures[seed] = describe_failure(error)
    return failures


def _finish(job: Job, seed: int, path: Path, device: str, max_seconds: float | None) -> None:
    given, folder = job.arguments, Folder(path)
    if job.kind == "collect":
        if not (path / LOGS).exists():
            collect(**given, out=path / LOGS, seed=seed, progress=False)
        write_versioned(path / OUTCOME, {})
        return
    # The study names everything again, since it may have been moved.
    method = given.get("method")
    labels = given["labels"] if callable(given.get("labels")) else None
    quietly: Any = {"max_seconds": max_seconds, "progress": False}
    if not folder.record_file.exists():
        start: Any = distill if job.kind == "distill" else partial(train, calibrate=False)
        start(**given, out=path, seed=seed, **quietly)
    elif not Run(path).finished:
        sources: Any = {name: given.get(name) for name in ("data", "reward", "teacher")}
        sources["calibrate"] = False
        resume(path, env=_as_run(job, folder), method=method, labels=labels, **sources, **quietly)
    if not Run(path).finished:
        return
    env, record, claims = _as_run(job, folder), folder.read_record(), []
    evaluation = evaluate(path, env=env, method=method, **job.evaluation)
    if job.certification:
        certificate = certify(path, env=env, labels=labels, progress=False, **job.certification)
        claims = [dataclasses.asdict(claim) for claim in certificate.properties]
    outcome = Outcome.of(
        folder,
        record,
        dataclasses.asdict(dataclasses.replace(evaluation, by_task=None, worst_tasks=None)),
        protocol=protocol_of(record, job.evaluation["split"], job.evaluation["protocol"]),
        device=device,
        claims=claims,
        **job.names,
    )
    write_versioned(path / OUTCOME, dataclasses.asdict(outcome))


def _as_run(job: Job, folder: Folder) -> Any:
    """A name gets the run's settings when it is reopened, but an object is taken as it is."""
    env = job.arguments["env"]
    if isinstance(env, str):
        return env
    return override(find_env(env), folder.read_record().env_settings, "env.")
