"""The logs that a run learns from: split, mixed as their remedy says, and ready to draw from."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from beliefrl.core.method import Learner, ReplaysLogs, traits_of
from beliefrl.envs.registry import Env
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.importing import absolute_reference
from beliefrl.logs import rewards
from beliefrl.logs.formulas import is_formula
from beliefrl.logs.held_out import LEAST_HELD_OUT, with_a_fifth_held_out
from beliefrl.logs.mixing import LoggedTrials, MixingConfig
from beliefrl.logs.opening import Opened, Reward, open_logs, relabel_by, require_tasks
from beliefrl.logs.overlap import ambiguity_warning, overlap
from beliefrl.logs.windows import LoggedWindows
from beliefrl.settings.tree import flatten

_IN_PYTHON = "a function in Python"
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
    # Holding out pieces renumbers the tasks, so the function is bound again.
    pay = opened.pay and relabel_by(reward, logs)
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
            "--data, or start a new run. Logs that an earlier release misread differ too."
            + " The reward function may have changed."
            * (opened.pay is not None)
        )
    # Another release may infer other spaces.
    offline = prepare(opened._replace(spec=spec), config, learner, reward)
    return offline._replace(facts=offline.facts | {"choices": facts.get("choices", [])})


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
    relabel = relabel_by(reward, logs)
    if difference := rewards.disagreement(relabel, logs):
        warnings.append(f"The reward function {difference}. Unless rewards are noisy, fix it.")
    return relabel
