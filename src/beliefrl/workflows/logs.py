"""Looking at logs, and writing them in another format."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from beliefrl.envs.spaces import Space, action_scaling
from beliefrl.errors import warn
from beliefrl.logs.config import DataConfig
from beliefrl.logs.fitting import infer_spec
from beliefrl.logs.overlap import ambiguity_warning, overlap
from beliefrl.logs.reading import read_logs
from beliefrl.logs.writing import Destination, Format, write_logs
from beliefrl.settings.files import gather_settings
from beliefrl.settings.tree import override, section
from beliefrl.settings.values import read_value
from beliefrl.store.folder import PathLike

_TASKS_SHOWN = 12


@dataclass(frozen=True, kw_only=True)
class DataInfo:
    tasks: int
    episodes: int
    transitions: int
    returns: dict[str, float]
    """The `mean`, `min` and `max` over episodes."""
    overlap: float | None
    """The share of one task's steps that lie where another often is, on average."""
    ambiguous: bool
    observation_size: int
    actions: str
    """The action space that training takes if it has no environment."""
    by_task: dict[str, dict[str, Any]]
    """`episodes`, `transitions`, `mean_return`, `late_return` (the last tenth) and `held_out`."""
    warnings: tuple[str, ...]

    def __str__(self) -> str:
        held_out = sum(task["held_out"] for task in self.by_task.values())
        facts = {
            "Tasks": f"{self.tasks:,}" + f", of which {held_out} held out" * (held_out > 0),
            "Episodes": f"{self.episodes:,}",
            "Transitions": f"{self.transitions:,}",
            "Episode return": "mean {mean:.5g}, from {min:.5g} to {max:.5g}".format(**self.returns),
            "Observation size": self.observation_size,
            "Actions": self.actions,
        }
        if self.overlap is not None:
            facts["Overlap"] = f"{self.overlap:.0%} of a task's steps lie where another often is"
        lines = [f"{label:<18}{value}" for label, value in facts.items()]
        lines += ["", "Episodes  Transitions  Mean return  Last tenth  Task"]
        lines += [
            "{episodes:>8,}{transitions:>13,}{mean_return:>13.5g}{late_return:>12.5g}  ".format(
                **task
            )
            + name
            + " (held out)" * task["held_out"]
            for name, task in list(self.by_task.items())[:_TASKS_SHOWN]
        ]
        if self.tasks > _TASKS_SHOWN:
            lines.append(f"... and {self.tasks - _TASKS_SHOWN:,} more, which --json lists")
        return "\n".join([*lines, *(f"\nWarning: {text}" for text in self.warnings)])


def data_info(data: PathLike, *, config: Mapping[str, Any] | PathLike | None = None) -> DataInfo:
    """Check logs, and say what they hold and whether they can tell their tasks apart.

    A table has one row a step, and the columns task, episode, obs_0, obs_1, ..., action_0, ...,
    reward, terminated and truncated. The settings `data.columns.*` name other columns.

    Args:
        data: A CSV, Parquet or NPZ file, a Minari data set, or a folder of them.
        config: The `data.*` settings, such as `{"data.columns.reward": "profit"}`.
    """
    settings = _data_config(config)
    logs = read_logs(data, settings)
    returns = np.add.reduceat(logs.steps.reward, logs.borders[:-1], dtype=float)
    first, shared = logs.first_episodes, overlap(logs)
    by_task = {
        name: {
            "episodes": len(own),
            "transitions": int(transitions),
            "mean_return": float(own.mean()),
            "late_return": float(own[-max(1, len(own) // 10) :].mean()),
            "held_out": bool(held_out),
        }
        for name, own, transitions, held_out in zip(
            logs.tasks,
            np.split(returns, first[1:-1]),
            np.diff(logs.borders[first]),
            logs.held_out,
            strict=True,
        )
    }
    warning = ambiguity_warning(shared)
    too_few = ["Training needs at least 2 tasks that are not held out."] * (shared is None)
    return DataInfo(
        tasks=len(logs.tasks),
        episodes=len(returns),
        transitions=len(logs.steps.reward),
        returns={name: float(getattr(returns, name)()) for name in ("mean", "min", "max")},
        overlap=shared,
        ambiguous=warning is not None,
        observation_size=logs.steps.observation.shape[1],
        actions=_in_words(infer_spec(logs, settings).action_space),
        by_task=by_task,
        warnings=(*logs.notes, *too_few, *filter(None, [warning])),
    )


def data_convert(
    data: PathLike,
    *,
    out: PathLike,
    format: Format | None = None,
    config: Mapping[str, Any] | PathLike | None = None,
) -> Path:
    """Check logs, and write them in order, with the standard columns, in any format.

    Args:
        data: A CSV, Parquet or NPZ file, a Minari data set, or a folder of them.
        out: A new `.parquet`, `.npz` or `.csv` file, a new folder, or `minari:name-v0`.
        format: Of a folder: `parquet` (the default), `npz`, `csv` or `minari`.
        config: The `data.*` settings.
    """
    to = Destination.choose(out, read_value("format", format, Format | None))
    settings = _data_config(config)
    logs = read_logs(data, settings)
    for note in logs.notes:
        warn(note)
    write_logs(logs, to, settings)
    return to.path


def _data_config(config: Mapping[str, Any] | PathLike | None) -> DataConfig:
    """A config file may hold a run's other settings too."""
    settings = gather_settings(config)
    own = settings if isinstance(config, Mapping) else section(settings, "data.")
    return override(DataConfig(), own, "data.")


def _in_words(space: Space) -> str:
    _, _, low, high = action_scaling(space)
    ranges = [f"{a:.4g} to {b:.4g}" for a, b in zip(low, high, strict=True)]
    kind = "discrete" if space["kind"] == "discrete" else "continuous"
    if len(ranges) > 1 and len(set(ranges)) == 1:
        return f"{kind}, {len(ranges)} from {ranges[0]}"
    return f"{kind}, from {', '.join(ranges)}"
