"""Collecting trials from Python environments, with the policy acting in their workers."""

import copy
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from beliefrl.collection.actors import Actors
from beliefrl.collection.fleet import Fleet
from beliefrl.core.collector import Drawn, Request
from beliefrl.core.policy import Policy
from beliefrl.core.trials import Transition, Trials, sum_by_episode
from beliefrl.envs.classes import deal, name_classes
from beliefrl.envs.host.checks import QUICK, Examination
from beliefrl.envs.host.choosing import Actor, Arrays, RandomActor
from beliefrl.envs.host.family import POSES, GridFamily, LabelledFamily, TaskFamily, task_source
from beliefrl.envs.host.filming import film
from beliefrl.envs.host.findings import IGNORES_MASK
from beliefrl.envs.host.members import Call
from beliefrl.envs.host.plants import PlantSimulator
from beliefrl.envs.host.playing import VALID
from beliefrl.envs.host.pool import Noise, Pool, examine_family, start_actors, start_pool
from beliefrl.envs.host.simulator import Simulator, Ticket, task_numbers
from beliefrl.envs.labelling import Labeller
from beliefrl.envs.names import names_of
from beliefrl.envs.spaces import shrink_images
from beliefrl.envs.spec import References, Spec, Split, with_mask
from beliefrl.errors import BeliefRLError, EnvironmentFailure, UsageError, warn
from beliefrl.machine import usable_cores
from beliefrl.settings.values import read_range

# Below this much work in a batch, starting and feeding a worker costs more than it saves.
_WORTH_A_WORKER_SECONDS, _OWN_SECONDS_PER_STEP, _CHEAP_STEP = 5e-3, 5e-6, 30e-6
_RANDOM_TRIALS, _RANDOM_FRAMES = 64, 8000
_OWN_LIMIT = (
    "The family is continuing, but its environment ends runs by a time limit of its own (it gave "
    "truncated=True). Training cannot see what comes after that. Remove the limit."
)


@dataclass(frozen=True, kw_only=True)
class HostOptions:
    task_counts: dict[Split, int | None]
    workers: int | None
    timeout: float
    image_size: int
    ray: str | None = None
    overlap: bool = False
    """Whether an update runs while trials are collected."""
    masks: bool = True
    """Whether an action mask is read, if the family has one."""


