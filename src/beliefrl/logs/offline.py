"""The logs that a run learns from: opened, checked against its family, and ready to draw from."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from beliefrl.core.method import Learner, ReplaysLogs, traits_of
from beliefrl.envs.registry import Env
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.importing import absolute_reference, import_object
from beliefrl.logs import rewards
from beliefrl.logs.config import DataConfig
from beliefrl.logs.fitting import as_continuing, check_fit, infer_spec
from beliefrl.logs.formulas import from_formula, is_formula
from beliefrl.logs.held_out import LEAST_HELD_OUT, held_out_by, with_a_fifth_held_out
from beliefrl.logs.mixing import LoggedTrials, MixingConfig
from beliefrl.logs.overlap import ambiguity_warning, overlap
from beliefrl.logs.table import Logs
from beliefrl.logs.windows import LoggedWindows
from beliefrl.settings.tree import flatten, override

Reward = str | Callable[..., Any] | None
_IN_PYTHON = "a function in Python"
NO_REWARD = (
    "Name one with --data.columns.reward, or give --reward: a formula of the columns, such as "
    '"-abs(set_point - speed)", or file.py:name.'
)
_NO_ESTIMATE = (
    "With no environment, returns cannot be measured, and these logs support no estimate: {}. "
    "Test the agent before use, with `beliefrl evaluate RUN --env ENV`."
)
_OWN_TASKS = (
    "There are too few tasks to hold any out, so the last fifth of each is. The estimate then "
    "holds for these tasks alone. On others, the agent may be worse than their controller."
)
_TOO_FEW = f"that takes {LEAST_HELD_OUT} held-out tasks, or longer logs"
_NO_REPLAY = "that takes one controller, with a dither on its real actions"


class Offline(NamedTuple):
    training: LoggedTrials
    held_out: LoggedTrials | None
    facts: dict[str, Any]
    """What the run's record keeps of the logs."""
    pay: rewards.Relabel | None = None
    """The function that gave the logs their rewards, if they had none."""


class Opened(NamedTuple):
    logs: Logs
    config: DataConfig
    spec: Spec
    env: Env | None
    pay: rewards.Relabel | None


def read_with_rewards(data: Any, config: DataConfig, reward: Reward) -> tuple[Logs, Any]:
    """A table with no rewards gets them from `reward`, whose `Relabel` is then returned too."""
    # Only now, so that online runs do not wait for Arrow.
    from beliefrl.logs.reading import read_logs

    if reward is not None and not is_formula(reward):
        # A mistake in it shows before the logs are read.
        _function(reward)
    logs = read_logs(data, config)
    if logs.rewarded or reward is None:
        return logs, None
    pay = _relabel(reward, logs)
    return rewards.paid_by(pay, logs), pay


def require_rewards(logs: Logs) -> None:
    if not logs.rewarded:
        raise UsageError(f"{logs.name} has no column reward. {NO_REWARD}")


def open_logs(
    data: Any, settings: dict[str, Any], env: Env | None, spec: Spec | None, reward: Reward = None
) -> Opened:
    """`settings` are the `data.*` ones; `spec` is that of `env`."""
    config = override(DataConfig(), settings, "data.")
    if env is not None and (given := config.about_spaces):
        raise UsageError(f"The environment decides what data.{given[0]} would. Leave it out.")
    logs, pay = read_with_rewards(data, config, reward)
    require_rewards(logs)
    if env is not None and spec is not None and spec.holds_out_tasks:
        logs = _with_test_tasks_of(env, logs)
    if logs.held_out.all():
        require_tasks(logs)
    family = "the environment" if spec is not None else "the space taken for these logs"
    spec = spec or infer_spec(logs, config).check_size()
    spec = as_continuing(spec) if logs.continuing else spec
    # Inferred spaces come from the training tasks, which held-out ones need not fit.
    check_fit(logs, spec, family, ~logs.held_out if env is None else None)
    spec = dataclasses.replace(spec, logged_tasks=int((~logs.held_out).sum()))
    return Opened(logs, config, spec, env, pay)


def require_tasks(logs: Logs) -> None:
    if (count := int((~logs.held_out).sum())) < 2:
        only = f"only one task, {logs.tasks[logs.held_out.argmin()]!r}," if count else "no task"
        raise UsageError(
            f"{logs.name} has {only} to train on. Learning to tell tasks apart needs at least 2."
        )


def column_names(opened: Opened | None) -> dict[str, list[str]]:
    """For a run to store, where they are the user's own."""
    if opened is None:
        return {}
    given, names = opened.config.columns, opened.logs.names
    kinds = {"observations": "obs", "actions": "action"}
    return {kind: names[role] for kind, role in kinds.items() if getattr(given, role)}


def has_function(opened: Opened, reward: Reward) -> bool:
    """Whether anything can say what a step would have paid in another task."""
    own = rewards.from_environment(opened.env, opened.logs, opened.spec.task_size)
    return reward is not None or own is not None


