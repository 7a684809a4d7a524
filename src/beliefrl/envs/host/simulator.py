"""Playing several trials in step with each other. Each worker has one of these."""

import math
import reprlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from beliefrl.envs.host.contents import Generators, generators, reseed
from beliefrl.envs.host.conventions import (
    close_env,
    five_values,
    one_number,
    seed_globals,
    time_limit,
    two_values,
)
from beliefrl.envs.host.family import POSES, GridFamily, LabelledFamily, TaskFamily, task_source
from beliefrl.envs.host.masks import Asker, asker, mask_beside
from beliefrl.envs.host.observations import ObservationWriter
from beliefrl.envs.host.seeding import Seeding, build, start_trial
from beliefrl.envs.labelling import LabelLog
from beliefrl.envs.parameters import plain
from beliefrl.envs.spaces import (
    action_scaling,
    categories,
    checked,
    checked_mask,
    has_appended_mask,
    observation_to_vector,
    structured,
    task_to_vector,
    vector_to_action,
)
from beliefrl.envs.spec import Spec, Split
from beliefrl.errors import UsageError


class _Brief(reprlib.Repr):
    def repr_ndarray(self, array: np.ndarray, level: int) -> str:
        # NumPy's own takes as long as a short trial does.
        return (
            self.repr1(array.tolist(), level) if array.size <= self.maxlist else repr(array)[:200]
        )


_BRIEF = _Brief()
_BRIEF.maxdict = _BRIEF.maxlist = _BRIEF.maxtuple = 12
_BRIEF.maxother = _BRIEF.maxstring = 200
NO_TRIAL, RESETTING, _SCALARS = -1, -1, 5
_NUMBERS = (float, int, np.floating)
Packed = Float[np.ndarray, "trial width"]


class Ticket(NamedTuple):
    """All that decides one trial, whichever worker plays it."""

    split: Split
    task: int
    """The task's place in its list, or the seed that draws it."""
    seed: int
    past: Any = ()
    """The actions that a continuing plant's unit has taken in earlier windows."""
    lives_on: bool = False
    """Whether it will be asked for another window."""

    @property
    def age(self) -> int:
        return len(self.past)


def task_numbers(family: TaskFamily, spec: Spec, split: Split, places: Any, seeds: Any) -> Any:
    """For tickets: the places in a list of tasks, or else the seeds that draw them."""
    if spec.task_count(split) is None:
        return seeds
    # A fixed sample: the seeds of the two splits never meet.
    return 2 * places + (split == "test") if callable(task_source(family, split)) else places


class Stepped(NamedTuple):
    """What a step led to; zeros for the trials that are over. It travels as one array."""

    next_observation: Float[np.ndarray, "*batch observation"]
    observation: Float[np.ndarray, "*batch observation"]
    """The one to act in next: a reset observation after an episode's end."""
    reward: Float[np.ndarray, "*batch"]
    terminated: Float[np.ndarray, "*batch"]
    truncated: Float[np.ndarray, "*batch"]
    success: Float[np.ndarray, "*batch"]
    going_on: Float[np.ndarray, "*batch"]
    """1 if the trial has another step, 0 if not, and RESETTING if a reset takes a step first."""

    @staticmethod
    def width(observation_size: int) -> int:
        return 2 * observation_size + _SCALARS

    @staticmethod
    def view(packed: Any) -> "Stepped":
        size = (packed.shape[-1] - _SCALARS) // 2
        scalars = [packed[..., column] for column in range(-_SCALARS, 0)]
        return Stepped(packed[..., :size], packed[..., size : 2 * size], *scalars)


def whole_group(first: int) -> int:
    """Stands for all the trials of a batched simulator in `whereabouts`. It is its own inverse."""
    return NO_TRIAL - 1 - first


