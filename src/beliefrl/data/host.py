"""Collecting trials from Python environments, around one compiled, batched policy step."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from beliefrl.data.acting import Policy, Request
from beliefrl.data.batched import BatchedPolicy
from beliefrl.data.trials import Transition, Trials, sum_by_episode
from beliefrl.envs.classes import deal, name_classes
from beliefrl.envs.host.checks import QUICK, Examination
from beliefrl.envs.host.family import POSES, GridFamily, LabelledFamily, TaskFamily, task_source
from beliefrl.envs.host.filming import film
from beliefrl.envs.host.pool import Pool, examine_family, start_actors, start_pool
from beliefrl.envs.host.simulator import Packed, Simulator, Stepped, Ticket
from beliefrl.envs.labelling import Labeller
from beliefrl.envs.spaces import random_action, shrink_images
from beliefrl.envs.spec import References, Spec, Split
from beliefrl.errors import BeliefRLError, EnvironmentFailure, UsageError
from beliefrl.machine import usable_cores
from beliefrl.settings.values import read_range

# Below this much work in a batched step, talking to workers costs more than they save.
_WORTH_WORKERS_SECONDS = 250e-6
_OWN_SECONDS_PER_STEP = 2e-6
_RANDOM_TRIALS, _RANDOM_FRAMES = 64, 8000
Choose = Callable[[Packed], Float[np.ndarray, "trial action"]]


@dataclass(frozen=True, kw_only=True)
class HostOptions:
    task_counts: dict[Split, int | None]
    workers: int | None
    timeout: float
    image_size: int
    ray: str | None = None


class HostCollector:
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
        self.caveats = [x.message for x in self.examination.findings if x.skews]
        self.signature, self.seeding = self.examination.signature, self.examination.seeding
        self.spec = describe(family, options, self.examination, tasks)
        self._pool: Pool | None = None
        self._batched = BatchedPolicy(self.spec)

    def collect(self, policy: Policy, request: Request) -> Trials:
        def start(tasks: np.ndarray) -> Choose:
            self._batched.begin(policy, request, tasks)
            return self._batched.choose

        trials, last = self._play(request, start)
        extras, imagined = self._batched.finish(last, trials.valid)
        return trials._replace(extras=extras, info=trials.info | imagined)

    def label_with(self, labeller: Labeller) -> None:
        self.close()
        fields: dict[str, Any] = vars(self.family) | {"labeller": labeller}
        self.family = LabelledFamily(**fields)

    def references(self, split: Split = "test") -> References:
        rng, space = np.random.default_rng(0), self.spec.action_space
        if classes := self.spec.class_count(split):
            count = min(_RANDOM_TRIALS, 1 + _RANDOM_FRAMES // self.spec.trial_steps)
            ids = deal(rng, self.spec, split, classes * -(-count // classes))
        elif (listed := self.spec.task_count(split) or 1) > _RANDOM_TRIALS:
            ids = rng.choice(listed, _RANDOM_TRIALS, replace=False)
        else:
            ids = rng.permutation(np.arange(listed * -(-_RANDOM_TRIALS // listed)) % listed)
        request = Request(np.zeros(2, np.uint32), split, ids, deterministic=False)
        shape = (len(ids), len(self.spec.action_categories))
        trials, _ = self._play(
            request, lambda tasks: lambda last: random_action(space, rng.random(shape))
        )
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

    def _play(
        self, request: Request, start: Callable[[np.ndarray], Choose]
    ) -> tuple[Trials, Packed]:
        """Also returns the last outcome, which no choice has seen."""
        spec, count = self.spec, len(request.task_ids)
        if self._pool is None:
            self._pool = self._start_pool(count)
        pool, width = self._pool, Stepped.width(len(spec.observation_categories))
        outcomes = np.zeros((spec.trial_steps + 1, count, width), np.float32)
        actions = np.zeros((spec.trial_steps, count, len(spec.action_categories)), np.float32)
        going_on = Stepped.view(outcomes).going_on
        names = spec.classes_of(request.split)
        classes = [names[task % len(names)] for task in request.task_ids] if names else None
        with pool.in_use():
            tasks = self._task_vectors(pool.draw(self.tickets(request), classes))
            outcomes[0] = pool.joined(pool.broadcast(Simulator.begin, spec, self.seeding))
            choose, last = start(tasks), outcomes[0]
            for time in range(spec.trial_steps):
                if not np.count_nonzero(going_on[time]):
                    break
                actions[time] = choose(outcomes[time])
                last = outcomes[time + 1] = pool.scatter(Simulator.step, actions[time])
            if classes:
                pool.note_costs(classes)
            info: Any = {}
            if isinstance(self.family, LabelledFamily):
                info["labels"] = pool.joined(pool.broadcast(Simulator.labels))
            if isinstance(self.family, GridFamily):
                info[POSES] = pool.joined(pool.broadcast(Simulator.poses))
        before, after = (Stepped.view(x.swapaxes(0, 1)) for x in (outcomes[:-1], outcomes[1:]))
        valid: Any = before.going_on > 0
        steps: Any = [
            np.where(valid[..., None], before.observation, 0),
            np.where(valid[..., None], actions.swapaxes(0, 1), 0),
            after.reward,
            after.next_observation,
            after.terminated > 0,
            after.truncated > 0,
        ]
        if self.examination.reports_success:
            info["success"] = after.success
        ids: Any = np.asarray(request.task_ids, np.int32)
        trials = Trials(Transition(*steps), valid, tasks, ids, info, None)
        return jax.tree.map(np.ascontiguousarray, trials), last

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
        if self.spec.task_count(request.split) is None:
            tasks = task_seeds
        elif callable(task_source(self.family, request.split)):
            # A fixed sample: the seeds of the two splits never meet.
            tasks = 2 * tasks + (request.split == "test")
        return [Ticket(request.split, int(t), int(s)) for t, s in zip(tasks, seeds, strict=True)]

    def _start_pool(self, batch: int) -> Pool:
        family, options = self.family, self.options
        if options.ray and options.workers != 0:
            return start_actors(family, options.ray, options.workers, batch, options.timeout)
        return start_pool(family, self._worker_count(batch), options.timeout, bool(options.workers))

    def _worker_count(self, batch: int) -> int:
        if self.options.workers is not None:
            return self.options.workers
        work = batch * (self.examination.step_seconds + _OWN_SECONDS_PER_STEP)
        workers = min(usable_cores(), batch, int(2 * work / _WORTH_WORKERS_SECONDS))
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
    return Spec(
        observation_space=shrink_images(examination.observation_space, options.image_size),
        action_space=examination.action_space,
        episodes_per_trial=int(family.episodes_per_trial),
        max_episode_steps=examination.max_episode_steps,
        task_size=sizes.pop() if len(sizes) == 1 else 0,
        train_tasks=counts["train"],
        test_tasks=counts["test"],
        holds_out_tasks=not same or any(options.task_counts.values()),
        reward_range=read_range("reward_range", family.reward_range),
        task_classes=name_classes(family.task_class, listed),
    ).check_size()
