"""Rearranging a trial's steps by episode, and back."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped

from beliefrl.envs.spec import Spec


class EpisodeGrid(NamedTuple):
    """One trial with a row for each episode, so that comparing steps within episodes is cheap."""

    time: Int[Array, "episode slot"]
    filled: Bool[Array, "episode slot"]
    episode: Int[Array, " time"]
    slot: Int[Array, " time"]

    @staticmethod
    def of(ends: Bool[Array, " time"], valid: Bool[Array, " time"], spec: Spec) -> "EpisodeGrid":
        episodes, limit = spec.episodes_per_trial, spec.max_episode_steps
        ends, slots = ends & valid, jnp.arange(min(limit, len(valid)))[None]
        episode = jnp.minimum(ends.cumsum() - ends, episodes - 1)
        lengths = ((episode[None] == jnp.arange(episodes)[:, None]) & valid[None]).sum(axis=1)
        starts = lengths.cumsum() - lengths
        time = jnp.minimum(starts[:, None] + slots, valid.sum() - 1)
        slot = jnp.minimum(jnp.arange(len(valid)) - starts[episode], slots.size - 1)
        return EpisodeGrid(time, slots < lengths[:, None], episode, slot)

    def split(self, values: Shaped[Array, "time ..."]) -> Shaped[Array, "episode slot ..."]:
        return values[self.time]

    def join(self, values: Shaped[Array, "episode slot ..."]) -> Shaped[Array, "time ..."]:
        return values[self.episode, self.slot]
