"""Whether an environment's chance comes from the seeds that it is given."""

from typing import Any

import numpy as np

from beliefrl.envs.host.conventions import (
    close_env,
    five_values,
    seed_globals,
    seeded_reset,
    two_values,
)
from beliefrl.envs.host.simulator import Simulator
from beliefrl.envs.spaces import observation_to_vector, random_action, vector_to_action
from beliefrl.envs.spec import Spec

_SEEDS, _EPISODES, _STEPS = 4, 12, 50


def ignores_seeds(simulator: Simulator, spec: Spec) -> bool:
    """True if the same actions give different episodes, yet every seed the same series of them.

    Each trial builds its environment anew, so all trials would then be copies of one.
    """
    shape = (min(_STEPS, spec.max_episode_steps), len(spec.action_categories))
    vectors = random_action(spec.action_space, np.random.default_rng(0).random(shape))
    actions = vector_to_action(spec.action_space, vectors)

    def episode(env: Any, observation: Any, number: int) -> str:
        seen = [observation_to_vector(spec.observation_space, observation).tobytes()]
        for step, action in enumerate(actions):
            simulator.at(0, number * len(actions) + step)
            observation, reward, terminated, truncated, _ = five_values(env.step(action), False)
            seen += [observation_to_vector(spec.observation_space, observation).tobytes(), reward]
            if terminated or truncated:
                break
        return repr(seen)

    def series(seed: int) -> list[str]:
        seed_globals(seed)
        env = simulator.family.make_env(simulator.tasks[0])
        played = [episode(env, seeded_reset(env, seed)[0], 0)]
        played += [episode(env, two_values(env.reset())[0], x) for x in range(1, _EPISODES)]
        close_env(env)
        return played

    first = series(0)
    return len(set(first)) > 1 and all(series(seed) == first for seed in range(1, _SEEDS))
