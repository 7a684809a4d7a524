"""The folder that one training writes."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import filelock

from beliefrl.errors import UsageError
from beliefrl.evaluation.from_logs import LoggedEstimate
from beliefrl.evaluation.plateau import Plateau
from beliefrl.store.files import PARTIAL, MissingFile, load_facts
from beliefrl.store.record import Record
from beliefrl.store.sources import Sources

PathLike = str | os.PathLike[str]
_RECORD, _LOCK = "run.json", ".lock"
_ATTEMPTS = 20
LATEST = "latest evaluated"
"""Chooses the last agent that has an evaluation and examples."""
PLATEAU, ESTIMATE = "plateau", "estimate"
UNEVALUATED = "unevaluated"
"""A checkpoint's fact: the metrics of its last iteration, whose evaluation failed."""
Result = TypeVar("Result")


class Run:
    """A run on disk. It can stand wherever a path can."""

    def __init__(self, path: PathLike, env: Any = None) -> None:
        """`env` is a family that was built in Python, for `evaluate` and `resume` to use."""
        self.path, self.env = Path(path).expanduser(), env
        # Like `env`, where they were given as Python objects.
        self.teacher: Any = None
        self.labels: Any = None
        self.baseline: Any = None

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def frames(self) -> int:
        """The frames that the latest checkpoint had trained for."""
        folder = Folder(self)
        if (saved := folder.checkpoints()) or not folder.record_file.exists():
            return max(saved, default=0)
        return folder.read_record().adaptation.get("frames", 0)

    @property
    def finished(self) -> bool:
        """False if training was stopped before its end; `resume` then goes on."""
        folder, frames = Folder(self), self.frames
        record = folder.read_record()
        if record.adaptation or not frames:
            return bool(record.adaptation)
        end, file = record.settings["run.frames"], folder.checkpoint_file(frames)
        if record.settings.get("run.stop") == "plateau":
            end = Plateau(**load_facts(file).get(PLATEAU, {})).end(end)
        evaluated = folder.agent_file(frames).exists()
        return frames >= end and (evaluated or UNEVALUATED not in load_facts(file))

    @property
    def estimated_return(self) -> LoggedEstimate | None:
        """For a run with no simulator: the returns of its `agent` and of the `logger`, and the
        `lead`, each as (mean, low, high) at 90%. None where the logs cannot support that."""
        folder = Folder(self)
        if not folder.evaluated_agents():
            return None
        return logged_estimate(folder.read_shown_agent(load_facts))


def logged_estimate(facts: dict[str, Any]) -> LoggedEstimate | None:
    """The return that was estimated from logs, if an agent's facts have one."""
    return LoggedEstimate.of(facts[ESTIMATE]) if ESTIMATE in facts else None


def given_or_held(run: PathLike, name: str, given: Any) -> Any:
    """What the caller gave, such as the env, or else what a `Run` holds under that name."""
    return getattr(run, name) if given is None and isinstance(run, Run) else given


