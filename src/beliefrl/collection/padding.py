"""The shapes of a run's batches, which follow the steps that its trials take.

Each new shape costs a compilation. So a shorter length is adopted only once the padding that it
would have saved has cost about as much, and a longer one leaves room to grow.
"""

import math
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Int

_STEPS_PER_COMPILATION, _ROOM, _ROOM_TO_GROW = 300_000, 1.5, 3


@dataclass
class Padding:
    """Chooses each batch's padded length. Checkpoints store it, as later batches depend on it."""

    lengths: list[int] = field(default_factory=list)
    """The padded lengths that the update has been compiled for."""
    planned: int = 0
    """The length that the last batch needed, and that the next is sized for; 0 before any."""
    wasted: int = 0
    """Steps of padding that a new length would have saved."""

    def fit(self, steps: Int[np.ndarray, " trial"], limit: int) -> int:
        """The length for a batch whose trials took so many steps."""
        longest, sized_for = int(steps.max()), self.planned
        tight = longest if longest == steps.min() else math.ceil(_ROOM * longest)
        needed = min((x for x in self.lengths if x >= longest), default=None)
        if needed is None:
            needed = _ROOM_TO_GROW * longest if self.lengths else tight
            needed = limit if 2 * needed > limit else needed
        elif needed >= 2 * tight:
            self.wasted += (needed - tight) * len(steps)
            if self.wasted > _STEPS_PER_COMPILATION:
                needed, self.wasted = tight, 0
        self.lengths, self.planned = sorted({*self.lengths, needed}), needed
        return max(needed, sized_for)


def multiple(length: int, trials: int, limit: int, batch_steps: int | None) -> int:
    """How many times `trials` of this length make a batch of about `batch_steps`."""
    if batch_steps is None or not length:
        return 1
    return 2 ** max(0, round(math.log2(min(batch_steps / trials, limit) / length)))
