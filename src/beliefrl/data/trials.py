"""Whole trials, padded and masked: the one form that experience takes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree


class Transition(NamedTuple):
    """One step, or many along leading axes. Spaces are in their vector form."""

    observation: Float[Array, "*batch observation"]
    """What the policy acted in; after an episode's end, the reset observation."""
    action: Float[Array, "*batch action"]
    """What the environment executed."""
    reward: Float[Array, "*batch"]
    next_observation: Float[Array, "*batch observation"]
    """What the action led to; at an episode's end, the final observation."""
    terminated: Bool[Array, "*batch"]
    truncated: Bool[Array, "*batch"]

    @property
    def episode_end(self) -> Bool[Array, "*batch"]:
        return self.terminated | self.truncated


class Trials(NamedTuple):
    """A batch of trials. Episodes follow each other without gaps, and zeros pad the end."""

    steps: Transition
    valid: Bool[Array, "trial time"]
    task: Float[Array, "trial task"]
    """Hidden. Only for policies that declare it and for the task decoder's target."""
    task_id: Int[Array, " trial"]
    """Position in the split's list of tasks; 0 where tasks are sampled."""
    info: dict[str, Float[Array, "trial time ..."]]
    extras: PyTree
    """What the policy noted at each step for its own update."""

    @property
    def trial_end(self) -> Bool[Array, "trial time"]:
        return self.valid & ~jnp.pad(self.valid[:, 1:], ((0, 0), (0, 1)))


def zero_padding(valid: Bool[Array, "trial time"], tree: PyTree) -> PyTree:
    """Clear all that lies past each trial's end, so that not even a NaN there can matter."""

    def clear(leaf: Array) -> Array:
        return jnp.where(
            valid.reshape(valid.shape + (1,) * (leaf.ndim - 2)), leaf, leaf.dtype.type(0)
        )

    return jax.tree.map(clear, tree)


def sum_by_episode(
    trials: Trials, values: Float[Array, "trial time"], episodes: int
) -> Float[np.ndarray, "trial episode"]:
    ends, valid = np.asarray(trials.steps.episode_end), np.asarray(trials.valid)
    slot = np.cumsum(ends, axis=1) - ends + episodes * np.arange(len(ends))[:, None]
    sums = np.bincount(slot[valid], np.asarray(values)[valid], minlength=len(ends) * episodes)
    return sums.reshape(len(ends), episodes)