def prepare(opened: Opened, config: Any, learner: Learner, reward: Reward) -> Offline:
    """`config` is the method's. With `mixing` settings, its tasks may borrow each other's steps."""
    logs, spec, fingerprint = opened.logs, opened.spec, opened.logs.fingerprint()
    warnings, choices = list(logs.notes), []
    mixing, relabel = getattr(config, "mixing", None), None
    if mixing is not None and not spec.continuing:
        require_tasks(logs)
        mixing, relabel = _remedy(opened, mixing, reward, warnings)
    elif reward is not None and opened.pay is None:
        _reward_function(opened, reward, warnings)
    replays = isinstance(learner, ReplaysLogs) and learner.replays_from is not None
    if replays and opened.env is None and not logs.held_out.any():
        logs = with_a_fifth_held_out(logs, spec.trial_steps if logs.continuing else 1)
        if len(logs.tasks) > len(opened.logs.tasks):
            warnings.append(_OWN_TASKS)
        elif count := logs.held_out.sum():
            choices.append(f"{count} of the tasks are held out, to estimate the return on.")
    if opened.env is None and not (replays and logs.held_out.sum() >= LEAST_HELD_OUT):
        warnings.append(_NO_ESTIMATE.format(_TOO_FEW if replays else _NO_REPLAY))
    training, held_out = np.flatnonzero(~logs.held_out), np.flatnonzero(logs.held_out)
    source = (
        "the environment" if relabel else "learned" if mixing and not spec.continuing else "none"
    )
    if reward is not None:
        source = absolute_reference(reward) if isinstance(reward, str) else _IN_PYTHON

    def trials(tasks: Any, *remedy: Any) -> LoggedTrials:
        if spec.continuing:
            return LoggedWindows(logs, spec, tasks, traits_of(learner).windows)
        return LoggedTrials(logs, spec, tasks, *remedy)

    facts = {
        "path": str(Path(logs.name).resolve()),
        "fingerprint": fingerprint,
        "settings": flatten(opened.config, "data."),
        "transitions": len(logs.steps.reward),
        "held_out": list(dict.fromkeys(logs.tasks[task] for task in held_out)),
        "training_tasks": len(training),
        "rewards": source,
        "simulator": opened.env is not None,
        "warnings": warnings,
        "choices": choices,
        "continuing": logs.continuing,
    }
    tests = trials(held_out) if len(held_out) else None
    # Pieces that were held out have numbers of their own.
    pay = opened.pay and _relabel(reward, logs)
    return Offline(trials(training, mixing, relabel), tests, facts, pay)


def _remedy(
    opened: Opened, mixing: MixingConfig, reward: Reward, warnings: list[str]
) -> tuple[MixingConfig | None, rewards.Relabel | None]:
    """How tasks borrow steps, if they do, and the function that pays for those."""
    relabel = None
    if mixing.rewards in ("auto", "function"):
        relabel = _reward_function(opened, reward, warnings)
    elif reward is not None and opened.pay is None:
        raise UsageError(f"mixing.rewards = {mixing.rewards} uses no function. Leave out --reward.")
    if relabel is None and mixing.rewards == "function":
        raise UsageError(
            "mixing.rewards = function needs --reward file.py:name, or an environment with "
            "logged_reward and logs with task_param columns."
        )
    # A formula pays all tasks alike, so what sets them apart is their dynamics.
    relabel = None if is_formula(reward) and mixing.rewards == "auto" else relabel
    if mixing.share > 0 and (relabel is not None or mixing.rewards == "learned"):
        return mixing, relabel
    warnings += filter(None, [ambiguity_warning(overlap(opened.logs))])
    return None, None


def prepare_again(
    facts: dict[str, Any],
    env: Env | None,
    spec: Spec,
    config: Any,
    learner: Learner,
    data: Any,
    reward: Reward,
) -> Offline:
    """For a stored run, whose logs must be the ones that it began with."""
    if data is None and not Path(facts["path"]).exists():
        raise UsageError(
            f"The logs are no longer at {facts['path']}. Give their place with --data."
        )
    own_function = facts["rewards"] not in ("none", "learned", "the environment")
    if reward is None and facts["rewards"] == _IN_PYTHON:
        raise UsageError("This run's reward function came from Python. Give it again with reward=.")
    if reward is not None and not own_function:
        raise UsageError("This run was started with no reward function. Leave out --reward.")
    reward = reward or (facts["rewards"] if own_function else None)
    opened = open_logs(data or facts["path"], facts["settings"], env, spec if env else None, reward)
    if opened.logs.fingerprint() != facts["fingerprint"]:
        raise UsageError(
            f"{opened.logs.name} is not the data that this run was trained on. Give the same with "
            "--data, or start a new run."
            + " The reward function may have changed."
            * (opened.pay is not None)
        )
    # Another release may infer other spaces.
    offline = prepare(opened._replace(spec=spec), config, learner, reward)
    return offline._replace(facts=offline.facts | {"choices": facts.get("choices", [])})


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
    if opened.pay is not None:
        return opened.pay
    relabel = _relabel(reward, logs)
    if difference := rewards.disagreement(relabel, logs):
        warnings.append(f"The reward function {difference}. Unless rewards are noisy, fix it.")
    return relabel


def _function(reward: Reward) -> Any:
    function = import_object(reward) if isinstance(reward, str) else reward
    if not callable(function):
        raise UsageError(f"The reward must be a function or file.py:name, not {reward!r}.")
    return function


def _relabel(reward: Any, logs: Logs) -> rewards.Relabel:
    if is_formula(reward):
        return from_formula(reward, logs.names)
    return rewards.from_function(_function(reward), logs.tasks)
