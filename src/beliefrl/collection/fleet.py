"""The units of a continuing plant that a training keeps running from one batch to the next."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from beliefrl.core.trials import twin_rows
from beliefrl.envs.host.simulator import Ticket

_LIVES = (0.6, 40.0)
"""The typical life of the first row's units and of the last's, in windows. Every batch then holds
start-ups, about a third of it, beside units of all ages."""


class Units(NamedTuple):
    """The running unit of each batch row. Replaying its actions restores a plant's state."""

    origins: Int[np.ndarray, "row 3"]
    """The place of its task in the list, and its ticket's task and seed."""
    windows_left: Int[np.ndarray, " row"]
    """0 where a new unit takes the row."""
    ages: Int[np.ndarray, " row"]
    actions: Float[np.ndarray, "step action"]
    """Each unit's actions since its start, concatenated in row order."""
    memory: Float[np.ndarray, "row memory"]

    def renewed(self, ids: Any, tickets: list[Ticket], rng: np.random.Generator) -> "Units":
        """Starts a new unit in each free row. Twin rows share the first one's ticket and life."""
        typical, free = np.geomspace(*_LIVES, len(ids)), self.windows_left == 0
        lives = np.maximum(1, np.round(typical * rng.uniform(0.5, 1.5, len(ids)))).astype(int)
        new = np.column_stack([ids, [x.task for x in tickets], [x.seed for x in tickets]])
        first = np.minimum(np.arange(len(ids)), twin_rows(len(ids)))
        new, lives = new[first], lives[first]
        return self._replace(
            origins=np.where(free[:, None], new, self.origins),
            windows_left=np.where(free, lives, self.windows_left),
        )

    def tickets(self) -> list[Ticket]:
        rows = zip(self.origins.tolist(), self._pasts(), self.windows_left > 1, strict=True)
        return [Ticket("train", task, seed, past, on) for (_, task, seed), past, on in rows]

    def after(
        self,
        actions: Float[np.ndarray, "row time action"],
        lasted: Bool[np.ndarray, " row"],
        memory: Float[np.ndarray, "row memory"],
    ) -> "Units":
        left = np.where(lasted & lasted[twin_rows(len(lasted))], self.windows_left - 1, 0)
        rows = zip(self._pasts(), actions, left, strict=True)
        kept = [part for past, new, lives in rows if lives for part in (past, new)]
        ages = np.where(left > 0, self.ages + actions.shape[1], 0)
        return Units(self.origins, left, ages, np.concatenate([self.actions[:0], *kept]), memory)

    def _pasts(self) -> list[np.ndarray]:
        return np.split(self.actions, self.ages.cumsum()[:-1])


class Fleet:
    """A training's units. With overlap, collection is one batch ahead of learning."""

    def __init__(self, units: Units, random_return: float) -> None:
        self._random_return = random_return
        self.latest = units
        """The units after the last collected batch."""
        self.saved = units
        """The units after the last batch that was learned from. A resumed run starts here."""

    def ran_away(
        self, ages: Int[np.ndarray, " row"], returns: Float[np.ndarray, " row"]
    ) -> Bool[np.ndarray, " row"]:
        """The units that earned far less in their window than any new one, or than random actions.

        A plant that integrates drifts without bound under an early policy, and such units would
        drown out all others.
        """
        if not len(new := returns[ages == 0]):
            return np.zeros(len(ages), bool)
        least = min(new.min(), self._random_return)
        return returns < least - max(new.max() - least, abs(least))

    @staticmethod
    def empty(rows: int, actions: int, random_return: float) -> "Fleet":
        none, shapes = np.zeros(rows, int), ((0, actions), (rows, 0))
        blank = (np.zeros(shape, np.float32) for shape in shapes)
        return Fleet(Units(np.zeros((rows, 3), int), none, none, *blank), random_return)
