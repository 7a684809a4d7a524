"""The logs that a run learns from: opened, checked against its family, and ready to draw from."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from beliefrl.envs.registry import Env
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.importing import absolute_reference, import_object
from beliefrl.logs import rewards
from beliefrl.logs.config import DataConfig
from beliefrl.logs.fitting import check_fit, infer_spec
from beliefrl.logs.held_out import held_out_by
from beliefrl.logs.mixing import LoggedTrials, MixingConfig
from beliefrl.logs.overlap import ambiguity_warning, overlap
from beliefrl.logs.table import Logs
from beliefrl.settings.tree import flatten, override

Reward = str | Callable[..., Any] | None
_IN_PYTHON = "a function in Python"


class Offline(NamedTuple):
    training: LoggedTrials
    held_out: LoggedTrials | None
    facts: dict[str, Any]
    """What the run's record keeps of the logs."""


class Opened(NamedTuple):
    logs: Logs
    config: DataConfig
    spec: Spec
    env: Env | None


def open_logs(data: Any, settings: dict[str, Any], env: Env | None, spec: Spec | None) -> Opened:
    """`settings` are the `data.*` ones; `spec` is that of `env`."""
    config = override(DataConfig(), settings, "data.")
    if env is not None and (given := config.about_spaces):
        raise UsageError(f"The environment decides what data.{given[0]} would. Leave it out.")
    # Only now, so that online runs do not wait for Arrow.
    from beliefrl.logs.reading import read_logs

    logs = read_logs(data, config)
    if env is not None and spec is not None and spec.holds_out_tasks:
        logs = _with_test_tasks_of(env, logs)
    if (count := int((~logs.held_out).sum())) < 2:
        only = f"only one task, {logs.tasks[logs.held_out.argmin()]!r}," if count else "no task"
        raise UsageError(
            f"{logs.name} has {only} to train on. Learning to tell tasks apart needs at least 2."
        )
    family = "the environment" if spec is not None else "the space taken for these logs"
    spec = spec or infer_spec(logs, config).check_size()
    # Inferred spaces come from the training tasks, which held-out ones need not fit.
    check_fit(logs, spec, family, ~logs.held_out if env is None else None)
    return Opened(logs, config, dataclasses.replace(spec, logged_tasks=count), env)


def prepare(opened: Opened, mixing: MixingConfig, reward: Reward) -> Offline:
    logs, spec = opened.logs, opened.spec
    warnings, relabel = list(logs.notes), None
    if mixing.rewards in ("auto", "function"):
        relabel = _reward_function(opened, reward, warnings)
    elif reward is not None:
        raise UsageError(f"mixing.rewards = {mixing.rewards} uses no function. Leave out --reward.")
    if relabel is None and mixing.rewards == "function":
        raise UsageError(
            "mixing.rewards = function needs --reward file.py:name, or an environment with "
            "logged_reward and logs with task_param columns."
        )
    mixes = mixing.share > 0 and (relabel is not None or mixing.rewards == "learned")
    if not mixes and (warning := ambiguity_warning(overlap(logs))):
        warnings.append(warning)
    if opened.env is None:
        warnings.append(
            "With no environment, returns cannot be measured: nothing will show how well this "
            "agent explores or acts. Test it before use, with `beliefrl evaluate RUN --env ENV`."
        )
    training, held_out = np.flatnonzero(~logs.held_out), np.flatnonzero(logs.held_out)
    source = "none" if not mixes else "learned" if relabel is None else "the environment"
    if reward is not None:
        source = absolute_reference(reward) if isinstance(reward, str) else _IN_PYTHON
    return Offline(
        LoggedTrials(logs, spec, training, mixing if mixes else None, relabel if mixes else None),
        LoggedTrials(logs, spec, held_out) if len(held_out) else None,
        {
            "path": str(Path(logs.name).resolve()),
            "fingerprint": logs.fingerprint(),
            "settings": flatten(opened.config, "data."),
            "transitions": len(logs.steps.reward),
            "held_out": [logs.tasks[task] for task in held_out],
            "rewards": source,
            "simulator": opened.env is not None,
            "warnings": warnings,
        },
    )


def prepare_again(
    facts: dict[str, Any],
    env: Env | None,
    spec: Spec,
    mixing: MixingConfig,
    data: Any,
    reward: Reward,
) -> Offline:
    """For a stored run, whose logs must be the ones that it began with."""
    if data is None and not Path(facts["path"]).exists():
        raise UsageError(
            f"The logs are no longer at {facts['path']}. Give their place with --data."
        )
    opened = open_logs(data or facts["path"], facts["settings"], env, spec if env else None)
    if opened.logs.fingerprint() != facts["fingerprint"]:
        raise UsageError(
            f"{opened.logs.name} is not the data that this run was trained on. Give the same with "
            "--data, or start a new run."
        )
    own_function = facts["rewards"] not in ("none", "learned", "the environment")
    if reward is None and facts["rewards"] == _IN_PYTHON:
        raise UsageError("This run's reward function came from Python. Give it again with reward=.")
    if reward is not None and not own_function:
        raise UsageError("This run was started with no reward function. Leave out --reward.")
    return prepare(opened, mixing, reward or (facts["rewards"] if own_function else None))


def _with_test_tasks_of(env: Env, logs: Logs) -> Logs:
    if (held_out := held_out_by(env, logs)) is not None:
        return dataclasses.replace(logs, held_out=logs.held_out | held_out)
    note = (
        "The environment holds tasks out, but the logged tasks cannot be matched with them. If any "
        "is a test task, name it with --data.test-tasks."
    )
    return logs if logs.held_out.any() else dataclasses.replace(logs, notes=[*logs.notes, note])


def _reward_function(opened: Opened, reward: Reward, warnings: list[str]) -> rewards.Relabel | None:
    logs = opened.logs
    if reward is None:
        relabel = rewards.from_environment(opened.env, logs, opened.spec.task_size)
        if relabel is None and getattr(opened.env, "logged_reward", None) is not None:
            warnings.append(
                f"The environment could relabel these logs if they had its {opened.spec.task_size} "
                f"task_param columns. They have {logs.parameters.shape[1]}."
            )
        if relabel is not None and (difference := rewards.disagreement(relabel, logs)):
            raise UsageError(f"These are not this environment's logs. Its reward {difference}.")
        return relabel
    function = import_object(reward) if isinstance(reward, str) and ":" in reward else reward
    if not callable(function):
        raise UsageError(f"The reward must be a function or file.py:name, not {reward!r}.")
    relabel = rewards.from_function(function, logs.tasks)
    if difference := rewards.disagreement(relabel, logs):
        warnings.append(f"The reward function {difference}. Unless rewards are noisy, fix it.")
    return relabel
