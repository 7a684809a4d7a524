"""What a family is, and what is wrong with it."""

import copy
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import cloudpickle
import gymnasium
import numpy as np

from beliefrl.envs.host.carry_over import CarryOver, Effort, first_reset_draws
from beliefrl.envs.host.change_checks import of_changes
from beliefrl.envs.host.contents import generators, named, state_of
from beliefrl.envs.host.conventions import (
    OwnSampler,
    close_env,
    enforced_limit,
    global_generators,
    modern_space,
    seed_globals,
    time_limit,
)
from beliefrl.envs.host.family import GridFamily, task_source
from beliefrl.envs.host.findings import NO_LIMIT, ONE_TASK, TASK_SHOWS, Finding
from beliefrl.envs.host.masks import source_of
from beliefrl.envs.host.probe import Recording, record
from beliefrl.envs.host.seeding import Seeding, build, is_one_env
from beliefrl.envs.host.simulator import Simulator
from beliefrl.envs.host.time_limits import own_limit
from beliefrl.envs.host.vectors import is_batched
from beliefrl.envs.spaces import Space, shrink_images
from beliefrl.envs.spec import MaskSource, check_spaces, describe_actions, describe_observations
from beliefrl.errors import UsageError


class Depth(NamedTuple):
    """How hard an examination looks."""

    tasks: int
    steps: int
    """Played on each task."""
    rounds: int
    seconds: float
    """Both as in `Effort`."""


_SMALL_IMAGE, _OF_WRAPPERS = 16, ("obs_rms", "return_rms", "ret_rms")
QUICK, THOROUGH = Depth(8, 60, 2, 0.3), Depth(16, 400, 16, 2.0)


class Examination(NamedTuple):
    observation_space: Space
    action_space: Space
    max_episode_steps: int | None
    reports_success: bool
    seeding: Seeding
    reseeded: str
    """Names the generators that were used, and that only our reseeding governs."""
    advances: bool
    """Whether some attribute, harmless or not, changes from each trial to the next."""
    ages: bool
    """Whether one does so through resets without a seed."""
    signature: list[float]
    """Sums of what each task gave under fixed actions; empty if they do not repeat."""
    step_seconds: float
    findings: list[Finding]
    workers: int | None = None
    """How many the family can use, if it cannot use any number."""
    mask: MaskSource | None = None


