"""Looking at logs, and writing them in another format."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from beliefrl.envs.spaces import Space, action_scaling
from beliefrl.errors import warn
from beliefrl.logs.advice import advise
from beliefrl.logs.config import DataConfig
from beliefrl.logs.fitting import INFERRED, check_fit, infer_spec
from beliefrl.logs.opening import NO_REWARD, Reward, read_with_rewards, require_rewards
from beliefrl.logs.overlap import ambiguity_warning, overlap
from beliefrl.logs.table import Logs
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
    """The `mean`, `min` and `max` over episodes; none if there are no rewards."""
    overlap: float | None
    """The share of one task's steps that lie where another often is, on average."""
    ambiguous: bool
    observation_size: int
    actions: str
    """The action space that training takes if it has no environment."""
    by_task: dict[str, dict[str, Any]]
    """`episodes`, `transitions`, `mean_return`, `late_return` (the last tenth) and `held_out`."""
    warnings: tuple[str, ...]
    continuing: bool = False
    """Whether the job never ends. Episodes are then the stretches between gaps, and returns are
    those of a window."""
    understood: dict[str, str] = field(default_factory=dict)
    """Which columns play which role, and how the rows follow each other."""
    improvable: bool = False
    """Whether the logs can support a better agent than their controllers."""
    advice: tuple[str, ...] = ()
    """Why, what training would do, and what to log otherwise."""

    def __str__(self) -> str:
        held_out = sum(task["held_out"] for task in self.by_task.values())
        facts = {
            "Tasks": f"{self.tasks:,}" + f", of which {held_out} held out" * (held_out > 0),
            (kind := "Stretches" if self.continuing else "Episodes"): f"{self.episodes:,}",
            "Transitions": f"{self.transitions:,}",
            "Window return" if self.continuing else "Episode return": (
                "mean {mean:.5g}, from {min:.5g} to {max:.5g}".format(**self.returns)
                if self.returns
                else "none, as there are no rewards"
            ),
            "Observation size": self.observation_size,
            "Actions": self.actions,
        }
        if self.overlap is not None:
            facts["Overlap"] = f"{self.overlap:.0%} of a task's steps lie where another often is"
        lines = [f"{label:<18}{value}" for label, value in facts.items()]
        lines += ["", "Read as a job that never ends:" if self.continuing else "Read as episodes:"]
        lines += [f"  {role:<16}{text}" for role, text in self.understood.items()]
        lines += ["", f"{kind:<9} Transitions  Mean return  Last tenth  Task"]
        lines += [
            "{episodes:>8,}{transitions:>13,}".format(**task)
            + (
                "{mean_return:>13.5g}{late_return:>12.5g}  ".format(**task)
                if self.returns
                else " " * 27
            )
            + name
            + " (held out)" * task["held_out"]
            for name, task in list(self.by_task.items())[:_TASKS_SHOWN]
        ]
        if self.tasks > _TASKS_SHOWN:
            lines.append(f"... and {self.tasks - _TASKS_SHOWN:,} more, which --json lists")
        lines += ["", *(textwrap.fill(text, 100) for text in self.advice)]
        return "\n".join([*lines, *(f"\nWarning: {text}" for text in self.warnings)])


def data_info(
    data: PathLike, *, reward: Reward = None, config: Mapping[str, Any] | PathLike | None = None
) -> DataInfo:
    """Check logs, and say how they are read, what they hold and what they can support.

    A table has one row a step, and the columns task, episode, obs_0, obs_1, ..., action_0, ...,
    reward, terminated and truncated; or a time stamp in place of the episode and the flags. The
    settings `data.columns.*` name other columns.

    Args:
        data: A CSV, Parquet, NumPy, HDF5 or spreadsheet file, a Minari data set, or a folder.
        reward: For logs with no rewards: a formula of the columns, a function, or `file.py:name`.
        config: The `data.*` settings, such as `{"data.columns.reward": "profit"}`.
    """
    settings = _data_config(config)
    logs = _read(data, settings, reward)
    spec = infer_spec(logs, settings)
    check_fit(logs, spec, INFERRED, ~logs.held_out)
    returns = logs.returns()
    # A stretch counts by the windows in it.
    weights = logs.lengths / spec.trial_steps if logs.continuing else np.ones(len(returns))
    first, shared = logs.first_episodes, None if logs.continuing else overlap(logs)
    returns, advice = returns / weights, advise(logs, spec, shared)
    by_task = {}
    for name, start, stop, held_out in zip(
        logs.tasks, first, first[1:], logs.held_out, strict=False
    ):
        rows = logs.steps.reward[logs.borders[start] : logs.borders[stop]]
        late = returns[stop - max(1, (stop - start) // 10) : stop].mean()
        if logs.continuing:
            late = spec.trial_steps * rows[-max(1, len(rows) // 10) :].mean(dtype=float)
        mean = np.average(returns[start:stop], weights=weights[start:stop])
        by_task[name] = {
            "episodes": int(stop - start),
            "transitions": len(rows),
            "mean_return": float(mean) if logs.rewarded else None,
            "late_return": float(late) if logs.rewarded else None,
            "held_out": bool(held_out),
        }
    warning = (
        None
        if advice.one_controller
        else ambiguity_warning(shared, "mixing.rewards" in advice.for_borel)
    )
    warnings = [*logs.notes, *[f"There are no rewards. {NO_REWARD}"] * (not logs.rewarded)]
    if shared is None and not advice.one_controller:
        warnings.append("Training needs at least 2 tasks that are not held out.")
    summary = {
        "mean": np.average(returns, weights=weights),
        "min": returns.min(),
        "max": returns.max(),
    }
    verdict = f"These logs can{'' if advice.improves else 'not'} support an improvement."
    return DataInfo(
        tasks=len(logs.tasks),
        episodes=len(returns),
        transitions=len(logs.steps.reward),
        returns={name: float(x) for name, x in summary.items() if logs.rewarded},
        overlap=shared,
        ambiguous=warning is not None,
        observation_size=logs.steps.observation.shape[1],
        actions=_in_words(spec.action_space),
        by_task=by_task,
        warnings=(*warnings, *filter(None, [warning])),
        continuing=logs.continuing,
        understood=logs.understood,
        improvable=advice.improves,
        advice=(*[verdict] * advice.is_judged, *advice.reasons),
    )


def data_convert(
    data: PathLike,
    *,
    out: PathLike,
    format: Format | None = None,
    reward: Reward = None,
    config: Mapping[str, Any] | PathLike | None = None,
) -> Path:
    """Check logs, and write them in order, with the standard columns, in any format.

    Args:
        data: Logs in any format that `data_info` reads.
        out: A new `.parquet`, `.npz` or `.csv` file, a new folder, or `minari:name-v0`.
        format: Of a folder: `parquet` (the default), `npz`, `csv` or `minari`.
        reward: For logs with no rewards: a formula of the columns, a function, or `file.py:name`.
        config: The `data.*` settings.
    """
    to = Destination.choose(out, read_value("format", format, Format | None))
    settings = _data_config(config)
    require_rewards(logs := _read(data, settings, reward))
    warn(*logs.notes)
    write_logs(logs, to, settings)
    return to.path


def _read(data: PathLike, settings: DataConfig, reward: Reward) -> Logs:
    logs, pay = read_with_rewards(data, settings, reward)
    if reward is not None and pay is None:
        logs.notes.append("The table has rewards of its own, so --reward is not used here.")
    return logs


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
