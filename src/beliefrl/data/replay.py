"""A large replay in NumPy, which holds each image once and as bytes."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from beliefrl.data.trials import Trials
from beliefrl.nets.windows import Layout, Rows, Window

Places = Int[np.ndarray, "*batch"]
"""Rows are numbered from the first that was ever added."""


class Stored(NamedTuple):
    rows: Rows
    depth: Int[np.ndarray, " row"]
    """Rows since its trial began."""
    terminal: Float[np.ndarray, " row"]
    """1 for a final observation after which nothing follows."""


class Steps(NamedTuple):
    now: Window
    reward: Float[Array, " batch"]
    """Discounted, over n rows or up to the episode's end."""
    discount: Float[Array, " batch"]
    following: Window


class Replay:
    """First in, first out. Its memory is touched only as it fills."""

    def __init__(self, layout: Layout, capacity: int) -> None:
        self.layout, self.capacity = layout, capacity
        self.added = self.frames = 0
        self._stored = _blank(layout, capacity)

    @staticmethod
    def row_bytes(layout: Layout) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(_blank(layout, 1)))

    @property
    def oldest(self) -> int:
        return max(0, self.added - self.capacity)

    def add(self, trials: Trials) -> None:
        steps, valid = jax.device_get((trials.steps, trials.valid))
        for trial, length in enumerate(valid.sum(axis=1).tolist()):
            self.extend(_as_rows(self.layout, type(steps)(*(x[trial, :length] for x in steps))))
            self.frames += length

    def extend(self, new: Stored) -> None:
        count = len(new.depth)
        places = np.arange(self.added, self.added + count)[-self.capacity :] % self.capacity
        for old, leaf in zip(*map(jax.tree.leaves, (self._stored, new)), strict=True):
            old[places] = leaf[-self.capacity :]
        self.added += count

    def at(self, places: Places) -> Stored:
        return jax.tree.map(lambda leaf: leaf.take(places, axis=0, mode="wrap"), self._stored)

    def draw(self, rng: np.random.Generator, shape: Any, latest: int | None = None) -> Places:
        """Uniformly among the decisions whose windows are whole, or among the `latest` rows."""
        first = self.oldest + self.layout.lookback * (self.oldest > 0)
        first = max(first, self.added - (latest or self.added))
        places = rng.integers(first, self.added, shape)
        while (final := self._stored.rows.final[places % self.capacity] > 0).any():
            places[final] = rng.integers(first, self.added, final.sum())
        return places

    def decisions(self) -> Places:
        places = np.arange(self.oldest, self.added)
        return places[self._stored.rows.final[places % self.capacity] == 0]

    def window(self, places: Places) -> Window:
        back = np.arange(self.layout.lookback, -1, -1)
        ring = (places[..., None] - back) % self.capacity
        rows = jax.tree.map(lambda leaf: leaf.take(ring, axis=0), self._stored.rows)
        present = back <= self._stored.depth[ring[..., -1:]]
        return rows._replace(present=present.astype(np.float32))

    def steps(self, places: Places, count: int, discount: float) -> Steps:
        """`count`-step returns. They stop at an episode's end, and bootstrap past a time limit."""
        ahead = (places[..., None] + np.arange(count)) % self.capacity
        within = np.cumprod(self._stored.rows.final[ahead] == 0, axis=-1)
        reward = (within * self._stored.rows.reward[ahead]) @ discount ** np.arange(count)
        taken = within.sum(axis=-1)
        going_on = 1 - self._stored.terminal[(places + taken) % self.capacity]
        numbers: Any = (x.astype(np.float32) for x in (reward, going_on * discount**taken))
        return Steps(self.window(places), next(numbers), next(numbers), self.window(places + taken))


def _blank(layout: Layout, count: int) -> Any:
    rows = layout.blank(count, np.uint8)
    return Stored(rows, np.zeros(count, np.int32), np.zeros(count, np.float32))


def _as_rows(layout: Layout, steps: Any) -> Stored:
    """Of one trial, without its padding."""
    episodes, start = [], 0
    for stop in (np.flatnonzero(steps.episode_end) + 1).tolist():
        times = np.arange(start, stop, layout.repeat)
        seen = np.concatenate([steps.observation[times], steps.next_observation[stop - 1 : stop]])
        episode = _blank(layout, len(seen))
        rows = episode.rows
        rows.image[:], rows.vector[:] = layout.image(seen, np), layout.vector(seen, np)
        rows.action[:-1] = steps.action[times]
        rows.reward[:-1] = np.add.reduceat(steps.reward[:stop], times)
        rows.age[:], rows.present[:], rows.final[-1] = np.arange(len(seen)), 1, 1
        episode.terminal[-1], start = steps.terminated[stop - 1], stop
        episodes.append(episode)
    trial = jax.tree.map(lambda *leaves: np.concatenate(leaves), *episodes)
    return trial._replace(depth=np.arange(len(trial.depth), dtype=np.int32))
