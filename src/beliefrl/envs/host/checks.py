"""What a family is, and what is wrong with it."""

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import cloudpickle
import numpy as np

from beliefrl.envs.host.conventions import (
    OwnSampler,
    close_env,
    enforced_limit,
    global_generators,
    modern_space,
    time_limit,
)
from beliefrl.envs.host.family import GridFamily, task_source
from beliefrl.envs.host.probe import Recording, record
from beliefrl.envs.host.simulator import Simulator
from beliefrl.envs.spaces import Space
from beliefrl.envs.spec import describe_actions, describe_observations

ONE_TASK = "This family has one task, so there is nothing to adapt to."
TASK_SHOWS = (
    "The first observation depends on the task. If the task can be read off it, an agent needs no "
    "memory."
)


class Finding(NamedTuple):
    severity: Literal["fatal", "mistake", "warning"]
    """Training refuses a fatal mistake, and goes on after the others with a message."""
    message: str


class Examination(NamedTuple):
    observation_space: Space
    action_space: Space
    max_episode_steps: int | None
    reports_success: bool
    uses_global_generator: bool
    step_seconds: float
    findings: list[Finding]


def examine(simulator: Simulator, steps: int) -> Examination:
    """Play about `steps` on each of the tasks that `simulator` has drawn, all with one seed."""
    family, tasks = simulator.family, simulator.tasks
    layouts, declared, enforced = [], None, []
    for trial, task in enumerate(tasks):
        simulator.at(trial, 0)
        env = family.make_env(task)
        observations = describe_observations(modern_space(env.observation_space))
        layouts.append((observations, describe_actions(modern_space(env.action_space))))
        declared = max(declared or 0, time_limit(env) or 0) or None
        enforced.append(enforced_limit(env) or math.inf)
        close_env(env)
    limit = family.max_episode_steps or declared

    def play(trial: int, task: Any) -> Recording:
        return record(simulator, trial, task, limit or steps, steps, simulator.tickets[trial].seed)

    played = [play(trial, task) for trial, task in enumerate(tasks)]
    findings = list(_of_single_tasks(played))
    if limit is None:
        findings.append(Finding("fatal", "Episodes have no time limit. Set max_episode_steps."))
    elif max(enforced) < limit:
        message = (
            f"max_episode_steps is {limit}, but the environment's own time limit ends episodes "
            f"after {max(enforced)}. Give max_episode_steps to gym.make too."
        )
        findings.append(Finding("warning", message))
    if any(layout != layouts[0] for layout in layouts):
        findings.append(
            Finding("fatal", "The spaces differ between tasks. Give all the same ones.")
        )
    if play(0, tasks[0]).behaviour != played[0].behaviour:
        message = (
            "The same task, seed and actions gave different results, so runs will not repeat or "
            "resume exactly. Call super().reset(seed=seed) and draw from self.np_random."
        )
        findings.append(Finding("mistake", message))
    elif all(finding.severity != "fatal" for finding in findings):
        findings += _of_differences(simulator, played, play)
    return Examination(
        *layouts[0],
        max_episode_steps=limit and int(limit),
        reports_success=any(recording.reports_success for recording in played),
        uses_global_generator=any(recording.uses_global_generator for recording in played),
        step_seconds=float(np.median([recording.step_seconds for recording in played])),
        findings=findings,
    )


def _of_single_tasks(played: list[Recording]) -> Iterator[Finding]:
    def first(name: str) -> Any:
        return next((x for r in played if (x := getattr(r, name)) is not None), None)

    if holder := first("redrawn"):
        yield Finding(
            "fatal",
            f"The task is redrawn on reset: {holder} changed. It must last for all the episodes "
            "of a trial, so draw it outside reset.",
        )
    if (step := first("not_finite")) is not None:
        yield Finding("fatal", f"An observation or reward is not finite at step {step}.")
    if (step := first("outside_space")) is not None:
        yield Finding(
            "mistake",
            f"An observation is outside observation_space at step {step}. Widen the space, or "
            "clip the observation.",
        )
    if (step := first("reused_array")) is not None:
        yield Finding(
            "mistake",
            f"The observation array is reused: step {step} changed the one that was returned "
            "before. Return a copy.",
        )
    if any(recording.uses_global_generator for recording in played):
        yield Finding(
            "mistake",
            "The environment draws from a global random generator (random or np.random), which "
            "training must then reseed at every step. Use self.np_random.",
        )


def _of_differences(simulator: Simulator, played: list[Recording], play: Any) -> Iterator[Finding]:
    tasks, source = simulator.tasks, task_source(simulator.family, "train")
    if not callable(source) and len(source) == 1:
        yield Finding("warning", ONE_TASK)
        return
    if len({cloudpickle.dumps(task) for task in tasks}) == 1:
        yield Finding("mistake", f"The tasks do not differ: {len(tasks)} draws were all the same.")
        return
    if callable(source):
        before = global_generators()
        source(np.random.default_rng(0))
        if before != global_generators() and not isinstance(source, OwnSampler):
            message = "sample_task draws from a global random generator. Use the one it is given."
            yield Finding("mistake", message)
    names = list(tasks[0]) if all(isinstance(task, dict) for task in tasks) else []
    if all(recording.behaviour == played[0].behaviour for recording in played):
        message = (
            f"The tasks do not differ in behaviour: {', '.join(map(str, names)) or 'the task'} had "
            "no effect on observations or rewards under random actions."
        )
        if any(recording.reward_follows_state for recording in played):
            yield Finding("mistake", message)
        else:
            yield Finding("warning", f"{message} They may just have missed a sparse reward.")
        return
    for name in names if len(names) > 1 else []:
        swaps = [
            (trial, task | {name: tasks[trial - 1].get(name)}) for trial, task in enumerate(tasks)
        ]
        varies = any(
            cloudpickle.dumps(task[name]) != cloudpickle.dumps(tasks[0][name]) for _, task in swaps
        )
        if varies and all(
            play(trial, task).behaviour == played[trial].behaviour for trial, task in swaps
        ):
            message = (
                f"Changing {name} had no effect on observations or rewards under random actions."
            )
            yield Finding("warning", message)
    # Tasks of different kinds, and different layouts, are expected to look different.
    alike = simulator.family.task_class is None and not isinstance(simulator.family, GridFamily)
    if alike and len({recording.observations[0] for recording in played}) > 1:
        yield Finding("warning", TASK_SHOWS)
