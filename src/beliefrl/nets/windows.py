"""A trial stored as rows, and the fixed window of latest rows that a TD3 agent reads.

Each decision is one row. An episode's final observation is one more, with no action or reward.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Shaped

from beliefrl.envs.images import ObservationPart, picture_shape


class Rows(NamedTuple):
    image: Shaped[Array, "*rows height width channel"]
    """From 0 to 255; empty without images."""
    vector: Float[Array, "*rows vector"]
    action: Float[Array, "*rows action"]
    reward: Float[Array, "*rows"]
    """Summed over the frames for which the action was held."""
    final: Float[Array, "*rows"]
    age: Float[Array, "*rows"]
    """Rows since its episode began."""
    present: Float[Array, "*rows"]
    """0 for the padding before a trial's first row."""


Window = Rows
"""With axes (batch, row). The last row is the present, of which only the observation counts."""


@dataclass(frozen=True)
class Layout:
    """How an observation becomes a row, and how many earlier rows a window has."""

    images: tuple[ObservationPart, ...]
    vectors: tuple[ObservationPart, ...]
    actions: int
    repeat: int
    lookback: int

    @cached_property
    def picture_shape(self) -> tuple[int, int, int]:
        return picture_shape(self.images)

    @cached_property
    def vector_size(self) -> int:
        return sum(len(part.categories) for part in self.vectors)

    def image(self, observation: Any, xp: Any) -> Any:
        none = xp.zeros((*observation.shape[:-1], 0, 0, 0), np.float32)
        return xp.concatenate([x.picture(observation, xp) for x in self.images] or [none], -1)

    def vector(self, observation: Any, xp: Any) -> Any:
        none = xp.zeros((*observation.shape[:-1], 0), np.float32)
        return xp.concatenate([part.of(observation) for part in self.vectors] or [none], -1)

    def blank(self, count: int, image_type: Any = np.float32) -> Any:
        shapes = ((self.vector_size,), (self.actions,), (), (), (), ())
        numbers: Any = (np.zeros((count, *shape), np.float32) for shape in shapes)
        image: Any = np.zeros((count, *self.picture_shape), image_type)
        return Rows(image, *numbers)
