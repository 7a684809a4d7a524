"""Reward functions, which say what a logged step would have paid in another task."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Bool, Float, Int

from beliefrl.compiling import compile_program
from beliefrl.envs.compiled.base import CompiledEnv
from beliefrl.errors import TrainingError, UsageError
from beliefrl.importing import describe_failure
from beliefrl.logs.table import Logs

_CHECKED_STEPS, _BLOCK_STEPS = 4096, 1 << 17


class Paid(NamedTuple):
    reward: Float[np.ndarray, " step"]
    terminated: Bool[np.ndarray, " step"] | None
    """None where termination does not depend on the task."""


Relabel = Callable[[Int[np.ndarray, " step"], Any], Paid]
"""(the task of each step, a Transition in the environment's units)"""


def from_function(function: Callable[..., Any], tasks: Any) -> Relabel:
    """`function(tasks[i], observations, actions, next_observations)` for each task i's steps."""

    def relabel(task_ids: Any, steps: Any) -> Paid:
        reward, terminated = np.zeros(len(task_ids), np.float32), None
        order = np.argsort(task_ids, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(task_ids[order])) + 1):
            task = tasks[task_ids[rows[0]]]
            arguments = (steps.observation[rows], steps.action[rows], steps.next_observation[rows])
            try:
                result = function(task, *arguments)
            except Exception as error:
                raise TrainingError(
                    f"The reward function failed on task {task!r}: {describe_failure(error)}. "
                    "It is called as reward(task, obs, action, next_obs), with a row for each step."
                ) from error
            if isinstance(result, tuple) and len(result) == 2:
                terminated = np.zeros(len(task_ids), bool) if terminated is None else terminated
                result, terminated[rows] = result[0], _one_each(result[1], len(rows), task) != 0
            reward[rows] = _one_each(result, len(rows), task)
        return Paid(reward, terminated)

    return relabel


def from_environment(env: Any, logs: Logs, task_size: int) -> Relabel | None:
    """None unless the environment has a `logged_reward`, and the logs have its tasks' numbers."""
    function = getattr(env, "logged_reward", None)
    if function is None or logs.parameters.shape[1] != task_size:
        return None
    if not isinstance(env, CompiledEnv):
        return from_function(function, logs.parameters)
    shapes = jax.eval_shape(env.sample_task, jax.random.key(0))
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), shapes)

    def pay(parameters: Any, *step: Any) -> Any:
        task = ravel_pytree(zeros)[1](parameters)
        task = jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), task, shapes)
        return jnp.asarray(function(task, *step), jnp.float32)

    program = compile_program(jax.vmap(pay))

    def relabel(task_ids: Any, steps: Any) -> Paid:
        arguments = (steps.observation, steps.action, steps.next_observation)
        return Paid(np.asarray(program(logs.parameters[task_ids], *arguments)), None)

    return relabel


def paid_by(pay: Relabel, logs: Logs) -> Logs:
    """Logs that had no rewards, with them. Their array is filled in place."""
    rewards = logs.steps.reward
    for start in range(0, len(rewards), _BLOCK_STEPS):
        block = slice(start, min(start + _BLOCK_STEPS, len(rewards)))
        tasks = logs.episode_task[logs.episodes_of(np.arange(block.start, block.stop))]
        try:
            rewards[block] = pay(tasks, logs.take(block)).reward
        except TrainingError as error:
            raise UsageError(str(error)) from error
    if not (finite := np.isfinite(rewards)).all():
        raise UsageError(f"The reward is not finite at {logs.place(int(finite.argmin()), '', 0)}.")
    return dataclasses.replace(logs, rewarded=True)


def disagreement(relabel: Relabel, logs: Logs) -> str | None:
    """Says where, if the function does not give the training tasks their own logged rewards."""
    rng = np.random.default_rng(0)
    episodes = rng.choice(np.flatnonzero(~logs.held_out[logs.episode_task]), _CHECKED_STEPS)
    # Without last steps, whose next observation may have been filled in.
    rows = np.sort(logs.borders[episodes] + rng.integers(np.maximum(logs.lengths[episodes] - 1, 1)))
    steps = logs.take(rows)
    try:
        reward = relabel(logs.episode_task[logs.episodes_of(rows)], steps).reward
    except TrainingError as error:
        raise UsageError(str(error)) from error
    wrong = np.abs(reward - steps.reward) > 0.01 * steps.reward.std() + 1e-5 * np.abs(steps.reward)
    # A few may differ by rounding at a border.
    if wrong.mean() <= 0.02:
        return None
    first = int(wrong.argmax())
    return (
        f"differs from the logs on {wrong.mean():.0%} of their own steps: "
        f"{logs.place(rows[first], 'reward', 0)} is {steps.reward[first]:g}, not {reward[first]:g}"
    )


def _one_each(values: Any, count: int, task: Any) -> Float[np.ndarray, " step"]:
    try:
        array = np.asarray(values, np.float32)
    except (TypeError, ValueError):
        array = np.zeros(0, np.float32)
    if array.shape not in ((count,), (count, 1)) or not np.isfinite(array).all():
        found = "one that is not finite" if array.size == count else f"shape {array.shape}"
        raise TrainingError(
            f"The reward function must return a finite number for each of the {count} rows that "
            f"it is given. On task {task!r} it returned {found}."
        )
    return array.reshape(count)
