"""Where the named parts of an observation lie in its vector, and which of them are images."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from beliefrl.envs.spaces import Space, categories
from beliefrl.envs.spec import leaves
from beliefrl.errors import UsageError

_LEAST_SIDE = 12


class ObservationPart(NamedTuple):
    name: str
    start: int
    shape: tuple[int, ...]
    categories: tuple[int, ...]
    shades: tuple[float, float] | None
    """The darkest and the brightest value, if it is an image."""

    def of(self, vector: Any) -> Any:
        return vector[..., self.start : self.start + len(self.categories)]

    @property
    def columns(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def picture_shape(self) -> tuple[int, int, int]:
        """(height, width, channels). Colours and stacked frames are channels alike."""
        axis = _first_side(self.shape)
        height, width = self.shape[axis : axis + 2]
        return height, width, len(self.categories) // (height * width)

    def picture(self, vector: Any, xp: Any) -> Any:
        assert self.shades is not None
        (low, high), batch = self.shades, vector.shape[:-1]
        height, width, channels = self.picture_shape
        stacked = math.prod(self.shape[: _first_side(self.shape)])
        planes = self.of(vector).reshape(*batch, stacked, height, width, channels // stacked)
        values = xp.moveaxis(planes, -4, -2).reshape(*batch, height, width, channels)
        return xp.clip(xp.floor((values - low) * (255 / (high - low)) + 0.5), 0, 255)


def find_parts(space: Space) -> list[ObservationPart]:
    parts: list[ObservationPart] = []
    start = 0
    for keys, leaf in leaves(space):
        name = ".".join(map(str, keys)).lstrip(".") or "observation"
        shape = tuple(leaf.get("shrunk") or leaf["shape"])
        parts.append(ObservationPart(name, start, shape, categories(leaf), _shades(leaf)))
        start += len(parts[-1].categories)
    return parts


def picture_shape(images: Sequence[ObservationPart]) -> tuple[int, int, int]:
    """The shape of all images joined along their channels; zeros without any."""
    shapes = [part.picture_shape for part in images] or [(0, 0, 0)]
    if len({shape[:2] for shape in shapes}) > 1:
        raise UsageError(
            f"The images {', '.join(part.name for part in images)} differ in size. Make them "
            "alike, lower run.image_size, or leave one out with inputs.ignored."
        )
    return *shapes[0][:2], sum(shape[2] for shape in shapes)


def _first_side(shape: Sequence[int]) -> int:
    return int(np.argmax(np.minimum(shape[:-1], shape[1:])))


def _shades(space: Space) -> tuple[float, float] | None:
    shape = space["shape"]
    if space["kind"] != "box" or len(shape) < 2:
        return None
    if min(shape[_first_side(shape) :][:2]) < _LEAST_SIDE:
        return None
    low, high = space.get("range") or ((0, 255) if space["dtype"] == "uint8" else (0, 0))
    return (low, high) if low < high else None