class Folder:
    """The layout of a run."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser()
        self.record_file = self.path / _RECORD
        self.sources_file = self.path / "sources.json"
        self.metrics_file = self.path / "metrics.csv"
        self.events_folder = self.path / "tensorboard"
        self.last_agent_file = self.path / "agents" / "last.safetensors"
        self.replay_folder = self.path / "replay"
        self.certificates_folder = self.path / "certificates"
        self.assessment_file = self.path / "assessment.json"
        self.calibration_file = self.path / "calibration.json"

    def estimate_file(self, policy_hash: str) -> Path:
        return self.path / "estimates" / f"{policy_hash[:16]}.safetensors"

    def checkpoint_file(self, frames: int) -> Path:
        return self.path / "checkpoints" / f"{frames:012d}.safetensors"

    def agent_file(self, frames: int) -> Path:
        return self.path / "agents" / f"{frames:012d}.safetensors"

    def step_log_file(self, frames: int) -> Path:
        return self.path / "steps" / f"{frames:012d}.safetensors"

    def step_logs(self) -> dict[int, Path]:
        """Each holds the steps since the one before, if `run.keep_log` is set."""
        return _numbered(self.path / "steps")

    def checkpoints(self) -> dict[int, Path]:
        """Whole training states by their frames, oldest first."""
        return _numbered(self.path / "checkpoints")

    def evaluated_agents(self) -> dict[int, Path]:
        return _numbered(self.path / "agents")

    def ranked_agents(self) -> list[Path]:
        """Best first; later wins ties. With no simulator, by the estimated lead's lower bound."""

        def score(path: Path) -> float:
            facts = load_facts(path)
            if estimate := logged_estimate(facts):
                return estimate.lead.low
            return (facts["evaluation"] or {}).get("trial_return", -math.inf)

        return sorted(self.evaluated_agents().values(), key=score)[::-1]

    def read_agent(self, checkpoint: str | int | None, read: Callable[[Path], Result]) -> Result:
        """`read` of the chosen agent's file. Training may remove it meanwhile, for a better one."""
        for _ in range(_ATTEMPTS):
            with suppress(MissingFile):
                return read(self._choose_agent(checkpoint))
        return read(self._choose_agent(checkpoint))

    def read_shown_agent(self, read: Callable[[Path], Result]) -> Result:
        """Reads the best agent if the run loads that by default, or else the latest evaluated."""
        is_best = self.read_record().default_agent == "best"
        return self.read_agent(None if is_best else LATEST, read)

    def choose_agent(self, checkpoint: str | int | None) -> Path:
        """`last`, `best`, the frames of an evaluation, or None for the run's own default."""
        return self.read_agent(checkpoint, lambda file: file)

    def _choose_agent(self, checkpoint: str | int | None) -> Path:
        kept = self.evaluated_agents()
        if is_default := checkpoint is None:
            default = self.read_record().default_agent
            checkpoint = default if kept else "last"
        choice = str(checkpoint)
        if choice == "last" and self.last_agent_file.exists():
            return self.last_agent_file
        if not kept:
            raise UsageError(
                f"{self.path} has no evaluated agent yet. Go on with: beliefrl resume {self.path}"
            )
        if choice in ("last", LATEST):
            return kept[max(kept)]
        if choice == "best":
            facts = load_facts(best := self.ranked_agents()[0])
            if not (is_default or ESTIMATE in facts or self.read_record().has_simulator):
                raise UsageError(
                    f"{self.path} had no simulator, so none of its agents is known to be best."
                )
            return best
        if not choice.isdecimal() or int(choice) not in kept:
            raise UsageError(
                f"{self.path} has no checkpoint {choice!r}. "
                f"Choose from: last, best, {', '.join(map(str, kept))}."
            )
        return kept[int(choice)]

    def read_record(self) -> Record:
        if not self.record_file.is_file():
            problem = f"has no {_RECORD}" if self.path.exists() else "does not exist"
            raise UsageError(
                f"{self.path} is not a run: it {problem}. Give the folder that `train` wrote to."
            )
        return Record.read(self.record_file)

    def read_sources(self) -> Sources:
        return Sources.read(self.sources_file)

    def require_free(self) -> None:
        """Refuse a place where a new run would overwrite or mix with anything."""
        if self.record_file.exists():
            with self.locked():
                raise UsageError(
                    f"{self.path} already holds a run. Choose another folder, or go on with: "
                    f"beliefrl resume {self.path}"
                )
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"{self.path} is a file. Choose a new or empty folder.")
        if self.path.exists() and not self._is_empty():
            raise UsageError(f"{self.path} is not empty. Choose a new or empty folder.")

    @contextmanager
    def created(self, record: Record, sources: Sources) -> Iterator[None]:
        """Start a new run here, and be its only writer."""
        with self.locked():
            if not self._is_empty():
                raise UsageError(f"Something else has just written to {self.path}. Choose another.")
            record.write(self.record_file)
            sources.write(self.sources_file)
            yield

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when its process dies, so it is never stale."""
        lock = filelock.FileLock(self.path / _LOCK, blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise UsageError(
                f"{self.path} is in use by another training. Wait for it, or choose another folder."
            ) from None
        except OSError as error:
            raise UsageError(f"Cannot write to {self.path}: {error.strerror}.") from error
        try:
            yield
        finally:
            lock.release()

    def _is_empty(self) -> bool:
        return {entry.name for entry in self.path.iterdir()} <= {_LOCK, _RECORD + PARTIAL}


def _numbered(folder: Path) -> dict[int, Path]:
    files = sorted(folder.glob("*.safetensors"))
    return {int(path.stem): path for path in files if path.stem.isdecimal()}
