"""A compiled environment behind Gymnasium's calls, so that the same checks can examine it."""

from typing import Any

import gymnasium
import jax
import numpy as np

from beliefrl.envs.compiled.base import CompiledEnv
from beliefrl.envs.host.family import TaskFamily
from beliefrl.jax_options import with_our_options


def as_family(env: CompiledEnv) -> TaskFamily:
    sample, reset, step = jax.jit(env.sample_task), jax.jit(env.reset), jax.jit(env.step)

    def key(rng: np.random.Generator) -> Any:
        return jax.random.key(rng.integers(2**31))

    class OneTask(gymnasium.Env):
        observation_space, action_space = env.observation_space, env.action_space

        def __init__(self, task: Any) -> None:
            self._hidden = task

        @with_our_options
        def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
            super().reset(seed=seed)
            self._state, observation = reset(self._hidden, key(self.np_random))
            return jax.device_get(observation), {}

        @with_our_options
        def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
            self._state, *outcome = step(self._hidden, self._state, action, key(self.np_random))
            observation, reward, terminated, info = jax.device_get(outcome)
            return observation, reward, bool(terminated), False, info

    listed = env.tasks("train")
    return TaskFamily(
        OneTask,
        None
        if listed is not None
        else with_our_options(lambda rng: jax.device_get(sample(key(rng)))),
        train_tasks=listed,
        episodes_per_trial=env.episodes_per_trial,
        max_episode_steps=env.max_episode_steps,
    )
