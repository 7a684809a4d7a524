"""Stepping one trial of a compiled environment: time limits, resets and the trial's end."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from beliefrl.compiling import compile_program
from beliefrl.envs.compiled.base import CompiledEnv
from beliefrl.envs.spaces import (
    MASK,
    Space,
    categories,
    mask_entries,
    observation_to_vector,
    random_action,
    structured,
    vector_to_action,
)
from beliefrl.envs.spec import describe_actions, describe_observations, mask_fits, with_mask


class Position(NamedTuple):
    """Where a trial stands. `observation` is the one to act in."""

    state: PyTree
    observation: Float[Array, " observation"]
    step: Int[Array, ""]
    episode: Int[Array, ""]


class Outcome(NamedTuple):
    """What a step led to. `observation` is the true next one, from before any reset."""

    observation: Float[Array, " observation"]
    reward: Float[Array, ""]
    terminated: Bool[Array, ""]
    truncated: Bool[Array, ""]
    valid: Bool[Array, ""]
    info: dict[str, Array]
    exact_belief: Float[Array, " belief"] | None


def start_trial(env: CompiledEnv, task: PyTree, key: PRNGKeyArray) -> Position:
    state, observation = env.reset(task, key)
    vector = observation_to_vector(describe_observations(env.observation_space), observation, jnp)
    return Position(jax.tree.map(jnp.asarray, state), vector, jnp.int32(0), jnp.int32(0))


def advance(
    env: CompiledEnv,
    task: PyTree,
    position: Position,
    action: Float[Array, " action"],
    keys: PRNGKeyArray,
    exact_belief: Float[Array, " belief"] | None = None,
) -> tuple[Position, Outcome]:
    """One step, with a key for it and one for a reset. Steps past the trial's end are invalid."""
    space = describe_actions(env.action_space)
    legal = structured(space, vector_to_action(space, action, jnp), jnp)
    state, observation, reward, terminated, info = env.step(task, position.state, legal, keys[0])
    reward = jnp.asarray(reward, jnp.float32).reshape(())
    terminated = jnp.asarray(terminated, bool).reshape(())
    if exact_belief is not None:
        exact_belief = env.posterior(exact_belief, legal, observation, reward)
    vector = observation_to_vector(describe_observations(env.observation_space), observation, jnp)
    truncated = ~terminated & (position.step + 1 >= env.max_episode_steps)
    fresh = start_trial(env, task, keys[1])._replace(episode=position.episode + 1)
    onward = Position(state, vector, position.step + 1, position.episode)
    following = jax.tree.map(lambda a, b: jnp.where(terminated | truncated, a, b), fresh, onward)
    valid = position.episode < env.episodes_per_trial
    noted = {name: jnp.asarray(value, jnp.float32) for name, value in info.items()}
    return following, Outcome(vector, reward, terminated, truncated, valid, noted, exact_belief)


Controller = Callable[[PyTree, Any, Position, Float[Array, ""], PRNGKeyArray], tuple[Any, Array]]
"""(task, memory, position, last reward, key) -> (memory, action vector)"""


def simulate(
    env: CompiledEnv, controller: Controller, memory: Any = None, trials: int = 4096
) -> list[float]:
    """The mean return per episode of a scripted controller, over fixed random test tasks."""
    listed = env.tasks("test")

    def play(key: PRNGKeyArray) -> Float[Array, " episode"]:
        task_key, start_key, steps_key = jax.random.split(key, 3)
        if listed is None:
            task = env.sample_task(task_key)
        else:
            row = jax.random.randint(task_key, (), 0, len(listed))
            task = jax.tree.map(lambda *leaves: jnp.asarray(np.stack(leaves))[row], *listed)

        def step(carry: Any, index: Array) -> tuple[Any, None]:
            position, memory, reward, returns = carry
            keys = jax.random.split(jax.random.fold_in(steps_key, index), 3)
            memory, action = controller(task, memory, position, reward, keys[2])
            following, outcome = advance(env, task, position, action, keys[:2])
            returns = returns.at[position.episode].add(outcome.reward, mode="drop")
            return (following, memory, outcome.reward, returns), None

        returns = jnp.zeros(env.episodes_per_trial)
        first = (start_trial(env, task, start_key), memory, jnp.float32(0), returns)
        steps = jnp.arange(env.episodes_per_trial * env.max_episode_steps)
        return jax.lax.scan(step, first, steps)[0][-1]

    program = compile_program(lambda: jax.vmap(play)(jax.random.split(jax.random.key(0), trials)))
    return np.asarray(program(), float).mean(axis=0).tolist()


def masked_space(env: CompiledEnv) -> Space:
    """A compiled environment gives its action mask as an entry of a Dict observation."""
    seen, actions = describe_observations(env.observation_space), describe_actions(env.action_space)
    mask = dict(seen.get("parts", ())).get(MASK)
    fits = mask is not None and mask_fits(len(categories(mask)), actions)
    return with_mask(seen, actions, "observation" if fits else None)


def random_returns(env: CompiledEnv) -> list[float]:
    """The mean return per episode of uniformly random actions."""
    space, entries = describe_actions(env.action_space), mask_entries(masked_space(env))

    def controller(task: Any, memory: Any, at: Position, reward: Array, key: Array) -> Any:
        uniform = jax.random.uniform(key, (len(categories(space)),))
        return memory, random_action(space, uniform, jnp, entries and at.observation[entries])

    return simulate(env, controller)
