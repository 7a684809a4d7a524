"""Observations into the rows of one array, faster than turning each into a vector."""

from typing import Any

import numpy as np
from jaxtyping import Float

from beliefrl.envs.spaces import (
    Space,
    categories,
    has_appended_mask,
    mask_entries,
    observation_to_vector,
    offsets,
)
from beliefrl.envs.spec import leaves

Rows = Float[np.ndarray, "trial observation"]


class ObservationWriter:
    """An observation that does not fit its space takes the slow path, which names the mistake."""

    def __init__(self, space: Space) -> None:
        self._space, self._offsets, self._places, start = space, offsets(space), [], 0
        # The simulator writes an appended mask itself.
        own = space["parts"][0][1] if has_appended_mask(space) else space
        for keys, leaf in () if own.get("padded") else leaves(own):
            shape, stop = tuple(leaf["shape"]), start + len(categories(leaf))
            self._places.append((keys, shape, slice(start, stop) if shape else start, leaf))
            start = stop
        self._flat = not own.get("padded") and all(len(x[1]) < 2 for x in self._places)
        self._shifted = bool(self._offsets.any())

    def put(self, rows: Rows, row: int, observation: Any) -> None:
        """Call `finish` after the last."""
        if self._flat:
            try:
                for keys, shape, place, _ in self._places:
                    entry = observation
                    for key in keys:
                        entry = entry[key]
                    if getattr(entry, "shape", ()) != shape:
                        break
                    rows[row, place] = entry
                else:
                    return
            except (LookupError, TypeError, ValueError):
                pass
        rows[row] = observation_to_vector(self._space, observation) + self._offsets

    def finish(self, rows: Rows, written: Any) -> None:
        if self._shifted:
            rows[written] -= self._offsets

    def of_batch(self, observations: Any, count: int) -> Rows:
        """From a batched simulator, whose arrays have a first axis of `count` rows."""
        rows = np.zeros((count, len(self._offsets)), np.float32)
        if entries := has_appended_mask(self._space) and mask_entries(self._space):
            rows[:, entries] = 1
        for keys, shape, place, leaf in self._places:
            entry = observations
            for key in keys:
                entry = entry[key]
            if np.shape(entry) != (count, *shape):
                raise ValueError(
                    f"The batch of observations has shape {np.shape(entry)}, but {count} of its "
                    f"space have shape {(count, *shape)}."
                )
            if "shrunk" in leaf:
                entry = [observation_to_vector(leaf, image) for image in entry]
            rows[:, place] = np.reshape(entry, rows[:, place].shape)
        return rows - self._offsets
