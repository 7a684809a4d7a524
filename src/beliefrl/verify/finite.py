"""Finite Markov chains and decision processes, stored sparsely."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float
from scipy import sparse

from beliefrl.errors import UsageError


@dataclass(frozen=True, eq=False)
class FiniteModel:
    """With one row for each state it is a chain; else a state's choices are adjacent rows."""

    transitions: sparse.csr_array
    rewards: Float[np.ndarray, " row"]
    initial: Float[np.ndarray, " state"]
    labels: dict[str, Bool[np.ndarray, " state"]]

    def __post_init__(self) -> None:
        matrix = self.transitions
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        sums = np.append(matrix.sum(axis=1), self.initial.sum())
        if not (fine := np.abs(sums - 1) <= 1e-9).all():
            row = fine.argmin()
            which = "The initial probabilities" if row == len(sums) - 1 else f"Those of row {row}"
            raise UsageError(
                f"Transition probabilities must sum to 1. {which} sum to {sums[row]:.12g}."
            )
        if min(matrix.data.min(), self.initial.min()) < 0 or not np.isfinite(self.rewards).all():
            raise UsageError("A model has a negative probability, or a reward that is not finite.")

    @property
    def states(self) -> int:
        return len(self.initial)

    @property
    def choices(self) -> int:
        return len(self.rewards) // self.states

    def under(self, choices: np.ndarray) -> "FiniteModel":
        """The chain in which each state takes its entry of `choices`."""
        rows = np.arange(self.states) * self.choices + choices
        return FiniteModel(self.transitions[rows], self.rewards[rows], self.initial, self.labels)
