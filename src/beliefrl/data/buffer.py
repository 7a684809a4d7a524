"""The most recent trials, kept inside the training state."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from beliefrl.data.trials import Transition, Trials
from beliefrl.envs.spec import Spec


def blank_trials(spec: Spec, count: int, length: int | None = None) -> Trials:
    """Trials with no valid step, no info and no extras."""

    def zeros(*shape: int, dtype: type = np.float32) -> Array:
        return np.zeros((count, *shape), dtype)  # type: ignore[return-value]

    time, observation = length or spec.trial_steps, len(spec.observation_categories)
    steps = Transition(
        zeros(time, observation),
        zeros(time, len(spec.action_categories)),
        zeros(time),
        zeros(time, observation),
        zeros(time, dtype=bool),
        zeros(time, dtype=bool),
    )
    valid = zeros(time, dtype=bool)
    return Trials(steps, valid, zeros(spec.task_size), zeros(dtype=np.int32), {}, None)


class TrialBuffer(NamedTuple):
    """First in, first out. It must have room for one batch at least."""

    trials: Trials
    cursor: Int[Array, ""]
    size: Int[Array, ""]

    @staticmethod
    def empty(spec: Spec, capacity: int) -> "TrialBuffer":
        return TrialBuffer(blank_trials(spec, capacity), *jax.device_put([np.int32(0)] * 2))

    def add(self, trials: Trials, kept: Bool[Array, " trial"] | None = None) -> "TrialBuffer":
        kept = jnp.ones(len(trials.valid), bool) if kept is None else kept
        capacity, count = len(self.trials.valid), kept.sum()
        rows = jnp.where(kept, (self.cursor + kept.cumsum() - 1) % capacity, capacity)
        stored = jax.tree.map(
            lambda old, new: jnp.asarray(old).at[rows].set(new, mode="drop"),
            self.trials,
            trials._replace(info={}, extras=None),
        )
        size = jnp.minimum(self.size + count, capacity)
        return TrialBuffer(stored, (self.cursor + count) % capacity, size)

    def sample(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Trials:
        index = jnp.minimum((jax.random.uniform(key, shape) * self.size).astype(int), self.size - 1)
        return jax.tree.map(lambda leaf: leaf[index], self.trials)
