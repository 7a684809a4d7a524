"""Logs with their rewards, checked against their family or with one inferred from them."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from beliefrl.envs.registry import Env
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.importing import import_object
from beliefrl.logs import rewards
from beliefrl.logs.config import DataConfig
from beliefrl.logs.fitting import INFERRED, as_continuing, check_fit, infer_spec
from beliefrl.logs.formulas import from_formula, is_formula
from beliefrl.logs.held_out import held_out_by
from beliefrl.logs.table import Logs
from beliefrl.settings.tree import override

Reward = str | Callable[..., Any] | None
NO_REWARD = (
    "Name one with --data.columns.reward, or give --reward: a formula of the columns, such as "
    '"-abs(set_point - speed)", or file.py:name.'
)


class Opened(NamedTuple):
    logs: Logs
    config: DataConfig
    spec: Spec
    env: Env | None
    pay: rewards.Relabel | None


def read_with_rewards(
    data: Any, config: DataConfig, reward: Reward
) -> tuple[Logs, rewards.Relabel | None]:
    """A table with no rewards gets them from `reward`, whose `Relabel` is then returned too."""
    # Only now, so that online runs do not wait for Arrow.
    from beliefrl.logs.reading import read_logs

    if reward is not None and not is_formula(reward):
        # A mistake in it shows before the logs are read.
        _function(reward)
    logs = read_logs(data, config)
    if logs.rewarded or reward is None:
        return logs, None
    pay = relabel_by(reward, logs)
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
    family = "the environment" if spec is not None else INFERRED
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


def _with_test_tasks_of(env: Env, logs: Logs) -> Logs:
    if (held_out := held_out_by(env, logs)) is not None:
        return dataclasses.replace(logs, held_out=logs.held_out | held_out)
    note = (
        "The environment holds tasks out, but the logged tasks cannot be matched with them. If any "
        "is a test task, name it with --data.test-tasks."
    )
    return logs if logs.held_out.any() else dataclasses.replace(logs, notes=[*logs.notes, note])


def _function(reward: Reward) -> Any:
    function = import_object(reward) if isinstance(reward, str) else reward
    if not callable(function):
        raise UsageError(f"The reward must be a function or file.py:name, not {reward!r}.")
    return function


def relabel_by(reward: Any, logs: Logs) -> rewards.Relabel:
    if is_formula(reward):
        return from_formula(reward, logs.names)
    return rewards.from_function(_function(reward), logs.tasks)
