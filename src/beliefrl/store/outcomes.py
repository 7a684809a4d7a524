"""What comparing runs needs of each: a small record, and the file that holds a study's."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from beliefrl.envs.registry import default_env_settings
from beliefrl.store.files import (
    FORMAT_VERSION,
    DamagedFile,
    load_facts,
    read_versioned,
    write_atomically,
)
from beliefrl.store.folder import Folder
from beliefrl.store.metrics import read_columns
from beliefrl.store.record import Record, default_settings

RESULTS = "results.json"
HOUSEKEEPING = ("run.workers", "run.ray", "run.wandb", "run.env_timeout", "run.checkpoint_seconds")
"""Settings that change no result."""


@dataclass(frozen=True, kw_only=True)
class Outcome:
    env: str
    method: str
    seed: int
    frames: int
    seconds: float
    evaluation: dict[str, Any]
    """As `beliefrl evaluate --json` prints it."""
    training_return: float | None
    """The mean over all frames of training, with exploration noise."""
    curve: list[list[float]]
    """(frames, return) of each periodic evaluation."""
    protocol: dict[str, Any]
    """Returns can be compared only where this is the same."""
    settings: str
    """A hash of the settings, and in a study of the code and the data too."""
    device: str = ""
    teacher: str | None = None
    claims: list[dict[str, Any]] = field(default_factory=list)
    """The claims of a distilled controller's certificate."""
    made_of: str = ""
    """Its memory, and the classes of the user's own parts."""

    @staticmethod
    def of(
        folder: Folder,
        record: Record,
        evaluation: dict[str, Any],
        inputs: dict[str, Any] | None = None,
        **known: Any,
    ) -> "Outcome":
        """`inputs` is all that decided the run, where more is known than its settings."""
        metrics = read_columns(folder.metrics_file)
        frames, returns = metrics["frames"], metrics.get("eval/return", np.zeros(0))
        trained = np.ma.masked_invalid(metrics.get("train/return", frames * np.nan))
        mean = np.ma.average(trained, weights=np.diff(frames, prepend=0))
        facts = load_facts(folder.last_agent_file)
        asked = inputs or [Path(record.method).name, result_settings(record)]
        described = json.dumps(asked, sort_keys=True)
        return Outcome(
            seed=record.seed,
            frames=facts["frames"],
            seconds=round(facts["seconds"], 1),
            evaluation={name: x for name, x in evaluation.items() if x is not None},
            training_return=float(mean) if trained.count() else None,
            curve=[[frames[row], returns[row]] for row in np.flatnonzero(np.isfinite(returns))],
            settings=hashlib.sha256(described.encode()).hexdigest()[:12],
            made_of=_made_of(record),
            **known,
        )


def _made_of(record: Record) -> str:
    cell = record.settings.get("encoder.cell", "")
    # Beside a memory of the user's own, the setting stays at gru and is unused.
    shown = [] if record.parts and cell == "gru" else [cell]
    return ", ".join(filter(None, [*shown, *record.parts.values()]))


@dataclass(frozen=True, kw_only=True)
class Results:
    outcomes: list[Outcome]
    failures: dict[str, str] = field(default_factory=dict)
    """The reason, by the run's folder in the study."""
    scales: dict[str, list[float]] = field(default_factory=dict)
    """The returns that score 0 and 1, where the study gives them."""
    tuning: list[dict[str, Any]] = field(default_factory=list)

    def write(self, path: Path) -> None:
        content = {"format_version": FORMAT_VERSION} | dataclasses.asdict(self)
        text = json.dumps(content).replace('{"env": ', '\n{"env": ')
        write_atomically(path, f"{text}\n".encode())

    @staticmethod
    def read(path: Path) -> "Results":
        content = read_versioned(path)
        try:
            return Results(outcomes=[Outcome(**x) for x in content.pop("outcomes")], **content)
        except (KeyError, TypeError) as error:
            raise DamagedFile(f"{path} is damaged ({error}). Run the study again.") from error


def result_settings(record: Record) -> dict[str, Any]:
    """With the default of any setting that was added after the run was stored."""
    settings = default_settings(record) | record.settings
    return {name: x for name, x in settings.items() if name not in HOUSEKEEPING}


def protocol_of(record: Record, split: str, protocol: str) -> dict[str, Any]:
    spec, tasks = record.spec, "train" if split == "train" else "test"
    played = record.env_settings | {
        "protocol": protocol,
        "split": tasks,
        "environment": Path(record.env_label).name,
        "env.episodes_per_trial": spec.episodes_per_trial if protocol == "own" else None,
        "env.max_episode_steps": spec.max_episode_steps,
        "tasks": spec.train_tasks if tasks == "train" else spec.test_tasks,
    }
    return json.loads(json.dumps(played))


def protocol_differences(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    """A setting that only the newer one has is no difference while it is at its default."""
    defaults = json.loads(json.dumps(default_env_settings(one.get("environment", ""))))
    return differences(defaults | one, defaults | other)


def differences(one: dict[str, Any], other: dict[str, Any], joint: str = "against") -> list[str]:
    names = [name for name in one | other if one.get(name) != other.get(name)]
    return [f"{name} {one.get(name, 'unset')} {joint} {other.get(name, 'unset')}" for name in names]