class Simulator:
    """Steps one worker's share of a batch of trials, with an environment for each."""

    def __init__(self, family: TaskFamily, whereabouts: Int[np.ndarray, "2"]) -> None:
        """`whereabouts` is kept at (trial, step), so that a failure can be placed from outside."""
        self.family, self.whereabouts = family, whereabouts.data
        self.tickets: Sequence[Ticket] = ()
        self.tasks: list[Any] = []
        self.go_on: Callable[..., Any] = lambda *given: []
        """Plays on, if the policy acts in here."""
        self._envs: dict[int, Any] = {}
        self._askers: dict[int, Asker] = {}
        self.spares: list[Any] = []
        """Environments that others keep between calls, to be closed with these."""
        self._shared: dict[int, Generators] = {}
        self._seconds: list[float] = []

    def draw(self, tickets: Sequence[Ticket]) -> list[tuple[str, Any]]:
        """Choose the tasks. Returns each as text, and as a vector if it is made of numbers."""
        self.at(NO_TRIAL, 0)
        self.tickets, self.tasks = tickets, [self.task_of(x.split, x.task) for x in tickets]
        return [(_BRIEF.repr(task), _numbers(task)) for task in self.tasks]

    def task_of(self, split: Split, number: int) -> Any:
        if not callable(source := task_source(self.family, split)):
            return source[number % len(source)]
        seed_globals(number)
        return source(np.random.default_rng(number))

    def plain_tasks(self) -> np.ndarray:
        return np.fromiter(map(plain, self.tasks), object, len(self.tasks))

    def groups(self) -> list[slice]:
        """The trials that are stepped together."""
        return [slice(None)] if self.tasks else []

    def require_lockstep(self, spec: Spec, seeding: Seeding) -> None:
        """Refuses, unless each step can be one of all the trials that go on."""

    def begin(
        self, spec: Spec, seeding: Seeding, group: slice | None = None, same_tasks: bool = False
    ) -> Packed:
        """The first observations. With `same_tasks`, the last batch's environments play again."""
        self._spec, self._seeding = spec, seeding
        count, space = len(self.tasks), spec.observation_space
        self._playing, self._time = list(range(count)), 0
        self._steps, self._episodes = [0] * count, [0] * count
        self._seconds = [0.0] * count
        self._writer = ObservationWriter(space)
        self._size = len(categories(space))
        self._scaling = action_scaling(spec.action_space)
        self._start_labels(spec)
        on_grid = isinstance(self.family, GridFamily)
        self._poses = np.zeros((count, spec.trial_steps, 2, 3), np.float32) if on_grid else None
        packed = np.zeros((count, Stepped.width(self._size)), np.float32)
        _, observations, *_, going_on = Stepped.view(packed)
        for trial in range(count):
            self.at(trial, 0)
            observations[trial] = self._start(trial, same_tasks)
        self._check(observations, np.zeros(count))
        self._check_masks(observations, self._playing)
        going_on[:] = 1
        return packed

    def step(self, vectors: Float[np.ndarray, "trial action"]) -> Packed:
        spec, whereabouts, steps, write = self._spec, self.whereabouts, self._steps, self._writer
        actions = vector_to_action(spec.action_space, vectors, np, self._scaling)
        if "layout" in spec.action_space:
            actions = [structured(spec.action_space, row) for row in actions]
        appends = has_appended_mask(spec.observation_space)
        packed = np.zeros((len(vectors), Stepped.width(self._size)), np.float32)
        following, observations, rewards, *flags = Stepped.view(packed)
        terminations, truncations, successes, going_on = flags
        whereabouts[1] = self._time = self._time + 1
        resets, envs, limit, put = {}, self._envs, spec.max_episode_steps, write.put
        reseeds, timed = self._seeding.each_step, self.family.task_class is not None
        for trial in self._playing:
            whereabouts[0], env = trial, envs[trial]
            if reseeds:
                ticket = self.tickets[trial]
                seed_globals(seed := ticket.seed * 1_000_003 + ticket.age + self._time)
                reseed(self._shared[trial], seed)
            steps[trial] += 1
            at_limit, started = steps[trial] >= limit, timed and perf_counter()
            stepped = env.step(actions[trial])
            if timed:
                self._seconds[trial] += perf_counter() - started
            observation, reward, terminated, truncated, info = (
                stepped if len(stepped) == 5 else five_values(stepped, at_limit)
            )
            put(following, trial, observation)
            rewards[trial] = reward if isinstance(reward, _NUMBERS) else one_number(reward)
            if self._labels:
                self._labels.stepped(
                    trial, self._time - 1, observation, float(rewards[trial]), info
                )
            if self._poses is not None:
                self._poses[trial, self._time - 1] = info[POSES]
            if info:
                successes[trial] = bool(info.get("success", info.get("is_success", False)))
            if appends:
                # An episode's last state need not have a mask.
                following[trial, spec.mask] = (
                    1 if terminated or truncated else self._mask(trial, info)
                )
            if terminated or truncated or at_limit:
                if not (terminated or truncated):
                    self._cut_off(trial)
                terminations[trial], truncations[trial] = bool(terminated), not terminated
                steps[trial] = 0
                self._episodes[trial] += 1
                if self._episodes[trial] < spec.episodes_per_trial:
                    resets[trial] = self._started(trial, *two_values(env.reset()))
        write.finish(following, self._playing)
        self._check(following, rewards)
        observations[:] = following
        if resets:
            observations[list(resets)] = list(resets.values())
            self._check(observations, rewards)
        self._playing = [t for t in self._playing if self._episodes[t] < spec.episodes_per_trial]
        going_on[self._playing] = 1
        self._check_masks(observations, self._playing)
        return packed

    def env_of(self, trial: int) -> Any:
        return self._envs[trial]

    def seconds(self) -> Float[np.ndarray, " trial"]:
        return np.array(self._seconds)

    def labels(self, steps: int) -> Float[np.ndarray, "trial time 2 label"] | None:
        return self._labels.table[:, :steps] if self.tasks and self._labels else None

    def poses(self, steps: int) -> Float[np.ndarray, "trial time 2 3"] | None:
        return self._poses[:, :steps] if self.tasks and self._poses is not None else None

    def close(self) -> None:
        for env in (*self._envs.values(), *self.spares):
            close_env(env)

    def at(self, trial: int, step: int) -> None:
        self.whereabouts[0], self.whereabouts[1] = trial, step

    def _start(self, trial: int, same_tasks: bool) -> Any:
        """Returns the first observation."""
        family, task, seed = self.family, self.tasks[trial], self.tickets[trial].seed
        if trial not in self._envs or not (same_tasks or family.set_task):
            close_env(self._envs.pop(trial, None))
            self._envs[trial] = build(family, task, seed)
        first = start_trial(family, self._envs[trial], task, seed, self._seeding)
        self._hold(trial)
        return self._started(trial, *first)

    def _hold(self, trial: int) -> None:
        """Notes what each step needs of a trial's environment."""
        env, shared = self._envs[trial], self._seeding.shared
        if self._spec.mask is not None:
            self._askers[trial] = asker(env)
        held = generators(env) if shared else {}
        self._shared[trial] = {path: held[path] for path in shared & held.keys()}

    def _cut_off(self, trial: int) -> None:
        """An episode has reached our limit, and not one of its own."""
        self._require_limit(time_limit(self._envs[trial]))

    def _start_labels(self, spec: Spec) -> None:
        labeller = self.family.labeller if isinstance(self.family, LabelledFamily) else None
        self._labels = LabelLog(labeller, len(self.tasks), spec.trial_steps) if labeller else None

    def _require_limit(self, declared: int | None) -> None:
        """Refuses to cut an episode at a limit that was only inferred from other episodes."""
        limit = self._spec.max_episode_steps
        if self.family.max_episode_steps is None and (declared or math.inf) > limit:
            raise UsageError(
                f"An episode went on after {limit} steps, which the first ones had shown as the "
                "time limit. Set max_episode_steps to the longest that an episode can be."
            )

    def _started(self, trial: int, observation: Any, info: Any) -> Any:
        if self._labels:
            self._labels.started(trial, self._time, observation, info)
        # A copy, since the environment may reuse the array.
        vector = np.array(observation_to_vector(self._spec.observation_space, observation))
        if has_appended_mask(self._spec.observation_space):
            vector[self._spec.mask] = self._mask(trial, info)
        return vector

    def _mask(self, trial: int, info: Any) -> Any:
        return mask_beside(self._spec.observation_space["mask"], self._askers[trial], info)

    def _check_masks(self, observations: np.ndarray, playing: Any) -> None:
        if self._spec.mask is not None:
            checked_mask(self._spec.action_space, observations[playing, self._spec.mask])

    def _check(self, observations: np.ndarray, rewards: np.ndarray, first: int = 0) -> None:
        """The whole batch at once; only a bad one is searched for its trial."""
        space = self._spec.observation_space
        with suppress(ValueError):
            checked(space, observations, "observation")
            if np.isfinite(rewards).all():
                return
        for trial, (observation, reward) in enumerate(
            zip(observations, rewards, strict=True), first
        ):
            self.whereabouts[0] = trial
            checked(space, observation, "observation")
            if not np.isfinite(reward):
                raise ValueError(f"The reward is {reward}, which is not finite.")


def _numbers(task: Any) -> Any:
    try:
        vector = task_to_vector(task)
    except (TypeError, ValueError):
        return None
    return vector if np.isfinite(vector).all() else None
