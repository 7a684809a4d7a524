"""Checking a compiled environment and describing it, without running it."""

import copy
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from beliefrl.envs.classes import name_classes
from beliefrl.envs.compiled.base import CompiledEnv
from beliefrl.envs.compiled.episodes import advance, masked_space, random_returns, start_trial
from beliefrl.envs.spaces import categories, task_to_vector
from beliefrl.envs.spec import References, Spec, Split, describe_actions, describe_observations
from beliefrl.errors import UsageError
from beliefrl.importing import describe_failure
from beliefrl.settings.values import Count, read_range, read_value

TaskLists = dict[Split, PyTree | None]
"""The tasks of each split, stacked along a first axis; None where they are sampled."""


def list_tasks(env: CompiledEnv, counts: dict[Split, int | None]) -> TaskLists:
    """The environment's own lists, or as many fixed draws as `counts` asks for."""
    lists: TaskLists = {}
    for number, (split, count) in enumerate(counts.items()):
        listed = env.tasks(split)
        if listed is not None and count is not None:
            raise UsageError(f"This environment lists its own tasks. Leave out run.{split}_tasks.")
        if listed is not None and len(listed) == 0:
            raise UsageError(f"The environment lists no {split} tasks.")
        if listed is not None:
            lists[split] = jax.tree.map(lambda *leaves: np.stack(leaves), *listed)
        elif count is not None:
            keys = jax.random.split(jax.random.key(number), count)
            lists[split] = jax.device_get(jax.jit(jax.vmap(env.sample_task))(keys))
        else:
            lists[split] = None
    return lists


def check(env: CompiledEnv) -> None:
    """Trace one step, so that a mistake shows before a run folder is made."""
    name = type(env).__name__
    for needed in ("observation_space", "action_space", "episodes_per_trial", "max_episode_steps"):
        if not hasattr(env, needed):
            raise UsageError(f"{name} must set {needed}.")
    read_value("episodes_per_trial", env.episodes_per_trial, Count)
    read_value("max_episode_steps", env.max_episode_steps, Count)
    describe_observations(env.observation_space)
    action = np.zeros(len(categories(describe_actions(env.action_space))), np.float32)

    def one_step() -> Any:
        keys = jax.random.split(jax.random.key(0))
        task = env.sample_task(keys[0])
        first = start_trial(env, task, keys[0])
        return first, advance(env, task, first, jnp.asarray(action), keys, env.prior())[0]

    try:
        first, second = jax.eval_shape(one_step)
    except Exception as error:
        raise UsageError(
            f"{name} cannot be compiled: {describe_failure(error)}. Its methods must be pure JAX; "
            "reset returns (state, observation) and step returns "
            "(state, observation, reward, terminated, info)."
        ) from error
    before, after = (jax.tree.map(lambda x: f"{x.dtype}{x.shape}", p) for p in (first, second))
    if before != after:
        raise UsageError(
            f"{name}.reset makes the state {before.state} but step makes {after.state}. "
            "Give both the same shapes and types."
        )


def describe(env: CompiledEnv, lists: TaskLists, masks: bool = True) -> Spec:
    task, prior = jax.eval_shape(
        lambda: (task_to_vector(env.sample_task(jax.random.key(0)), jnp), env.prior())
    )
    train, test = (jax.tree.leaves(lists[split]) for split in ("train", "test"))
    return Spec(
        observation_space=masked_space(env)
        if masks
        else describe_observations(env.observation_space),
        action_space=describe_actions(env.action_space),
        episodes_per_trial=int(env.episodes_per_trial),
        max_episode_steps=int(env.max_episode_steps),
        task_size=task.size,
        train_tasks=len(train[0]) if train else None,
        test_tasks=len(test[0]) if test else None,
        holds_out_tasks=not _same_tasks(train, test),
        exact_belief_size=0 if prior is None else prior.size,
        reward_values=None if env.reward_values is None else sorted(map(float, env.reward_values)),
        reward_range=read_range("reward_range", env.reward_range),
        task_classes=name_classes(env.task_class, {split: env.tasks(split) for split in lists}),
        task_is_goal=env.task_is_goal,
    ).check_size()


def references(env: CompiledEnv, lists: TaskLists, split: Split) -> References:
    """Those that hold on the tasks of this split. The environment's own are of its test tasks."""
    own, tasks = list_tasks(env, {"test": None})["test"], lists[split]
    if _same_tasks(own, tasks):
        return _with_random(env, env.references())
    asked, moved = [], copy.copy(env)

    def these_tasks(split: Split) -> list[PyTree] | None:
        asked.append(split)
        if tasks is None:
            return None
        count = len(jax.tree.leaves(tasks)[0])
        return [jax.tree.map(itemgetter(row), tasks) for row in range(count)]

    object.__setattr__(moved, "tasks", these_tasks)
    found = moved.references()
    # References that never read the tasks hold only for the environment's own.
    return _with_random(moved, found if asked else {})


def _same_tasks(one: PyTree | None, other: PyTree | None) -> bool:
    left, right = jax.tree.leaves(one), jax.tree.leaves(other)
    return len(left) == len(right) and all(map(np.array_equal, left, right))


def _with_random(env: CompiledEnv, known: References) -> References:
    given = {name: np.ravel(row).astype(float).tolist() for name, row in known.items()}
    for name, returns in given.items():
        if len(returns) != env.episodes_per_trial or not np.isfinite(returns).all():
            raise UsageError(
                f"The reference {name!r} must be one finite return for each of the "
                f"{env.episodes_per_trial} episodes of a trial, got {returns}."
            )
    return given if "random" in given else {"random": random_returns(env)} | given