class HostCollector:
    """Examines a Python family, and plays a policy on it in this process or in workers."""

    def __init__(self, family: TaskFamily, options: HostOptions) -> None:
        self.family, self.options = family, options
        try:
            self.examination, tasks = examine_family(
                family, QUICK, options.timeout, in_worker=options.workers != 0
            )
        except EnvironmentFailure as error:
            raise UsageError(str(error)) from None
        if fatal := [x.message for x in self.examination.findings if x.severity == "fatal"]:
            raise UsageError(" ".join(fatal))
        self.warnings = [finding.message for finding in self.examination.findings]
        self.warnings += [IGNORES_MASK] * bool(self.examination.mask and not options.masks)
        self.caveats = [x.message for x in self.examination.findings if x.skews]
        self.signature, self.seeding = self.examination.signature, self.examination.seeding
        self.spec = describe(family, options, self.examination, tasks)
        self.names = names_of(family, self.spec)
        self._pool: Pool | None = None
        self._actors, self._told_of_limit = Actors(self.spec), False
        self.acting_share = 0.0
        """Of the last batch's time, the share that went into choosing actions."""

    def collect(self, policy: Policy, request: Request) -> Trials:
        return self._collect(policy, request, self._draw(request), [])[0]

    def collect_on(self, policy: Policy, request: Request, fleet: Fleet) -> Trials:
        """The next window of each unit of a continuing plant, or the first of a new one."""
        rng = np.random.default_rng([*request.key, 1])
        units = fleet.latest.renewed(request.task_ids, self.tickets(request), rng)
        request = request._replace(task_ids=units.origins[:, 0])
        tasks, carried = self._draw(request, units.tickets()), [units.ages > 0, units.memory]
        trials, memory = self._collect(policy, request, tasks, carried)
        lasted = self._ask(PlantSimulator.lasted)
        if (~lasted & trials.steps.truncated.any(axis=1)).any() and not self._told_of_limit:
            self._told_of_limit = True
            warn(_OWN_LIMIT)
        lost = fleet.ran_away(units.ages, np.asarray(trials.steps.reward).sum(axis=1))
        fleet.latest = units.after(np.asarray(trials.steps.action), lasted & ~lost, memory)
        return trials

    def longer(self, steps: int) -> "HostCollector":
        """For a continuing plant: a collector with windows of so many steps. This one is closed."""
        self.close()
        other = copy.copy(self)
        other.spec = replace(self.spec, max_episode_steps=steps)
        other._actors = Actors(other.spec)
        return other

    def tasks_of(self, request: Request, trials: Trials) -> list[Drawn]:
        tasks = self._ask(Simulator.plain_tasks)
        changes = self._ask(PlantSimulator.changes) if self.spec.change_every else [()] * len(tasks)
        return [*map(Drawn, tasks, (x.seed for x in self.tickets(request)), changes)]

    def label_with(self, labeller: Labeller) -> None:
        self.close()
        fields: dict[str, Any] = vars(self.family) | {"labeller": labeller}
        self.family = LabelledFamily(**fields)

    def references(self, split: Split = "test") -> References:
        rng = np.random.default_rng(0)
        if classes := self.spec.class_count(split):
            count = min(_RANDOM_TRIALS, 1 + _RANDOM_FRAMES // self.spec.trial_steps)
            ids = deal(rng, self.spec, split, classes * -(-count // classes))
        elif (listed := self.spec.task_count(split) or 1) > _RANDOM_TRIALS:
            ids = rng.choice(listed, _RANDOM_TRIALS, replace=False)
        else:
            ids = rng.permutation(np.arange(listed * -(-_RANDOM_TRIALS // listed)) % listed)
        request = Request(np.zeros(2, np.uint32), split, ids, deterministic=False, trimmed=True)
        given = 0

        def draws(steps: int) -> Arrays:
            nonlocal given
            shape = (steps - given, len(ids), len(self.spec.action_categories))
            given = steps
            return [rng.random(shape).swapaxes(0, 1)]

        trials, *_ = self._play(request, self._draw(request), RandomActor(self.spec), draws, True)
        returns = sum_by_episode(trials, trials.steps.reward, self.spec.episodes_per_trial)
        return {"random": returns.mean(axis=0).tolist()}

    def film(self, request: Request, row: int, steps: Transition, times: list[int]) -> Any:
        """Pictures of a trial that `request` played; None if the environment gives none."""
        played = (np.asarray(steps.action), np.asarray(steps.next_observation))
        try:
            with closing(start_pool(self.family, 1, self.options.timeout, required=True)) as pool:
                pool.draw([self.tickets(request)[row]])
                return pool.broadcast(film, self.spec, self.seeding, played, times)[0]
        except BeliefRLError:
            return None

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
            self._pool = None

    def _collect(
        self, policy: Policy, request: Request, tasks: Any, carried: Arrays
    ) -> tuple[Trials, Any]:
        actor, noise, translation = self._actors.of(policy, request, tasks, carried)
        trials, notes, memory = self._play(request, tasks, actor, noise, translation.by_trial)
        extras, imagined = jax.tree.unflatten(translation.notes, notes)
        return trials._replace(extras=extras, info=trials.info | imagined), memory

    def _ask(self, question: Call) -> np.ndarray:
        """Calls `question` on the simulators, for one answer for each trial of the last batch."""
        assert self._pool is not None
        with self._pool.in_use():
            return self._pool.joined(self._pool.broadcast(question))

    def _draw(
        self, request: Request, tickets: list[Ticket] | None = None
    ) -> Float[np.ndarray, "trial task"]:
        if self._pool is None:
            self._pool = self._start_pool(len(request.task_ids))
        with self._pool.in_use():
            drawn = self._pool.draw(tickets or self.tickets(request), self._classes(request))
        return self._task_vectors(drawn)

    def _classes(self, request: Request) -> list[str] | None:
        """Each trial's class, to balance the workers. None for units, which cannot move."""
        if not (names := self.spec.classes_of(request.split)) or self.spec.continuing:
            return None
        return [names[task % len(names)] for task in request.task_ids]

    def _play(
        self, request: Request, tasks: Any, actor: Actor, noise: Noise, by_trial: bool
    ) -> tuple[Trials, list[Any], Any]:
        """Plays the batch last drawn. Also gives the actor's notes and, if continuing, memories."""
        pool, spec = self._pool, self.spec
        assert pool is not None
        info: Any = {}
        with pool.in_use():
            parts = pool.play(spec, self.seeding, actor, noise, by_trial)
            if classes := self._classes(request):
                pool.note_costs(classes)
            longest = max(played.columns[0].shape[1] for _, played in parts)
            size = (len(tasks), longest if request.trimmed else spec.trial_steps)
            if isinstance(self.family, LabelledFamily):
                info["labels"] = pool.joined(pool.broadcast(Simulator.labels, size[1]))
            if isinstance(self.family, GridFamily):
                info[POSES] = pool.joined(pool.broadcast(Simulator.poses, size[1]))
        columns: Any = [np.zeros((*size, *x.shape[2:]), x.dtype) for x in parts[0][1].columns]
        for rows, played in parts:
            for column, part in zip(columns, played.columns, strict=True):
                column[rows, : part.shape[1]] = part
        self.acting_share = float(np.mean([x.acting_seconds / x.seconds for _, x in parts]))
        steps, (valid, success, *notes) = Transition(*columns[:VALID]), columns[VALID:]
        if self.examination.reports_success:
            info["success"] = success
        ids: Any = np.asarray(request.task_ids, np.int32)
        memories = {
            row: np.concatenate([x[i].ravel() for x in played.memory], dtype=np.float32)
            for rows, played in parts
            for i, row in enumerate(rows if played.memory else ())
        }
        memory = np.array([memories[row] for row in sorted(memories)])
        return Trials(steps, valid, tasks, ids, info, None), notes, memory

    def _task_vectors(self, tasks: list[Any]) -> Any:
        size = self.spec.task_size
        if not size:
            return np.zeros((len(tasks), 0), np.float32)
        if any(np.size(task) != size or task is None for task in tasks):
            raise UsageError(f"Every task must be {size} finite numbers, as the first were.")
        return np.array(tasks, np.float32)

    def tickets(self, request: Request) -> list[Ticket]:
        tasks = request.task_ids
        task_seeds, seeds = np.random.default_rng(request.key).integers(2**31, size=(2, len(tasks)))
        if request.task_key is not None:
            task_seeds = np.random.default_rng(request.task_key).integers(2**31, size=len(tasks))
        if size := self.family.batch_size:
            # A batched simulator takes one seed, and gives its rows that one and those after it.
            rows = np.arange(len(seeds))
            seeds = seeds[rows - rows % size] % (2**31 - size) + rows % size
        tasks = task_numbers(self.family, self.spec, request.split, tasks, task_seeds)
        return [Ticket(request.split, int(t), int(s)) for t, s in zip(tasks, seeds, strict=True)]

    def _start_pool(self, batch: int) -> Pool:
        family, options = self.family, self.options
        if options.ray and options.workers != 0:
            return start_actors(family, options.ray, options.workers, batch, options.timeout)
        return start_pool(family, self._worker_count(batch), options.timeout, bool(options.workers))

    def _worker_count(self, batch: int) -> int:
        if self.options.workers is not None:
            return self.options.workers
        if self.examination.workers is not None:
            return self.examination.workers
        steps = batch * self.spec.trial_steps
        work = steps * (self.examination.step_seconds + _OWN_SECONDS_PER_STEP)
        groups = -(-batch // (self.family.batch_size or 1))
        workers = min(usable_cores(), groups, int(work / _WORTH_A_WORKER_SECONDS))
        if workers > 1 and self.options.overlap and self.examination.step_seconds < _CHEAP_STEP:
            # The update then takes as long as collecting does, and is better left its own core.
            return min(workers, usable_cores() - 1)
        return workers if workers > 1 else 0


def describe(
    family: TaskFamily, options: HostOptions, examination: Examination, tasks: list[Any]
) -> Spec:
    counts, listed = {}, {}
    for split, asked in options.task_counts.items():
        source = task_source(family, split)
        if asked is not None and not callable(source):
            raise UsageError(f"This family lists its own tasks. Leave out run.{split}_tasks.")
        counts[split] = asked if callable(source) else len(source)
        listed[split] = None if callable(source) else source
    sizes = {0 if task is None else task.size for task in tasks}
    same = task_source(family, "train") is task_source(family, "test")
    assert examination.max_episode_steps is not None
    seen = shrink_images(examination.observation_space, options.image_size)
    mask = examination.mask if options.masks else None
    return Spec(
        observation_space=with_mask(seen, examination.action_space, mask),
        action_space=examination.action_space,
        episodes_per_trial=family.episodes,
        max_episode_steps=examination.max_episode_steps,
        task_size=sizes.pop() if len(sizes) == 1 else 0,
        train_tasks=counts["train"],
        test_tasks=counts["test"],
        holds_out_tasks=not same or any(options.task_counts.values()),
        reward_range=read_range("reward_range", family.reward_range),
        task_classes=name_classes(family.task_class, listed),
        continuing=family.continuing,
        change_every=family.change_every,
        shows_reward=family.shows_reward,
    ).check_size()
