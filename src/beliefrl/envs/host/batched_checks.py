"""What a family on a batched simulator is, and what is wrong with it."""

import copy
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from beliefrl.envs.host.batched import build_vector, start_group
from beliefrl.envs.host.checks import Depth, Examination, of_statistics, of_tasks
from beliefrl.envs.host.conventions import (
    NO_TASK,
    global_generators,
    globals_restored,
    seed_globals,
)
from beliefrl.envs.host.family import TaskFamily, task_source
from beliefrl.envs.host.findings import NO_LIMIT, Finding
from beliefrl.envs.host.masks import source_of
from beliefrl.envs.host.observations import ObservationWriter
from beliefrl.envs.host.probe import condensed, counts_of_statistics
from beliefrl.envs.host.seeding import Seeding, is_one_env
from beliefrl.envs.host.simulator import Simulator, whole_group
from beliefrl.envs.host.vectors import Vector, row_of
from beliefrl.envs.spaces import (
    categories,
    observation_to_vector,
    random_action,
    shrink_images,
    structured,
    vector_to_action,
)
from beliefrl.envs.spec import (
    MOST_TRIAL_STEPS,
    check_spaces,
    describe_actions,
    describe_observations,
    mask_fits,
)

_SMALL_IMAGE, _OTHER_SEED, _LIMIT_SECONDS, _EPISODES, _SAMPLED = 16, 1_000_000, 5.0, 6, 60


class _Step(NamedTuple):
    observations: Any
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    info: Any
    seconds: float


def _random_steps(vector: Vector, reset: tuple[Any, Any], alike: bool) -> Iterator[_Step]:
    """The same actions each time, from what `reset` gave; if `alike`, in each row too."""
    space, rng = describe_actions(vector.action_space), np.random.default_rng(0)
    offer = vector.masks(vector.latest(*reset))
    masks = offer[1] if offer and mask_fits(offer[1].shape[1], space) else None
    while True:
        uniform = rng.random((1 if alike else vector.size, len(categories(space))))
        chosen = random_action(
            space, np.resize(uniform, (vector.size, uniform.shape[1])), np, masks
        )
        actions, started = structured(space, vector_to_action(space, chosen)), time.perf_counter()
        observations, *scalars, info = vector.step(actions)
        seconds, (rewards, *ends) = time.perf_counter() - started, map(np.ravel, scalars)
        yield _Step(observations, rewards, ends[0] != 0, ends[1] != 0, info, seconds)
        ended = np.any(ends, axis=0)
        starts = (
            vector.reset_rows(ended)
            if vector.mode == AutoresetMode.DISABLED and ended.any()
            else []
        )
        if masks is not None:
            latest = dict(enumerate(vector.latest(observations, info, ended)))
            latest |= zip(np.flatnonzero(ended).tolist(), starts, strict=False)
            masks = (vector.masks([*latest.values()]) or (None, np.ones_like(masks)))[1]


class _Recording(NamedTuple):
    outcomes: np.ndarray
    """With a row for each environment."""
    reports_success: bool
    uses_global_generator: bool
    loses_final_observations: bool
    step_seconds: float
    first_mask: Any

    def like(self, other: "_Recording") -> bool:
        return np.array_equal(self.outcomes, other.outcomes, equal_nan=True)


def _record(
    simulator: Simulator, vector: Vector, tasks: list[Any], seed: int, steps: int
) -> _Recording:
    space = shrink_images(describe_observations(vector.observation_space), _SMALL_IMAGE)
    writer, lost, seconds, success = ObservationWriter(space), [], [], False
    simulator.at(whole_group(0), 0)
    reset = start_group(simulator.family, vector, tasks, seed)
    offer = vector.masks(vector.latest(*reset))
    outcomes = [starts := writer.of_batch(reset[0], vector.size)]
    for number, step in zip(range(1, steps + 1), _random_steps(vector, reset, True), strict=False):
        simulator.at(whole_group(0), number)
        seen = writer.of_batch(step.observations, vector.size)
        ended = step.terminated | step.truncated
        moved = not np.array_equal(seen, starts)
        outcomes += [condensed(seen.T).T, step.rewards[:, None], ended[:, None]]
        seconds.append(step.seconds / vector.size)
        success |= vector.successes(step.info) is not None
        for row in np.flatnonzero(ended & (vector.mode == AutoresetMode.SAME_STEP)).tolist():
            last, said = vector.final(step.info, row)
            success |= "success" in said or "is_success" in said
            lost.append(moved and np.array_equal(observation_to_vector(space, last), seen[row]))
    now = global_generators()
    seed_globals(seed)
    uses_globals, table = now != global_generators(), np.concatenate(outcomes, axis=1, dtype=float)
    reused = len(lost) > 3 and all(lost) and "counts" not in space
    return _Recording(
        table,
        success,
        uses_globals,
        reused,
        float(np.median(seconds)),
        offer and (offer[0], offer[1][0]),
    )


