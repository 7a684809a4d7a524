"""Real trials as sequences of codes, and the finite model that they are compared with."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from beliefrl.verify.finite import FiniteModel

Codes = Int[np.ndarray, "*shape"]
"""Bit i of a code is worth 2^i. The labels come first, and end with `end` and `reset`."""


def packed(bits: Bool[np.ndarray, "*shape bit"]) -> Codes:
    return bits @ (1 << np.arange(bits.shape[-1], dtype=np.int64))


def unpacked(codes: Codes, size: int) -> Bool[np.ndarray, "*shape bit"]:
    return (codes[..., None] >> np.arange(size) & 1).astype(bool)


def labels_of(codes: Codes, names: Sequence[str]) -> dict[str, Bool[np.ndarray, "*shape"]]:
    return {name: (codes >> index & 1).astype(bool) for index, name in enumerate(names)}


def reset_after(codes: Codes, labels: int) -> Codes:
    """A reset state keeps the labels of the state before it, so that G "safe" can be true."""
    return codes & (1 << labels - 2) - 1 | 1 << labels - 1


class Walks(NamedTuple):
    """Each trial's sequence of codes, padded with its reset state."""

    codes: Int[np.ndarray, "trial place"]
    rewards: Float[np.ndarray, "trial place"]
    lengths: Int[np.ndarray, " trial"]
    paid: Bool[np.ndarray, "trial place"]
    """Where a step is taken: not at an episode's end."""

    @staticmethod
    def of(codes: Codes, rewards: np.ndarray, labels: int) -> "Walks":
        """Built from codes whose reset state has only the `reset` bit set."""
        over = (codes >> labels - 1 & 1).astype(bool)
        lengths = (~over).sum(axis=1)
        last = np.take_along_axis(codes, lengths[:, None] - 1, axis=1)
        kept = np.s_[:, : lengths.max() + 1]
        codes = np.where(over, reset_after(last, labels), codes)
        return Walks(
            codes[kept], rewards[kept].astype(float), lengths, codes[kept] >> labels - 2 & 3 == 0
        )

    @property
    def playing(self) -> Bool[np.ndarray, "trial place"]:
        return np.arange(self.codes.shape[1]) < self.lengths[:, None]

    def returns(self, discount: float) -> Float[np.ndarray, "trial place"]:
        """The discounted return from each place on."""
        from scipy.signal import lfilter

        return lfilter([1], [1, -discount], self.rewards[:, ::-1])[:, ::-1]

    def pasts(self, labels: int, remembered: bool) -> Int[np.ndarray, "trial place"]:
        """The step count, packed above a bit for each label that has changed; 0 after reset."""
        own = self.codes & (1 << labels - 2) - 1
        changed = np.bitwise_or.accumulate(own ^ own[:, :1], axis=1)
        return (np.arange(own.shape[1]) << labels - 2 | changed) * (self.playing & remembered)


@dataclass(frozen=True, eq=False)
class LatentModel:
    """A chain whose states are (code, past), in that order.

    A code alone forgets how long it has been held and what came before, and so gets time limits
    and first visits wrong. Where pasts are not `remembered`, they are all 0.
    """

    chain: FiniteModel
    codes: Int[np.ndarray, " state"]
    pasts: Int[np.ndarray, " state"]
    remembered: bool
    decisions: FiniteModel | None = None
    """The same states with all latent actions, where those are known."""

    def states_of(self, walks: Walks) -> Int[np.ndarray, "trial place"]:
        """The model's state at each place, or -1 where it has none."""
        pasts = walks.pasts(len(self.chain.labels), self.remembered)
        tables = np.unique(self.codes), np.unique(self.pasts)
        keys = _keys(self.codes, self.pasts, *tables)
        found = np.searchsorted(keys, _keys(walks.codes, pasts, *tables)).clip(max=len(keys) - 1)
        same = (self.codes[found] == walks.codes) & (self.pasts[found] == pasts)
        return np.where(same, found, -1)


def _keys(codes: Codes, pasts: Codes, all_codes: Codes, all_pasts: Codes) -> Codes:
    return np.searchsorted(all_codes, codes) * len(all_pasts) + np.searchsorted(all_pasts, pasts)


def counted_model(batches: Sequence[Walks], names: Sequence[str], remembered: bool) -> LatentModel:
    """The most likely chain: each row is the frequencies of what followed its state."""
    pieces = []
    for walks in batches:
        # Each trial up to its first reset state, which leads to itself.
        places = np.arange(walks.codes.shape[1])[None]
        kept = places <= walks.lengths[:, None]
        columns = (walks.codes, walks.pasts(len(names), remembered), walks.rewards, walks.playing)
        pieces.append([x[kept] for x in (*columns, np.broadcast_to(places == 0, kept.shape))])
    codes, pasts, rewards, playing, starts = map(np.concatenate, zip(*pieces, strict=True))
    keys = _keys(codes, pasts, np.unique(codes), np.unique(pasts))
    _, first, state, visits = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    following, size = np.where(playing, np.roll(state, -1), state), len(first)
    counts = sparse.csr_array((np.ones(len(state)), (state, following)), shape=(size, size))
    chain = FiniteModel(
        sparse.diags_array(1 / visits) @ counts,
        np.bincount(state, rewards) / visits,
        np.bincount(state[starts], minlength=size) / starts.sum(),
        labels_of(codes[first], names),
    )
    return LatentModel(chain, codes[first], pasts[first], remembered)
