"""Trials as sequences of states, which is how a finite model sees them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from beliefrl.core.trials import Trials, flattened

_LONGEST_STAY = 32


class Paths(NamedTuple):
    """Every state of a trial in turn, each episode's last included, and then the reset state.

    Nothing is done or paid in an episode's last state, nor in the reset state, which is all zeros
    but for its label and fills the rest.
    """

    state: Float[Array, "*batch state"]
    labels: Float[Array, "*batch label"]
    """The last two are `end` and `reset`."""
    action: Float[Array, "*batch action"]
    advice: Float[Array, "*batch action"]
    """What the teacher would do."""
    reward: Float[Array, "*batch"]

    @property
    def is_reset(self) -> Bool[Array, "*batch"]:
        return self.labels[..., -1] > 0.5

    @property
    def acts(self) -> Bool[Array, "*batch"]:
        return self.labels[..., -2:].sum(axis=-1) < 0.5


class Moves(NamedTuple):
    origin: Paths
    next_state: Float[Array, "*batch state"]
    next_labels: Float[Array, "*batch label"]


def arrange(trials: Trials, before: PyTree, after: PyTree, episodes: int) -> PyTree:
    """Lay out values from before each step, and from after each episode's last, along the path."""
    count, steps = trials.valid.shape
    ends, places = trials.steps.episode_end, steps + episodes + 1
    place = jnp.arange(steps)[None] + jnp.cumsum(ends, axis=1) - ends
    trial = jnp.arange(count)[:, None]

    def spread(first: Array, last: Array) -> Array:
        laid = jnp.zeros((count, places, *first.shape[2:]), first.dtype)
        laid = laid.at[trial, jnp.where(trials.valid, place, places)].set(first, mode="drop")
        return laid.at[trial, jnp.where(ends, place + 1, places)].set(last, mode="drop")

    return jax.tree.map(spread, before, after)


def moves(paths: Paths, stay: float, key: PRNGKeyArray) -> tuple[Moves, Bool[Array, " move"]]:
    """Each move, and whether it is real.

    The reset state leads to itself with the chance `stay`, and else to the trial's first state.
    """
    count, places = paths.reward.shape
    length: Int[Array, " trial"] = (~paths.is_reset).sum(axis=1)
    staying = jax.random.uniform(key, (count, _LONGEST_STAY)) < stay
    last = (length + jnp.cumprod(staying, axis=1).sum(axis=1))[:, None]
    place, trial = jnp.arange(places + _LONGEST_STAY)[None], jnp.arange(count)[:, None]
    origin = jax.tree.map(lambda leaf: leaf[trial, jnp.minimum(place, places - 1)], paths)
    following = jnp.where(place == last, 0, jnp.minimum(place + 1, places - 1))
    made = Moves(origin, paths.state[trial, following], paths.labels[trial, following])
    return flattened((made, place <= last))
