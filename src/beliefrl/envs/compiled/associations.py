"""Paired-associate learning, with feedback one step late as in Santoro et al. (2016)."""

from dataclasses import dataclass
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from gymnasium import spaces
from jaxtyping import Array, Int, PRNGKeyArray

from beliefrl.envs.compiled.base import CompiledEnv, Step
from beliefrl.envs.spec import References
from beliefrl.settings.values import Count, Natural, Range


@dataclass
class Associations(CompiledEnv):
    """Each cue has a hidden answer, shown after it is asked. An episode asks each cue once."""

    cues: Annotated[int, Range(1, 256)] = 8
    """Number of cues."""
    answers: Annotated[int, Range(2, 256)] = 4
    """Number of answers, which are the actions."""
    pause: Natural = 0
    """Steps before each episode's first cue. They show random answers, which mean nothing."""
    episodes_per_trial: Count = 2
    """Episodes played with the same answers."""

    reward_values, task_name = (0.0, 1.0), "answer"
    observation_names, action_names = ("cue", "last answer"), ("answer",)

    def __post_init__(self) -> None:
        # The highest value of each is a blank. An episode opens with one, which pays nothing.
        self.observation_space = spaces.MultiDiscrete([self.cues + 1, self.answers + 1])
        self.action_space = spaces.Discrete(self.answers)
        self.max_episode_steps = self.pause + self.cues + 1

    def sample_task(self, key: PRNGKeyArray) -> Int[Array, " cue"]:
        return jax.random.randint(key, (self.cues,), 0, self.answers)

    def reset(self, task: Array, key: PRNGKeyArray) -> tuple[Any, Array]:
        blanks = (self.pause + 1, 1)
        order = jnp.pad(jax.random.permutation(key, self.cues), blanks, constant_values=self.cues)
        return order, jnp.array([self.cues, self.answers])

    def step(self, task: Array, state: Array, action: Array, key: PRNGKeyArray) -> Step:
        """The state is the cue on show, and then those to come."""
        answer = jnp.append(task, self.answers)[state[0]]
        pausing = (state[:2] == self.cues).all()
        shown = jnp.where(pausing, jax.random.randint(key, (), 0, self.answers), answer)
        return jnp.roll(state, -1), jnp.stack([state[1], shown]), action == answer, False, {}

    def references(self) -> References:
        guessing, later = self.cues / self.answers, self.episodes_per_trial - 1
        return {
            "random": [guessing] * (1 + later),
            "bayes_optimal": [guessing] + [float(self.cues)] * later,
            "oracle": [float(self.cues)] * (1 + later),
        }
