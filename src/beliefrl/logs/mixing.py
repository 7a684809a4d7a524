"""Drawing trials from logs, with steps borrowed from other tasks (Dorfman et al., 2021).

A controller's log gives its task away by where it goes, which the agent's own behaviour never will.
Borrowed steps with recomputed rewards remove that cue, and show places that turn out to be empty.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from jaxtyping import Bool, Float, Int

from beliefrl.core.trials import Transition, Trials
from beliefrl.envs.spaces import action_scaling, offsets
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.logs.rewards import Relabel
from beliefrl.logs.table import Logs
from beliefrl.settings.values import Count, Fraction

Indices = Int[np.ndarray, "trial time"]


@dataclass(frozen=True, kw_only=True)
class MixingConfig:
    rewards: Literal["auto", "function", "learned", "none"] = "auto"
    """Where borrowed steps get their rewards. `auto` takes a function if there is one, and else
    becomes `learned` if the logs' tasks differ only in their rewards. Borrowing is right only
    where all tasks have the same dynamics."""
    episodes: Literal["all", "first_half"] = "all"
    """Which episodes of a trial may be replaced."""
    share: Fraction = 0.9
    """The chance that each of them is; for `first_half`, that they all are."""
    piece_steps: Count | None = 3
    """With `all`, borrow pieces of episodes too, down to this mean length. That leads the belief
    through far more states. Logs in which episodes terminate are never cut so."""


class LoggedTrials:
    """Each task's episodes, in their order, make its trials. The last may be short."""

    def __init__(
        self,
        logs: Logs,
        spec: Spec,
        tasks: Int[np.ndarray, " task"],
        mixing: MixingConfig | None = None,
        relabel: Relabel | None = None,
    ) -> None:
        """Only `tasks` are ever read. Without `relabel`, borrowed steps keep their own rewards."""
        self._logs, self._spec, self._tasks = logs, spec, tasks
        self._mixing, self._relabel, self.length = mixing, relabel, spec.trial_steps
        first = logs.first_episodes
        self._first, self._end = first[tasks], first[tasks + 1]
        # Only a held-out episode can be longer.
        self._lengths = np.minimum(logs.lengths, spec.max_episode_steps)
        self._trials = -((self._first - self._end) // spec.episodes_per_trial)
        ends = logs.borders[1:][np.isin(logs.episode_task, tasks)] - 1
        self._terminates = bool(logs.steps.terminated[ends].any())
        if mixing and mixing.episodes == "first_half" and spec.episodes_per_trial == 1:
            raise UsageError(
                "A trial of one episode has no first half. Set mixing.episodes to all."
            )

    def __len__(self) -> int:
        return int(self._trials.sum())

    @property
    def names(self) -> list[str]:
        """Of its tasks, by `task_id`."""
        return [self._logs.tasks[task] for task in self._tasks]

    def draw(self, rng: np.random.Generator, count: int, mixed: bool = True) -> Trials:
        """All tasks are equally likely. `info["origin"]` is the task that each step comes from."""
        hosts = rng.integers(len(self._tasks), size=count)
        episodes = self._episodes(hosts, rng.integers(self._trials[hosts]))
        origins = np.broadcast_to(hosts[:, None], episodes.shape)
        mixing = self._mixing if mixed else None
        if mixing is not None:
            episodes, origins = self._borrow_episodes(rng, mixing, episodes, origins)
        rows, valid, slot = self._rows(episodes)
        origins, ends = np.take_along_axis(origins, slot, axis=1), rows
        if mixing is not None and mixing.episodes == "all" and not self._terminates:
            rows, origins = self._borrow_pieces(rng, mixing, hosts, rows, origins)
        steps = self._steps(rows, ends)
        if mixing is not None and self._relabel is not None:
            steps, valid, origins = self._relabelled(self._relabel, hosts, steps, valid, origins)
        return self._trials_of(hosts, steps, valid, origins)

    def in_order(self, start: int, count: int) -> Trials:
        """The logged trials from number `start` on, as they are; it wraps around."""
        numbers = (start + np.arange(count)) % len(self)
        firsts = self._trials.cumsum() - self._trials
        hosts = np.searchsorted(firsts, numbers, "right") - 1
        rows, valid, _ = self._rows(self._episodes(hosts, numbers - firsts[hosts]))
        origins = np.broadcast_to(hosts[:, None], rows.shape)
        return self._trials_of(hosts, self._steps(rows, rows), valid, origins)

    def paid(self, trials: Trials, pay: Relabel) -> Float[np.ndarray, "trial time"]:
        """What a function pays for trials of its tasks, whose actions may be others than logged."""
        centre, radius, *_ = action_scaling(self._spec.action_space)
        steps = Transition(*(array[trials.valid] for array in trials.steps))
        steps = steps._replace(action=(centre + radius * steps.action).astype(np.float32))
        rewards = np.zeros(trials.valid.shape, np.float32)
        tasks = np.repeat(self._tasks[trials.task_id], trials.valid.sum(axis=1))
        rewards[trials.valid] = pay(tasks, steps).reward
        return rewards

    def _episodes(self, tasks: Any, trials: Any) -> Int[np.ndarray, "trial episode"]:
        """-1 for those that a task's last trial lacks."""
        size = self._spec.episodes_per_trial
        episodes = (self._first[tasks] + size * trials)[:, None] + np.arange(size)
        return np.where(episodes < self._end[tasks, None], episodes, -1)

    def _others(self, rng: np.random.Generator, tasks: Any) -> Any:
        return (tasks + rng.integers(1, len(self._tasks), tasks.shape)) % len(self._tasks)

    def _borrow_episodes(
        self, rng: np.random.Generator, mixing: MixingConfig, episodes: Any, hosts: Any
    ) -> tuple[Any, Any]:
        count, size = episodes.shape
        if mixing.episodes == "first_half":
            chosen = (rng.random((count, 1)) < mixing.share) & (np.arange(size) < size // 2)
        else:
            chosen = rng.random((count, size)) < mixing.share
        chosen &= episodes >= 0
        donors = self._others(rng, hosts)
        theirs = self._first[donors] + size * rng.integers(self._trials[donors]) + np.arange(size)
        theirs = np.minimum(theirs, self._end[donors] - 1)
        return np.where(chosen, theirs, episodes), np.where(chosen, donors, hosts)

    def _borrow_pieces(
        self,
        rng: np.random.Generator,
        mixing: MixingConfig,
        hosts: Any,
        rows: Indices,
        origins: Any,
    ) -> tuple[Indices, Indices]:
        if mixing.piece_steps is None:
            return rows, origins
        # Each trial has its own rate, from hardly any cut to the shortest pieces.
        rate = rng.random((len(rows), 1)) ** 2 / mixing.piece_steps
        cuts, time = rng.random(rows.shape) < rate, np.arange(rows.shape[1])
        trial, at = np.nonzero(cuts)
        if not len(trial):
            return rows, origins
        owners = hosts[trial]
        owners = np.where(rng.random(len(trial)) < mixing.share, self._others(rng, owners), owners)
        low, high = (self._logs.borders[x[owners]] for x in (self._first, self._end))
        starts = rng.integers(high - low) - at
        piece, cut = cuts.cumsum().reshape(cuts.shape) - 1, cuts.cumsum(axis=1) > 0
        borrowed = low[piece] + (starts[piece] + time) % (high - low)[piece]
        return np.where(cut, borrowed, rows), np.where(cut, owners[piece], origins)

    def _rows(self, episodes: Any) -> tuple[Indices, Bool[np.ndarray, "trial time"], Indices]:
        """The row of each step, whether there is one, and its episode's place in the trial."""
        lengths = np.where(episodes >= 0, self._lengths[episodes], 0)
        ends, time = lengths.cumsum(axis=1), np.arange(self._spec.trial_steps)
        slot = np.zeros((len(episodes), len(time)), int)
        for end in ends.T[:-1]:
            slot += time >= end[:, None]
        shifts, valid = self._logs.borders[episodes] - (ends - lengths), time < ends[:, -1:]
        rows = np.take_along_axis(shifts, slot, axis=1) + time
        return np.where(valid, rows, rows[:, :1]), valid, slot

    def _steps(self, rows: Indices, ends: Indices) -> Any:
        """The steps at `rows`, with the episode ends at `ends`."""
        steps = self._logs.steps
        values = [array.take(rows, axis=0) for array in steps[:4]]
        return Transition(*values, *(array.take(ends) for array in steps[4:]))

    def _relabelled(
        self, relabel: Relabel, hosts: Any, steps: Any, valid: Any, origins: Indices
    ) -> tuple[Any, Any, Indices]:
        flat = Transition(*(array.reshape(-1, *array.shape[2:]) for array in steps))
        paid = relabel(np.repeat(self._tasks[hosts], valid.shape[1]), flat)
        borrowed = origins != hosts[:, None]
        steps = steps._replace(
            reward=np.where(borrowed, paid.reward.reshape(valid.shape), steps.reward)
        )
        if paid.terminated is None:
            return steps, valid, origins
        # A borrowed episode ends where this task ends it, or else is cut off where its own did.
        terminated = np.where(borrowed, paid.terminated.reshape(valid.shape), steps.terminated)
        ended = steps.episode_end
        before = terminated.cumsum(axis=1) - terminated
        starts = np.pad(ended[:, :-1], ((0, 0), (1, 0)))
        valid = valid & (before == np.maximum.accumulate(np.where(starts, before, 0), axis=1))
        steps = steps._replace(terminated=terminated, truncated=ended & ~terminated)
        order = np.arange(len(valid))[:, None], np.argsort(~valid, axis=1, kind="stable")
        return Transition(*(array[order] for array in steps)), valid[order], origins[order]

    def _trials_of(self, hosts: Any, steps: Any, valid: Any, origins: Indices) -> Trials:
        spec = self._spec
        centre, radius, low, high = (
            x.astype(np.float32) for x in action_scaling(spec.action_space)
        )
        start = offsets(spec.observation_space)
        steps = steps._replace(
            observation=steps.observation - start,
            action=(steps.action.clip(low, high) - centre) / radius,
            next_observation=steps.next_observation - start,
        )
        if not valid.all():
            for array in steps:
                array[~valid] = 0
        hidden: Any = np.zeros((len(hosts), spec.task_size), np.float32)
        if self._logs.parameters.shape[1] == spec.task_size:
            hidden = self._logs.parameters[self._tasks[hosts]]
        info: Any = {"origin": origins.astype(np.int32)}
        return Trials(steps, valid, hidden, hosts.astype(np.int32), info, None)
