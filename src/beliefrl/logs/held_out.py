"""Which logged tasks are kept for testing: those that a family says, or else a fifth."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from beliefrl.envs.compiled.base import CompiledEnv
from beliefrl.envs.host.family import as_task_family, task_source
from beliefrl.envs.host.vary import Ranges
from beliefrl.envs.registry import Env
from beliefrl.envs.spaces import task_to_vector
from beliefrl.logs.table import Logs

# Logged numbers are often rounded.
_ROUNDING = 1e-3
_SHARE, _ENOUGH_TASKS, _PIECES = 5, 10, 6
LEAST_HELD_OUT = 3


def with_a_fifth_held_out(logs: Logs, least_steps: int) -> Logs:
    """A fifth of the tasks; or of few tasks the last fifth of each, in pieces that count as tasks.

    A task stays whole if a piece of it would have under `least_steps`.
    """
    if (count := len(logs.tasks)) >= _ENOUGH_TASKS:
        stride = min(_SHARE, count // LEAST_HELD_OUT)
        return dataclasses.replace(logs, held_out=np.arange(count) % stride == stride - 1)
    edges, pieces = logs.borders[logs.first_episodes], -(-_PIECES // count)
    sizes, shares = np.diff(edges), 1 - np.arange(pieces, 0, -1) / pieces / _SHARE
    cuts = (edges[:-1, None] + sizes[:, None] * shares).astype(int)
    if not logs.continuing:
        cuts = logs.borders[logs.episodes_of(cuts)]
    long_enough = np.diff(np.c_[edges[:-1], cuts, edges[1:]]).min(axis=1) >= least_steps
    starts = np.union1d(edges[:-1], cuts[long_enough])
    borders, owners = np.union1d(logs.borders, starts), np.searchsorted(edges, starts, "right") - 1
    return dataclasses.replace(
        logs,
        borders=borders,
        episode_task=np.searchsorted(starts, borders[:-1], "right") - 1,
        tasks=[logs.tasks[x] for x in owners],
        parameters=logs.parameters[owners],
        held_out=~np.isin(starts, edges),
    )


def held_out_by(env: Env, logs: Logs) -> Bool[np.ndarray, " task"] | None:
    """Those that match a test task better than any training task; None if none can be matched."""
    train: Any
    test: Any
    if isinstance(env, CompiledEnv):
        train, test = env.tasks("train"), env.tasks("test")
    else:
        family = as_task_family(env)
        train, test = task_source(family, "train"), task_source(family, "test")
    if test is train:
        return np.zeros(len(logs.tasks), bool)
    to_train, to_test = _distances(train, logs), _distances(test, logs)
    if not np.isfinite([to_train, to_test]).any() or (
        callable(test) and not np.isfinite(to_test).any()
    ):
        return None
    return (to_test <= _ROUNDING) & (to_test < to_train)


def _distances(source: Any, logs: Logs) -> Float[np.ndarray, " task"]:
    """From each logged task to the nearest of `source`, relative to its size."""
    nearest, logged = np.full(len(logs.tasks), np.inf), logs.parameters
    if isinstance(source, Ranges) and logged.shape[1] == len(source.values):
        return _apart(logged, np.array([source.nearest(task) for task in logged]))
    for task in () if source is None or callable(source) else source:
        try:
            vector = np.zeros(0) if isinstance(task, str) else task_to_vector(task)
        except (TypeError, ValueError):
            continue
        if vector.size and vector.size == logged.shape[1]:
            nearest = np.minimum(nearest, _apart(logged, vector))
        elif np.isscalar(task):
            nearest[np.isin(logs.tasks, [str(task), *(f"{x:g}" for x in vector)])] = 0
    return nearest


def _apart(logged: Any, known: Any) -> Float[np.ndarray, " task"]:
    return (np.abs(logged - known) / (np.abs(logged).max(axis=0) + 1e-30)).max(axis=1)