def examine_batched(simulator: Simulator, depth: Depth) -> Examination:
    """Random actions on the tasks that `simulator` has drawn, on a new and on a used simulator."""
    family, size = simulator.family, simulator.family.batch_size or 1
    alike, mixed = simulator.tasks[:1] * size, (simulator.tasks * size)[:size]
    with ExitStack() as stack:
        simulator.at(whole_group(0), 0)
        one, two = build_vector(family, alike, 0), build_vector(family, alike, _OTHER_SEED)
        if not (borrowed := one.env is two.env):
            stack.callback(one.close)
            stack.callback(two.close)
        spaces = describe_observations(one.observation_space), describe_actions(one.action_space)
        check_spaces(shrink_images(spaces[0], _SMALL_IMAGE), spaces[1])
        counts, three = counts_of_statistics(one.env), one
        first = _record(simulator, one, alike, 0, depth.steps)
        statistics = {k for k, x in counts_of_statistics(one.env).items() if x != counts.get(k)}
        other = _record(simulator, two, alike, _OTHER_SEED, depth.steps)
        if not (is_one_env(family) or borrowed):
            stack.callback((three := build_vector(family, mixed, 0)).close)
        varied = _record(simulator, three, mixed, 0, depth.steps)
        repeats = first.like(_record(simulator, one, alike, 0, depth.steps))
        limit = family.max_episode_steps or three.declared_limit() or _own_limit(simulator, one)
    findings = of_statistics(statistics, not repeats) or [
        *_of_chance(family, first, other, repeats)
    ]
    findings += [*_of_outcomes(first, varied), *of_tasks(simulator, set())]
    mask, of_mask = source_of(first.first_mask, spaces[1])
    findings += [*of_mask, *[NO_LIMIT] * (limit is None)]
    if family.train_tasks != NO_TASK:
        findings += _of_setting_tasks(family, borrowed, repeats and first.like(varied))
    seeding = Seeding(
        each_step=first.uses_global_generator,
        borrowed=borrowed,
        resets_take_a_step=one.mode == AutoresetMode.NEXT_STEP,
    )
    return Examination(
        *spaces,
        max_episode_steps=limit and int(limit),
        reports_success=first.reports_success or varied.reports_success,
        seeding=seeding,
        reseeded="",
        advances=False,
        ages=False,
        signature=[float(np.abs(varied.outcomes).sum())] if repeats else [],
        step_seconds=first.step_seconds,
        findings=findings,
        # Copies of one that ignores its seed would all go through the same chance.
        workers=1 if one.has_processes or not repeats else None,
        mask=mask,
    )


def _of_chance(
    family: TaskFamily, first: _Recording, other: _Recording, repeats: bool
) -> Iterator[Finding]:
    if not repeats and first.like(other) and not is_one_env(family):
        yield Finding(
            "fatal",
            "The simulator ignores the seed of its reset, and each new one goes through the same "
            "chance. Let reset seed it, or build it with seed=np.random.randint(2**31).",
        )
    elif not repeats:
        yield Finding(
            "mistake",
            "The same seed gave other steps on a simulator that was used before, so it keeps state "
            "across resets or has a generator that the seed does not govern. Runs will not repeat.",
            skews=True,
        )
    elif not first.like(other) and len(first.outcomes) > 1 and not np.ptp(first.outcomes, 0).any():
        yield Finding(
            "mistake",
            "All environments of the batch go through the same chance, so their trials are not "
            "independent. Give each its own draws.",
            skews=True,
        )


def _of_outcomes(*recordings: _Recording) -> Iterator[Finding]:
    if not all(np.isfinite(x.outcomes).all() for x in recordings):
        yield Finding("fatal", "An observation or reward is not finite under random actions.")
    if all(x.loses_final_observations for x in recordings):
        yield Finding(
            "mistake",
            "Each episode's final observation is the first of the next, so reset overwrites the "
            "array that step returned. Return a copy.",
            skews=True,
        )


def _of_setting_tasks(family: TaskFamily, borrowed: bool, same: bool) -> Iterator[Finding]:
    source = task_source(family, "train")
    if borrowed and family.set_task is None:
        yield Finding(
            "fatal",
            "make_env returns the same simulator each time, so the tasks never reach it. Give "
            "set_task(simulator, tasks), or build a new one in each call.",
        )
    elif same and family.batch_size != 1 and (callable(source) or len(source) > 1):
        yield Finding(
            "warning",
            "The tasks do not differ in behaviour: they had no effect on observations or rewards "
            "under random actions. They may just have missed a sparse reward.",
        )


def _own_limit(simulator: Simulator, vector: Vector) -> int | None:
    """Where episodes are truncated, or all end, always after the same number of steps."""
    deadline, ages = time.monotonic() + _LIMIT_SECONDS, np.zeros(vector.size, int)
    lengths: list[int] = []
    for number, step in enumerate(_random_steps(vector, vector.reset(0), False), 1):
        simulator.at(whole_group(0), number)
        ages, ended = ages + 1, step.terminated | step.truncated
        lengths += ages[ended].tolist()
        if step.truncated.any():
            return max(lengths) if (ages[step.truncated] == max(lengths)).all() else None
        ages[ended] = -(vector.mode == AutoresetMode.NEXT_STEP)
        if len(lengths) >= _EPISODES * vector.size and len(set(lengths)) == 1:
            return lengths[0]
        if time.monotonic() > deadline or number > MOST_TRIAL_STEPS:
            break
    return None


def sample_batched_states(family: TaskFamily, steps: int) -> list[tuple[Any, Any]]:
    """Observations with their infos, from a training task. The first begins an episode."""
    source = task_source(family, "train")
    task = source(np.random.default_rng(0)) if callable(source) else source[0]
    tasks = [task] * (family.batch_size or 1)
    with globals_restored():
        vector, other = (build_vector(family, tasks, 0) for _ in range(2))
        observations, info = start_group(family, vector, tasks, 0)
        states = [(copy.deepcopy(row_of(observations, 0)), vector.first_info(info, 0))]
        for _, step in zip(
            range(min(steps, _SAMPLED) - 1),
            _random_steps(vector, (observations, info), False),
            strict=False,
        ):
            if step.terminated[0] or step.truncated[0]:
                break
            states.append((copy.deepcopy(row_of(step.observations, 0)), vector.info(step.info, 0)))
        if vector.env is not other.env:
            vector.close()
            other.close()
    return states
