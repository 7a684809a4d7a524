"""A large replay in NumPy, which holds each image once and as bytes."""

from operator import itemgetter
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np
from jaxtyping import Float, Int, PyTree

from beliefrl.core.trials import Trials
from beliefrl.nets.windows import Layout, Rows, Window
from beliefrl.rl.algorithm import Batch

Places = Int[np.ndarray, "*batch"]
"""Rows are numbered from the first that was ever added."""


class Stored(NamedTuple):
    rows: Rows
    depth: Int[np.ndarray, " row"]
    """Rows since its trial began."""
    terminal: Float[np.ndarray, " row"]
    """1 for the final observation of a terminated episode."""
    bonus: Float[np.ndarray, " row"] | None
    """The exploration bonus, kept apart since a context must read the reward alone."""


class Replay:
    """TD3's replay: first in, first out. Its memory is touched only as it fills."""

    def __init__(self, layout: Layout, capacity: int, with_bonus: bool = False) -> None:
        self.layout, self.capacity = layout, capacity
        self.added = self.frames = 0
        self._stored = _blank(layout, capacity, with_bonus)

    @staticmethod
    def row_bytes(layout: Layout) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(_blank(layout, 1)))

    @property
    def oldest(self) -> int:
        return max(0, self.added - self.capacity)

    def add(self, trials: Trials, bonus: Float[np.ndarray, "trial time"] | None = None) -> None:
        steps, valid = jax.device_get((trials.steps, trials.valid))
        for trial, length in enumerate(valid.sum(axis=1).tolist()):
            own = jax.tree.map(itemgetter((trial, slice(length))), (steps, bonus))
            self.extend(_as_rows(self.layout, *own))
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
        """Uniform draws of decisions with complete windows, within the `latest` rows if given."""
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

    def batch(
        self, places: Places, count: int, discount: float, weights: tuple[float, float] = (1, 0)
    ) -> Batch:
        """`count`-step returns. They stop at an episode's end, and bootstrap past a time limit.

        `weights` are those of the reward and of the bonus.
        """
        ahead = (places[..., None] + np.arange(count)) % self.capacity
        within = np.cumprod(self._stored.rows.final[ahead] == 0, axis=-1)
        paid = weights[0] * self._stored.rows.reward[ahead]
        if self._stored.bonus is not None:
            paid += weights[1] * self._stored.bonus[ahead]
        reward = (within * paid) @ discount ** np.arange(count)
        taken = within.sum(axis=-1)
        going_on = 1 - self._stored.terminal[(places + taken) % self.capacity]
        numbers: Any = (x.astype(np.float32) for x in (reward, going_on * discount**taken))
        now, following = self.window(places), self.window(places + taken)
        return Batch(now, now.action[..., -1, :], next(numbers), following, next(numbers))


def _blank(layout: Layout, count: int, with_bonus: bool = False) -> Any:
    rows, bonus = layout.blank(count, np.uint8), np.zeros(count, np.float32) if with_bonus else None
    return Stored(rows, np.zeros(count, np.int32), np.zeros(count, np.float32), bonus)


def _as_rows(layout: Layout, steps: Any, bonus: Any) -> Stored:
    """The rows of one trial, whose `steps` have no padding."""
    episodes, start = [], 0
    for stop in (np.flatnonzero(steps.episode_end) + 1).tolist():
        times = np.arange(start, stop, layout.repeat)
        seen = np.concatenate([steps.observation[times], steps.next_observation[stop - 1 : stop]])
        episode = _blank(layout, len(seen), bonus is not None)
        rows = episode.rows
        rows.image[:], rows.vector[:] = layout.image(seen, np), layout.vector(seen, np)
        rows.action[:-1] = steps.action[times]
        rows.reward[:-1] = np.add.reduceat(steps.reward[:stop], times)
        if bonus is not None:
            episode.bonus[:-1] = np.add.reduceat(bonus[:stop], times)
        rows.age[:], rows.present[:], rows.final[-1] = np.arange(len(seen)), 1, 1
        episode.terminal[-1], start = steps.terminated[stop - 1], stop
        episodes.append(episode)
    trial = jax.tree.map(lambda *leaves: np.concatenate(leaves), *episodes)
    return trial._replace(depth=np.arange(len(trial.depth), dtype=np.int32))


@runtime_checkable
class Replays(Protocol):
    """A learner whose replay is too large for its state, and is saved in shards."""

    @property
    def replay_size(self) -> tuple[int, int]:
        """(rows, bytes in each)"""

    def new_replay(self) -> Replay: ...

    def train_from_replay(
        self, state: PyTree, replay: Replay, trials: Trials, rng: np.random.Generator
    ) -> tuple[PyTree, dict[str, float]]:
        """After each update: add its trials to the replay, and learn from that."""
