"""Playing trials on a simulator that steps many environments in one call."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from jaxtyping import Float, Int

from beliefrl.envs.host.conventions import seed_globals
from beliefrl.envs.host.family import TaskFamily
from beliefrl.envs.host.masks import nearest_allowed
from beliefrl.envs.host.observations import ObservationWriter
from beliefrl.envs.host.plants import PlantSimulator
from beliefrl.envs.host.seeding import Seeding, build, is_one_env
from beliefrl.envs.host.simulator import RESETTING, Packed, Simulator, Stepped, whole_group
from beliefrl.envs.host.vectors import Flags, Starts, Vector, as_vector, row_of
from beliefrl.envs.spaces import (
    action_scaling,
    categories,
    observation_to_vector,
    structured,
    vector_to_action,
)
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError

_FINAL = {"final_obs", "final_observation"}
_OUTSIDE = (
    "This policy acts on all trials at once (LDM's virtual trials do, and a controller in Python)"
)


def simulator_for(family: TaskFamily, whereabouts: Int[np.ndarray, "2"]) -> Simulator:
    if family.continuing or family.change_every:
        return PlantSimulator(family, whereabouts)
    return (BatchedSimulator if family.batch_size else Simulator)(family, whereabouts)


def build_vector(family: TaskFamily, tasks: list[Any], seed: int) -> Vector:
    vector = as_vector(build(family, list(tasks), seed))
    if vector.size != family.batch_size:
        raise UsageError(
            f"batch_size is {family.batch_size}, but make_env built {vector.size} environments."
        )
    return vector


def start_group(family: TaskFamily, vector: Vector, tasks: list[Any], seed: int) -> tuple[Any, Any]:
    if family.set_task is not None:
        seed_globals(seed + 1)
        family.set_task(vector.env, list(tasks))
    seed_globals(seed)
    return vector.reset(seed)


class BatchedSimulator(Simulator):
    """Rows without a trial, or past its end, are stepped too, with an action that never changes."""

    vector: Vector | None = None
    _seeding, _had_final = Seeding(), False

    def groups(self) -> list[slice]:
        size = self.family.batch_size or 1
        return [slice(first, first + size) for first in range(0, len(self.tasks), size)]

    def require_lockstep(self, spec: Spec, seeding: Seeding) -> None:
        if len(self.groups()) > 1:
            raise UsageError(
                f"{_OUTSIDE}, and the simulator steps {self.family.batch_size}. Lower "
                "run.trials_per_iteration to that, or build a larger simulator."
            )
        if seeding.resets_take_a_step and spec.episodes_per_trial > 1:
            raise UsageError(
                f"{_OUTSIDE}, which the autoreset mode NEXT_STEP puts out of step. Use SAME_STEP."
            )

    def begin(
        self, spec: Spec, seeding: Seeding, group: slice | None = None, same_tasks: bool = False
    ) -> Packed:
        self._spec, self._seeding, self._time, group = spec, seeding, 0, group or slice(0, None)
        self._first, tasks, size = group.start, self.tasks[group], self.family.batch_size or 1
        self._writer = ObservationWriter(spec.observation_space)
        self._size, self._count = len(categories(spec.observation_space)), len(tasks)
        self._scaling = action_scaling(spec.action_space)
        packed = np.zeros((self._count, Stepped.width(self._size)), np.float32)
        if not tasks:
            return packed
        if not self._first:
            self._start_labels(spec)
        self._seconds, self._seed = [0.0] * len(self.tasks), self.tickets[self._first].seed
        self._taken, self._ended = np.zeros((2, size), int)
        self._ages, self._resetting = np.zeros(size, int), np.zeros(size, bool)
        self._live, tasks = np.arange(size) < self._count, [*tasks, *tasks[-1:] * size][:size]
        self.at(whole_group(self._first), 0)
        if self.vector is None or not is_one_env(self.family):
            self.close()
            self.vector = build_vector(self.family, tasks, self._seed)
        observations, info = start_group(self.family, self.vector, tasks, self._seed)
        first = self._writer.of_batch(observations, size)[: self._count]
        self._note_starts(self._live, observations, info)
        if spec.mask is not None:
            self._note_masks(first, self.vector.latest(observations, info))
        self._check(first, np.zeros(self._count), self._first)
        view = Stepped.view(packed)
        view.observation[:], view.going_on[:] = first, 1
        return packed

    def step(self, vectors: Float[np.ndarray, "trial action"]) -> Packed:
        spec, vector, count = self._spec, self.vector, self._count
        if not count or vector is None:
            return np.zeros((0, Stepped.width(self._size)), np.float32)
        waited, self._time = self._resetting, self._time + 1
        acts = self._live & ~waited
        chosen = np.zeros((vector.size, vectors.shape[1]), np.float32)
        if spec.mask is not None:
            chosen = nearest_allowed(spec.action_space, chosen, self._masks)
        chosen[acts] = vectors[acts[:count]]
        self.at(whole_group(self._first), self._time)
        if self._seeding.each_step:
            seed_globals(self._seed * 1_000_003 + self._time)
        actions = vector_to_action(spec.action_space, chosen, np, self._scaling)
        observations, *scalars, info = vector.step(structured(spec.action_space, actions))
        packed = np.zeros((vector.size, Stepped.width(self._size)), np.float32)
        now = Stepped.view(packed)
        now.reward[:], now.terminated[:], now.truncated[:] = (np.reshape(x, -1) for x in scalars)
        now.observation[:] = self._writer.of_batch(observations, vector.size)
        now.next_observation[:] = now.observation
        ended = (now.terminated + now.truncated) > 0
        said_final = waited.any() and self._had_final
        self._had_final = isinstance(info, dict) and not _FINAL.isdisjoint(info)
        if said_final or (waited & (ended | (now.reward != 0))).any():
            raise UsageError(
                "The autoreset mode is NEXT_STEP, but the step after an episode's end was not just "
                "a reset. Set metadata['autoreset_mode'] to the mode that it really has."
            )
        self._note_step(now, acts, ended, observations, info)
        self._note_starts(self._live & waited, observations, info)
        self._ages = np.where(ended, 0, self._ages + ~waited)
        cut = self._ages >= spec.max_episode_steps
        if (cut & acts).any():
            self._require_limit(vector.declared_limit())
        now.truncated[:] = (ended | cut) & (now.terminated == 0)
        self._ended += acts & (ended | cut)
        self._live &= self._ended < spec.episodes_per_trial
        self._resetting = ended & (vector.mode == AutoresetMode.NEXT_STEP)
        if vector.mode == AutoresetMode.SAME_STEP:
            self._note_starts(self._live & ended, observations, info)
        if self._live.any():
            starts = self._reset(now, cut | ended & (vector.mode == AutoresetMode.DISABLED), ended)
            if spec.mask is not None:
                latest = dict(enumerate(vector.latest(observations, info, ended))) | starts
                self._note_masks(now.observation, [*latest.values()])
                goes_on = ~(ended | cut)
                now.next_observation[goes_on, spec.mask] = now.observation[goes_on, spec.mask]
        packed[~acts, : self._size], packed[~acts, 2 * self._size :] = 0, 0
        now.observation[~self._live] = 0
        now.going_on[:] = np.where(self._resetting, RESETTING, 1) * self._live
        self._check(now.next_observation[:count], now.reward[:count], self._first)
        self._check(now.observation[:count], now.reward[:count], self._first)
        return packed[:count]

    def env_of(self, trial: int) -> Any:
        """None, since a batched simulator has no single environment to film."""

    def close(self) -> None:
        if self.vector is not None and not self._seeding.borrowed:
            self.vector.close()
        self.vector = None

    def _note_step(
        self, now: Stepped, acts: Flags, ended: Flags, observations: Any, info: Any
    ) -> None:
        vector, finals = self.vector, {}
        assert vector is not None
        if (successes := vector.successes(info)) is not None:
            now.success[:] = np.asarray(successes, bool)
        if vector.mode == AutoresetMode.SAME_STEP:
            finals = {row: vector.final(info, row) for row in np.flatnonzero(acts & ended).tolist()}
        for row, (last, said) in finals.items():
            now.next_observation[row] = observation_to_vector(self._spec.observation_space, last)
            now.success[row] = bool(said.get("success", said.get("is_success", False)))
        if self._labels:
            for row in np.flatnonzero(acts).tolist():
                seen, said = finals.get(row) or (row_of(observations, row), vector.info(info, row))
                reward = float(now.reward[row])
                self._labels.stepped(self._first + row, self._taken[row], seen, reward, said)
        self._taken += acts

    def _note_starts(self, rows: Flags, observations: Any, info: Any) -> None:
        if self._labels and self.vector is not None:
            for row in np.flatnonzero(rows).tolist():
                first = (row_of(observations, row), self.vector.first_info(info, row))
                self._labels.started(self._first + row, self._taken[row], *first)

    def _note_masks(self, observations: np.ndarray, latest: Starts) -> None:
        assert self.vector is not None
        spec, offer = self._spec, self.vector.masks(latest)
        self._masks = offer[1] if offer else np.ones((len(latest), sum(spec.action_categories)))
        observations[:, spec.mask] = self._masks[: len(observations)]
        self._check_masks(observations, (self._live & ~self._resetting)[: len(observations)])

    def _reset(self, now: Stepped, rows: Flags, ended: Flags) -> dict[int, tuple[Any, Any]]:
        """Reset the environments that do not reset themselves. Returns how each started."""
        vector = self.vector
        assert vector is not None
        if vector.resets_rows and rows.any():
            starts = vector.reset_rows(rows)
        elif not (rows & self._live).any():
            return {}
        elif (rows | ended)[self._live].all():
            starts, rows = vector.latest(*vector.reset(None)), np.ones_like(rows)
        else:
            raise UsageError(
                f"An episode reached max_episode_steps = {self._spec.max_episode_steps}, and this "
                "simulator cannot reset one environment alone. Give it that time limit itself."
            )
        self._ages[rows], self._resetting[rows] = 0, False
        by_row = dict(zip(np.flatnonzero(rows).tolist(), starts, strict=True))
        for row, (first, said) in by_row.items():
            if self._live[row]:
                now.observation[row] = observation_to_vector(self._spec.observation_space, first)
                if self._labels:
                    self._labels.started(self._first + row, self._taken[row], first, said)
        return by_row
