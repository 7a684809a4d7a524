"""Whole trials, padded and masked: the one form that experience takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from beliefrl.envs.spec import Spec

COST, COST_WEIGHT = "cost", "cost_weight"
"""In `Trials.info`, under limits: how far each step is to blame, and how much that counts beside
the reward. At the rate that is aimed at, costs have a mean square near 1. No memory reads them."""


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
    """Per-step outputs of the policy that its update needs, such as log probabilities."""

    @property
    def trial_end(self) -> Bool[Array, "trial time"]:
        return self.valid & ~jnp.pad(self.valid[:, 1:], ((0, 0), (0, 1)))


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


def zero_padding(valid: Bool[Array, "trial time"], tree: PyTree) -> PyTree:
    """Clear all that lies past each trial's end, so that not even a NaN there can matter."""

    def clear(leaf: Array) -> Array:
        return jnp.where(
            valid.reshape(valid.shape + (1,) * (leaf.ndim - 2)), leaf, leaf.dtype.type(0)
        )

    return jax.tree.map(clear, tree)


def with_length(trials: Trials, length: int) -> Trials:
    """The trials, cut or padded to `length` steps. They may have several batch axes."""
    axis, missing = trials.valid.ndim - 1, length - trials.valid.shape[-1]

    def resize(leaf: Array) -> Array:
        if missing <= 0:
            return leaf[(slice(None),) * axis + (slice(length),)]
        # JAX would compile for each new length.
        xp: Any = np if isinstance(leaf, np.ndarray) else jnp
        return xp.pad(leaf, [(0, missing * (each == axis)) for each in range(leaf.ndim)])

    timed = {name: getattr(trials, name) for name in ("steps", "valid", "info", "extras")}
    return trials._replace(**jax.tree.map(resize, timed)) if missing else trials


def loosely_padded(trials: Trials, limit: int) -> Trials:
    """Padded to one of a few lengths, so that a jitted function rarely recompiles."""
    length = trials.valid.shape[1]
    return with_length(trials, min(limit, max(32, 1 << (length - 1).bit_length())))


def joined(batches: Sequence[Trials], axis: int = 0) -> Trials:
    if len(batches) == 1:
        return batches[0]
    xp: Any = np if isinstance(batches[0].valid, np.ndarray) else jnp
    length = max(batch.valid.shape[-1] for batch in batches)
    alike = [with_length(batch, length) for batch in batches]
    return jax.tree.map(lambda *leaves: xp.concatenate(leaves, axis), *alike)


def sum_by_episode(
    trials: Trials, values: Float[Array, "trial time"], episodes: int
) -> Float[np.ndarray, "trial episode"]:
    ends, valid = np.asarray(trials.steps.episode_end), np.asarray(trials.valid)
    slot = np.cumsum(ends, axis=1) - ends + episodes * np.arange(len(ends))[:, None]
    sums = np.bincount(slot[valid], np.asarray(values)[valid], minlength=len(ends) * episodes)
    return sums.reshape(len(ends), episodes)


def real_trials(trials: Trials) -> Bool[Array, " trial"]:
    """False for the virtual trials, whose policy was shown imagined rewards."""
    if "virtual" not in trials.info:
        return np.ones(len(trials.valid), bool)  # type: ignore[return-value]
    return ~trials.info["virtual"][:, 0]


def twin_rows(count: int) -> Int[np.ndarray, " row"]:
    """In the training of a continuing job, neighbouring rows are twins: they have the same task and
    the same chance, and differ only by the noise on their actions. An odd one is its own twin."""
    return np.minimum(np.arange(count) ^ 1, count - 1)


def swapped(tree: PyTree) -> PyTree:
    """From axes (trial, time) to (time, trial), or back."""
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), tree)


def flattened(tree: PyTree) -> PyTree:
    """From axes (trial, time) to one axis of steps."""
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), tree)


def at_times(values: Array, time: Int[Array, "trial step"]) -> Array:
    """Each trial's `values` at its own times."""
    return jax.vmap(lambda row, index: row[index])(values, time)


def in_batches(trials: Trials, count: int, size: int) -> Trials:
    """`count` stacked batches of `size` trials, without info. Trials repeat if they run out."""
    rows = np.resize(np.arange(len(trials.valid)), (count, size))
    return jax.tree.map(lambda leaf: leaf[rows], trials._replace(info={}))


def tree_where(condition: Bool[Array, ""], chosen: PyTree, otherwise: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)