def examine(simulator: Simulator, depth: Depth) -> Examination:
    """Play random actions on each of the tasks that `simulator` has drawn, all with one seed."""
    family, tasks, warm_up = simulator.family, simulator.tasks, False

    def new(trial: int, task: Any) -> Any:
        simulator.at(trial, 0)
        return build(family, task, simulator.tickets[trial].seed)

    def play(trial: int, task: Any, env: Any = None) -> Recording:
        env = new(trial, task) if env is None else env
        limit = family.given_limit or time_limit(env) or depth.steps
        return record(simulator, trial, env, task, limit, depth.steps, warm_up)

    if is_batched(twin := new(0, tasks[0])):
        raise UsageError(
            f"make_env returned a batched simulator. Give the TaskFamily batch_size="
            f"{twin.num_envs}; make_env and set_task then take a list of as many tasks."
        )
    first = new(0, tasks[0])
    findings, shared = list(_of_twins(first, twin)), _shared_generators(first, twin)
    # Asked now, since playing gives every space a generator.
    seeded_space = any(
        isinstance(x, gymnasium.Space) and state_of(x) for x in generators(first).values()
    )
    built, played = [], []
    for trial, task in enumerate(tasks):
        built.append(_Built.of(env := new(trial, task) if trial else first))
        played.append(play(trial, task, env))
    limit = family.given_limit or max(x.declared_limit for x in built) or None
    findings += _of_new_envs(built, limit)
    drawn = set().union(*(recording.drawn_from for recording in played))
    late = any(recording.late_generator for recording in played)
    if warm_up := late or (any(x.own_generators for x in played) and first_reset_draws(simulator)):
        played = [play(*pair) for pair in enumerate(tasks)]
    repeats = play(0, tasks[0], twin).behaviour == played[0].behaviour
    mask, of_mask = source_of(played[0].first_mask, built[0].spaces[1])
    findings += [*_of_single_tasks(played), *of_mask]
    if (limit := limit or own_limit(simulator)) is None:
        findings.append(NO_LIMIT)
    seeding = Seeding(
        own=seeded_space or any(recording.own_generators for recording in played),
        warm_up=warm_up,
        each_step=bool(shared & drawn) or any(x.uses_global_generator for x in played),
        shared=frozenset(shared & drawn),
    )
    step_seconds = float(np.median([recording.step_seconds for recording in played]))
    steps = int(np.clip(depth.seconds / 4 / step_seconds, 2, depth.steps // 2))
    carry_over = CarryOver(simulator, seeding, limit or 1, Effort(steps, *depth[2:]))
    if all(finding.severity != "fatal" for finding in findings):
        carried = carry_over.findings(repeats)
        statistics = {x.running_statistics for x in played if x.running_statistics}
        findings += of_statistics(statistics, any(x.skews for x in carried)) or carried
        findings += of_tasks(simulator, carry_over.drawn_at_reset)
    if repeats and all(finding.severity != "fatal" for finding in findings):
        findings += _of_differences(simulator, played, play)
        if family.change_every:
            findings += of_changes(simulator, seeding, depth.steps)
    return Examination(
        *built[0].spaces,
        max_episode_steps=limit and int(limit),
        reports_success=any(recording.reports_success for recording in played),
        seeding=seeding,
        reseeded=named(drawn),
        advances=bool(carry_over.advancing),
        ages=carry_over.ages,
        signature=[x for recording in played for x in recording.sums] if repeats else [],
        step_seconds=step_seconds,
        findings=findings,
        mask=mask,
    )


class _Built(NamedTuple):
    """What a new environment says of itself."""

    spaces: tuple[Space, Space]
    declared_limit: int
    enforced_limit: float

    @staticmethod
    def of(env: Any) -> "_Built":
        observations = describe_observations(modern_space(env.observation_space))
        spaces = observations, describe_actions(modern_space(env.action_space))
        check_spaces(shrink_images(observations, _SMALL_IMAGE), spaces[1])
        return _Built(spaces, time_limit(env) or 0, enforced_limit(env) or math.inf)


def _shared_generators(one: Any, other: Any) -> set[str]:
    held = generators(other)
    return {path for path, generator in generators(one).items() if held.get(path) is generator}


def _of_new_envs(built: list[_Built], limit: int | None) -> Iterator[Finding]:
    enforced = max(each.enforced_limit for each in built)
    if limit is not None and enforced < limit:
        yield Finding(
            "warning",
            f"max_episode_steps is {limit}, but the environment's own time limit ends episodes "
            f"after {enforced}. Give max_episode_steps to gym.make too.",
        )
    if any(each.spaces != built[0].spaces for each in built):
        yield Finding("fatal", "The spaces differ between tasks. Give all the same ones.")


def _of_twins(one: Any, other: Any) -> Iterator[Finding]:
    if getattr(one, "unwrapped", one) is getattr(other, "unwrapped", other):
        yield Finding(
            "fatal",
            "The same environment object is returned each time, so parallel trials would step each "
            "other's state. Build a new one in each call.",
        )


def _of_single_tasks(played: list[Recording]) -> Iterator[Finding]:
    def first(name: str) -> Any:
        return next((x for r in played if (x := getattr(r, name)) is not None), None)

    if holder := first("redrawn"):
        yield Finding(
            "fatal",
            f"The task is redrawn on reset: {holder} changed. It must last for all the episodes "
            "of a trial, so draw it outside reset. If a task should last one episode, give the "
            "environment without tasks, and set episodes_per_trial to 1.",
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
    if any(recording.fixes_global_seed for recording in played):
        yield Finding(
            "mistake",
            "reset gives a global random generator the same seed each time, which parallel trials "
            "cannot honour. Remove that, and draw from self.np_random.",
            skews=True,
        )
    elif any(recording.uses_global_generator for recording in played):
        yield Finding(
            "mistake",
            "The environment draws from a global random generator (random or np.random), which "
            "training must then reseed at every step. Use self.np_random.",
        )


def of_statistics(paths: set[str], have_effect: bool) -> list[Finding]:
    """A known wrapper's running statistics always count; others only if they `have_effect`."""
    if not (paths := {x for x in paths if have_effect or x.endswith(_OF_WRAPPERS)}):
        return []
    message = (
        f"The environment normalises with running statistics ({named(paths)}), which would start "
        "afresh in each trial and be missing from the agent. Remove that wrapper, since the agent "
        "standardises observations and rewards itself; or freeze it with "
        "update_running_mean = False."
    )
    return [Finding("fatal", message)]


def of_tasks(simulator: Simulator, drawn_at_reset: set[str]) -> Iterator[Finding]:
    family, tasks = simulator.family, simulator.tasks
    source = task_source(family, simulator.tickets[0].split)
    yield from (Finding("warning", text) for text in getattr(source, "warnings", ()))
    if callable(source):
        yield from _of_sampler(source)
    elif len(source) == 1:
        yield from _of_one_task(named(drawn_at_reset), family.episodes)
    elif not (is_one_env(family) or family.batch_size):
        seed_globals(0)
        before = global_generators()
        close_env(family.make_env(tasks[0]))
        if global_generators() != before:
            yield Finding(
                "warning",
                "make_env draws from a global random generator, so a listed task may be another "
                "environment in each trial. Derive all that it draws from the task.",
            )


def _of_sampler(sample: Any) -> Iterator[Finding]:
    def drawn() -> bytes:
        seed_globals(0)
        return cloudpickle.dumps(copy.deepcopy(sample(np.random.default_rng(0))))

    seed_globals(0)
    before, first = global_generators(), drawn()
    if before != global_generators() and not isinstance(sample, OwnSampler):
        message = "sample_task draws from a global random generator. Use the one it is given."
        yield Finding("mistake", message)
    if any(drawn() != first for _ in range(4)):
        yield Finding(
            "mistake",
            "The same seed drew different tasks, so the sampler keeps state or has a generator of "
            "its own, and each worker would go through the same series. Draw from the generator "
            "that sample_task is given.",
            skews=True,
        )


def _of_one_task(drawn_at_reset: str, episodes: int) -> Iterator[Finding]:
    if drawn_at_reset and episodes > 1:
        yield Finding(
            "warning",
            f"{ONE_TASK}, but each reset draws {drawn_at_reset}. If that is a hidden task, it "
            f"lasts one episode and a trial has {episodes}: give --episodes-per-trial 1.",
        )
    elif not drawn_at_reset:
        yield Finding(
            "warning",
            f"{ONE_TASK}, so there is nothing to adapt to, unless each reset draws a hidden one. "
            "That would last one episode, and so should a trial (--episodes-per-trial 1).",
        )


def _of_differences(simulator: Simulator, played: list[Recording], play: Any) -> Iterator[Finding]:
    tasks, source = simulator.tasks, task_source(simulator.family, simulator.tickets[0].split)
    if not callable(source) and len(source) == 1:
        return
    if len({cloudpickle.dumps(task) for task in tasks}) == 1:
        yield Finding("mistake", f"The tasks do not differ: {len(tasks)} draws were all the same.")
        return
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
    for name in [x for x in names if names[1:] and all(x in task for task in tasks)]:
        swaps = [(trial, task | {name: tasks[trial - 1][name]}) for trial, task in enumerate(tasks)]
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
        advice = "If the task can be read off it, an agent needs no memory."
        yield Finding("warning", f"{TASK_SHOWS}. {advice}")
