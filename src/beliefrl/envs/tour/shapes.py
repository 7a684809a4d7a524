"""Boxes, cones and pictures, placed in a room."""

import colorsys
from functools import cache

import numpy as np
from jaxtyping import Float

from beliefrl.envs.tour.scene import Picture, Surface, Triangles, about_z, painted

Colour = tuple[int, ...]
Span = tuple[float, float]
_ROUND_SIDES = 10


class Builder:
    """Shapes are given in the frame of the last `stand_at`."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self._triangles: list[Triangles] = []
        self._colours: list[np.ndarray] = []
        self._panels: list[Surface] = []
        self.stand_at(0, 0, 0)

    def stand_at(self, x: float, y: float, turn: float) -> None:
        self._origin, self._axes = np.array([x, y, 0]), about_z(turn).T

    def colour(
        self, hue: Span = (0, 1), saturation: Span = (0.35, 0.8), value: Span = (0.45, 0.9)
    ) -> Colour:
        drawn = (self.rng.uniform(*span) for span in (hue, saturation, value))
        return tuple(round(255 * share) for share in colorsys.hsv_to_rgb(*drawn))

    def wood(self) -> Colour:
        return self.colour((0.05, 0.1), (0.35, 0.65), (0.35, 0.8))

    def box(self, x: Span, y: Span, z: Span, colour: Colour) -> None:
        low, high = np.sort([x, y, z], axis=1).T
        self._add((low + high) / 2 + (high - low) * _prism(4) * [0.5**0.5, 0.5**0.5, 0.5], colour)

    def cone(self, x: float, y: float, z: Span, radii: Span, colour: Colour) -> None:
        """`radii` are those at its bottom and top."""
        unit = _prism(_ROUND_SIDES)
        top = unit[..., 2:] > 0
        across = np.array([x, y]) + unit[..., :2] * np.where(top, radii[1], radii[0])
        self._add(np.concatenate([across, np.where(top, z[1], z[0])], axis=-1), colour)

    def panel(
        self,
        corner: tuple[float, ...],
        across: tuple[float, ...],
        down: tuple[float, ...],
        picture: Picture,
    ) -> None:
        """A picture whose top left is at `corner`."""
        places = np.array([[[0, 0], [0, 1], [1, 1]], [[0, 0], [1, 1], [1, 0]]], float)
        triangles = self._placed(corner + places @ np.array([across, down]))
        self._panels.append(Surface(triangles, places, picture))

    def surfaces(self) -> list[Surface]:
        solid = painted(np.concatenate(self._triangles), np.concatenate(self._colours))
        return [solid, *self._panels]

    def _add(self, triangles: Triangles, colour: Colour) -> None:
        self._triangles.append(self._placed(triangles))
        self._colours.append(np.full((len(triangles), 3), colour, np.uint8))

    def _placed(self, triangles: Triangles) -> Triangles:
        return self._origin + triangles @ self._axes


@cache
def _prism(sides: int) -> Float[np.ndarray, "face 3 3"]:
    """Within the unit circle, from z = -1 to 1, facing outwards."""
    angles = 2 * np.pi * (np.arange(sides) + 0.5) / sides
    low, high = (np.column_stack([np.cos(angles), np.sin(angles), [z] * sides]) for z in (-1, 1))
    faces = []
    for this in range(sides):
        then = (this + 1) % sides
        faces += [[low[this], low[then], high[then]], [low[this], high[then], high[this]]]
        if 0 < this < then:
            faces += [[high[0], high[this], high[then]], [low[0], low[then], low[this]]]
    return np.array(faces)
