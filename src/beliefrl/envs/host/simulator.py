"""Playing several trials in step with each other. Each worker has one of these."""

import math
import reprlib
from collections.abc import Sequence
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
from beliefrl.envs.host.seeding import Seeding, build, start_trial
from beliefrl.envs.labelling import LabelLog
from beliefrl.envs.spaces import (
    action_scaling,
    categories,
    checked,
    observation_to_vector,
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
NO_TRIAL, _SCALARS = -1, 5
Packed = Float[np.ndarray, "trial width"]


class Ticket(NamedTuple):
    """All that decides one trial, whichever worker plays it."""

    split: Split
    task: int
    """The task's place in its list, or the seed that draws it."""
    seed: int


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
    """Whether the trial has another step."""

    @staticmethod
    def width(observation_size: int) -> int:
        return 2 * observation_size + _SCALARS

    @staticmethod
    def view(packed: Any) -> "Stepped":
        size = (packed.shape[-1] - _SCALARS) // 2
        scalars = [packed[..., column] for column in range(-_SCALARS, 0)]
        return Stepped(packed[..., :size], packed[..., size : 2 * size], *scalars)


class Simulator:
    def __init__(self, family: TaskFamily, whereabouts: Int[np.ndarray, "2"]) -> None:
        """`whereabouts` is kept at (trial, step), so that a failure can be placed from outside."""
        self.family, self.whereabouts = family, whereabouts.data
        self.tickets: Sequence[Ticket] = ()
        self.tasks: list[Any] = []
        self.game: Any = None
        """The `Game` that is being played on it, if the policy acts in here."""
        self._envs: dict[int, Any] = {}
        self.spares: list[Any] = []
        """Environments that others keep between calls, to be closed with these."""
        self._shared: dict[int, Generators] = {}

    def draw(self, tickets: Sequence[Ticket]) -> list[tuple[str, Any]]:
        """Choose the tasks. Returns each as text, and as a vector if it is made of numbers."""
        self.at(NO_TRIAL, 0)
        self.tickets, self.tasks = tickets, []
        for ticket in tickets:
            source = task_source(self.family, ticket.split)
            if callable(source):
                seed_globals(ticket.task)
                self.tasks.append(source(np.random.default_rng(ticket.task)))
            else:
                self.tasks.append(source[ticket.task % len(source)])
        return [(_BRIEF.repr(task), _numbers(task)) for task in self.tasks]

    def begin(self, spec: Spec, seeding: Seeding, same_tasks: bool = False) -> Packed:
        """The first observations. With `same_tasks`, the last batch's environments play again."""
        self._spec, self._seeding = spec, seeding
        count, space = len(self.tasks), spec.observation_space
        self._playing, self._time = list(range(count)), 0
        self._steps, self._episodes = [0] * count, [0] * count
        self._seconds = [0.0] * count
        self._plain = space["kind"] == "box" and len(space["shape"]) == 1
        self._size = len(categories(space))
        self._scaling = action_scaling(spec.action_space)
        labeller = self.family.labeller if isinstance(self.family, LabelledFamily) else None
        self._labels = LabelLog(labeller, count, spec.trial_steps) if labeller else None
        on_grid = isinstance(self.family, GridFamily)
        self._poses = np.zeros((count, spec.trial_steps, 2, 3), np.float32) if on_grid else None
        packed = np.zeros((count, Stepped.width(self._size)), np.float32)
        _, observations, *_, going_on = Stepped.view(packed)
        for trial, (ticket, task) in enumerate(zip(self.tickets, self.tasks, strict=True)):
            self.at(trial, 0)
            if trial not in self._envs or not (same_tasks or self.family.set_task):
                close_env(self._envs.pop(trial, None))
                self._envs[trial] = build(self.family, task, ticket.seed)
            first = start_trial(self.family, self._envs[trial], task, ticket.seed, seeding)
            observations[trial] = self._started(trial, *first)
            held = generators(self._envs[trial]) if seeding.shared else {}
            self._shared[trial] = {path: held[path] for path in seeding.shared & held.keys()}
        self._check(observations, np.zeros(count))
        going_on[:] = 1
        return packed

    def step(self, vectors: Float[np.ndarray, "trial action"]) -> Packed:
        spec, whereabouts = self._spec, self.whereabouts
        actions = vector_to_action(spec.action_space, vectors, np, self._scaling)
        packed = np.zeros((len(vectors), Stepped.width(self._size)), np.float32)
        following, observations, rewards, *flags = Stepped.view(packed)
        terminations, truncations, successes, going_on = flags
        whereabouts[1] = self._time = self._time + 1
        resets = {}
        for trial in self._playing:
            whereabouts[0], env = trial, self._envs[trial]
            if self._seeding.each_step:
                seed_globals(seed := self.tickets[trial].seed * 1_000_003 + self._time)
                reseed(self._shared[trial], seed)
            self._steps[trial] += 1
            at_limit = self._steps[trial] >= spec.max_episode_steps
            started = perf_counter()
            observation, reward, terminated, truncated, info = five_values(
                env.step(actions[trial]), at_limit
            )
            self._seconds[trial] += perf_counter() - started
            following[trial] = self._vector(observation)
            rewards[trial] = reward if isinstance(reward, float) else one_number(reward)
            if self._labels:
                self._labels.stepped(
                    trial, self._time - 1, observation, float(rewards[trial]), info
                )
            if self._poses is not None:
                self._poses[trial, self._time - 1] = info[POSES]
            if info:
                successes[trial] = bool(info.get("success", info.get("is_success", False)))
            if at_limit and not (terminated or truncated):
                self._require_limit(env)
            if terminated or truncated or at_limit:
                terminations[trial], truncations[trial] = bool(terminated), not terminated
                self._steps[trial] = 0
                self._episodes[trial] += 1
                if self._episodes[trial] < spec.episodes_per_trial:
                    resets[trial] = self._started(trial, *two_values(env.reset()))
        self._check(following, rewards)
        observations[:] = following
        if resets:
            observations[list(resets)] = list(resets.values())
            self._check(observations, rewards)
        self._playing = [t for t in self._playing if self._episodes[t] < spec.episodes_per_trial]
        going_on[self._playing] = 1
        return packed

    def env_of(self, trial: int) -> Any:
        return self._envs[trial]

    def seconds(self) -> Float[np.ndarray, " trial"]:
        return np.array(self._seconds)

    def labels(self) -> Float[np.ndarray, "trial time 2 label"]:
        assert self._labels is not None
        return self._labels.table

    def poses(self) -> Float[np.ndarray, "trial time 2 3"] | None:
        return self._poses

    def close(self) -> None:
        for env in (*self._envs.values(), *self.spares):
            close_env(env)

    def at(self, trial: int, step: int) -> None:
        self.whereabouts[0], self.whereabouts[1] = trial, step

    def _require_limit(self, env: Any) -> None:
        """One that was only seen on other tasks or episodes must not cut this one short."""
        limit = self._spec.max_episode_steps
        if self.family.max_episode_steps is None and (time_limit(env) or math.inf) > limit:
            raise UsageError(
                f"An episode went on after {limit} steps, which the first ones had shown as the "
                "time limit. Set max_episode_steps to the longest that an episode can be."
            )

    def _started(self, trial: int, observation: Any, info: Any) -> Any:
        if self._labels:
            self._labels.started(trial, self._time, observation, info)
        return self._vector(observation)

    def _vector(self, observation: Any) -> Any:
        if self._plain and getattr(observation, "shape", None) == (self._size,):
            return observation
        return observation_to_vector(self._spec.observation_space, observation)

    def _check(self, observations: np.ndarray, rewards: np.ndarray) -> None:
        """The whole batch at once; only a bad one is searched for its trial."""
        space = self._spec.observation_space
        with suppress(ValueError):
            checked(space, observations, "observation")
            if np.isfinite(rewards).all():
                return
        for trial, (observation, reward) in enumerate(zip(observations, rewards, strict=True)):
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
