"""The random tabular MDPs of RL² (Duan et al., 2016)."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.envs.compiled.base import CompiledEnv, Step
from beliefrl.envs.spec import References
from beliefrl.settings.values import Count, Range

_ORACLE_TASKS = 2048


class Tables(NamedTuple):
    transitions: Float[Array, "state action state"]
    mean_rewards: Float[Array, "state action"]


@dataclass
class RandomMDP(CompiledEnv):
    """A tabular MDP with hidden transitions and noisy rewards."""

    states: Annotated[int, Range(1, 100)] = 10
    """Number of states. Each episode starts in the first."""
    actions: Annotated[int, Range(2, 100)] = 5
    """Number of actions."""
    episodes_per_trial: Count = 10
    """Episodes played on each MDP."""
    max_episode_steps: Count = 10
    """Steps in an episode."""

    def __post_init__(self) -> None:
        self.observation_space = spaces.Discrete(self.states)
        self.action_space = spaces.Discrete(self.actions)

    def sample_task(self, key: PRNGKeyArray) -> Tables:
        """Transitions are flat Dirichlet, and mean rewards N(1, 1)."""
        keys, shape = jax.random.split(key), (self.states, self.actions)
        weights = jax.random.exponential(keys[0], (*shape, self.states))
        return Tables(
            weights / weights.sum(-1, keepdims=True), 1 + jax.random.normal(keys[1], shape)
        )

    def reset(self, task: Tables, key: PRNGKeyArray) -> tuple[Array, Array]:
        return jnp.int32(0), jnp.int32(0)

    def step(self, task: Tables, state: Array, action: Array, key: PRNGKeyArray) -> Step:
        draws = jax.random.uniform(key, (2,), minval=1e-7)
        following = (task.transitions[state, action].cumsum()[:-1] < draws[0]).sum(dtype=jnp.int32)
        reward = task.mean_rewards[state, action] + jax.scipy.special.ndtri(draws[1])
        return following, following, reward, False, {}

    def references(self) -> References:
        """The oracle plans in the true MDP, by backward induction."""
        rng = np.random.default_rng(0)
        count = max(16, min(_ORACLE_TASKS, 10**7 // (self.states**2 * self.actions)))
        shape, values = (count, self.states, self.actions), np.zeros((count, self.states))
        transitions, rewards = rng.dirichlet(np.ones(self.states), shape), rng.normal(1, 1, shape)
        for _ in range(self.max_episode_steps):
            values = (rewards + np.einsum("nsat,nt->nsa", transitions, values)).max(axis=-1)
        means = {"random": float(self.max_episode_steps), "oracle": float(values[:, 0].mean())}
        return {name: [x] * self.episodes_per_trial for name, x in means.items()}
