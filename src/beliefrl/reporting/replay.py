"""Playing a stored trial back through a policy, to see what it believed."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PyTree

from beliefrl.compiling import compile_program
from beliefrl.core.policy import Belief, Policy
from beliefrl.core.trials import Transition, Trials

_SAMPLES = 50


class Replay(NamedTuple):
    """One trial without its padding. Belief t has seen the first t steps."""

    steps: Transition
    task: Float[np.ndarray, " task"]
    beliefs: Belief

    @property
    def episode_starts(self) -> list[int]:
        return [0, *(np.flatnonzero(self.steps.episode_end)[:-1] + 1).tolist()]


def replay(policy: Policy, trials: Trials, row: int) -> Replay | None:
    """None if the policy has no belief."""
    length = int(trials.valid[row].sum())
    steps = jax.tree.map(lambda leaf: leaf[row, :length], trials.steps)
    along = compile_program(lambda policy, steps: jax.vmap(policy.belief)(_memories(policy, steps)))
    beliefs = jax.device_get(along(policy, steps))
    return None if beliefs is None else Replay(steps, np.asarray(trials.task[row]), beliefs)


def memories(policy: Policy, trials: Trials) -> PyTree:
    """The policy's memory after 0, 1, ... steps of each trial, with axes (trial, steps seen)."""
    return jax.vmap(_memories, (None, 0))(policy, trials.steps)


def _memories(policy: Policy, steps: Transition) -> PyTree:
    last, before = jax.lax.scan(lambda m, x: (policy.observe(m, x), m), policy.start(), steps)
    return jax.tree.map(lambda a, b: jnp.concatenate([a, b[None]]), before, last)


def decoded_rewards(
    policy: Policy, trial: Replay, times: list[int], queries: Transition
) -> Float[np.ndarray, "time query"] | None:
    """Averaged over samples of each belief, since decoding its mean would hide its uncertainty."""

    def decode(policy: Policy, beliefs: Belief, noise: Any, queries: Transition) -> Any:
        return jax.lax.map(lambda belief: policy.expected_reward(belief, noise, queries), beliefs)

    beliefs = jax.tree.map(lambda leaf: leaf[np.array(times)], trial.beliefs)
    noise = np.random.default_rng(0).standard_normal((_SAMPLES, beliefs.mean.shape[1]), np.float32)
    return jax.device_get(compile_program(decode)(policy, beliefs, noise, queries))
