"""Furnished rooms, each drawn from its number."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Literal

import numpy as np

from beliefrl.envs.tour import furniture, textures
from beliefrl.envs.tour.furniture import DARK, PIECES, WHITE, Piece
from beliefrl.envs.tour.scene import CameraBox, Scene, build_model
from beliefrl.envs.tour.shapes import Builder, Colour, Span

_HEIGHT, _CORNER, _CLEARANCE, _EYE_LEVELS = 2.7, 0.95, 0.7, (1.0, 2.2)
_ROUND_THE_TABLE, _LARGE = 1.8, 0.8
_GAP = Piece(lambda b, width: None, (0.3, 0.5), is_low=False)


Style = Literal["furnished", "sparse"]
"""What a number draws in a style is fixed for good, so that stored scores keep their meaning."""


@dataclass(frozen=True)
class Room:
    number: int
    held_out: bool
    style: Style = "furnished"

    def scene(self) -> Scene:
        b = Builder(np.random.default_rng([int(self.held_out), self.number]))
        half = np.array([b.rng.uniform(2.5, 3.5), b.rng.uniform(2.2, 3)])
        (x, y), (width, depth) = half, 2 * half
        b.panel((-x, y, 0), (width, 0, 0), (0, -depth, 0), textures.floorboards(b))
        b.panel((-x, -y, _HEIGHT), (width, 0, 0), (0, depth, 0), textures.wall(b, (255,) * 3))
        (_furnished if self.style == "furnished" else _sparse)(b, half)
        low = np.append(_CLEARANCE - half, _EYE_LEVELS[0])
        high = np.append(half - _CLEARANCE, _EYE_LEVELS[1])
        bounds = np.array([[-x, -y, 0], [x, y, _HEIGHT]])
        return Scene(
            build_model(b.surfaces()), bounds, CameraBox((low + high) / 2, (high - low) / 2)
        )


def _furnished(b: Builder, half: np.ndarray) -> None:
    _middle(b, half)
    paint = _paint(b)
    pieces = cycle([PIECES[index] for index in b.rng.permutation(len(PIECES))])
    openings = b.rng.permutation(["door", "window", "window" * b.rng.integers(2), ""])
    counts = b.rng.permutation([0, 1, 4, 4])
    for side, corner, length in _walls(b, half, paint):
        _along_wall(b, corner, side, length, islice(pieces, counts[side]), openings[side])


def _sparse(b: Builder, half: np.ndarray) -> None:
    """Two walls have one piece each, anywhere along them. No pose suits most such rooms."""
    paint, large = _paint(b), [piece for piece in PIECES if piece.widths[0] >= _LARGE]
    chosen, bare = iter(b.rng.permutation(len(large))), b.rng.permutation(4)[:2]
    for side, corner, length in _walls(b, half, paint):
        if side not in bare:
            piece = large[next(chosen)]
            width = b.rng.uniform(*piece.widths)
            _place(b, corner, side, b.rng.uniform(_CORNER, length - 0.1 - width), piece, width)


def _paint(b: Builder) -> Colour:
    return b.colour(saturation=(0.03, 0.3), value=(0.88, 1))


def _walls(b: Builder, half: np.ndarray, paint: Colour) -> Iterator[tuple[int, Span, float]]:
    """Builds each in turn, and gives its number, its first corner and its length."""
    x, y = half
    for side, corner in enumerate(((-x, -y), (x, -y), (x, y), (-x, y))):
        b.stand_at(*corner, side * np.pi / 2)
        length = 2 * half[side % 2]
        b.panel((length, 0, _HEIGHT), (-length, 0, 0), (0, 0, -_HEIGHT), textures.wall(b, paint))
        b.box((0, length), (0, 0.015), (0, 0.1), WHITE)
        yield side, corner, length


def _middle(b: Builder, half: np.ndarray) -> None:
    x, y = b.rng.uniform(-1, 1, 2) * (half - _ROUND_THE_TABLE)
    b.stand_at(x, y, b.rng.integers(2) * np.pi / 2)
    b.panel((-1.05, 0.85, 0.01), (2.1, 0, 0), (0, -1.7, 0), textures.rug(b))
    dining, seats = b.rng.random() < 0.5, b.colour()
    height = 0.74 if dining else 0.42
    furniture.table(b, (-0.6, 0.6), (-0.36, 0.36), height, b.wood())
    furniture.vase(b, b.rng.uniform(-0.3, 0.3), 0, height)
    for x, side in ((-0.28, 1), (0.28, 1), (-0.28, -1), (0.28, -1)) * dining:
        furniture.chair(b, x, 0.52 * side, -side, seats)
    b.box((-0.01, 0.01), (-0.01, 0.01), (2.5, _HEIGHT), DARK)
    b.cone(0, 0, (2.32, 2.5), (0.26, 0.06), b.colour(value=(0.85, 1)))


def _along_wall(
    b: Builder, corner: Span, side: int, length: float, pieces: Iterator[Piece], opening: str
) -> None:
    """Each wall leaves its first corner to the wall before."""
    at = _CORNER
    opening_at = b.rng.uniform(_CORNER, length - 2.6)
    for _ in PIECES:
        if opening and at + 1 > opening_at:
            piece = (
                Piece(_door, (1.0, 1.0), False)
                if opening == "door"
                else Piece(_window, (1.7, 2), False)
            )
            opening = ""
        else:
            piece = next(pieces, _GAP)
        width = b.rng.uniform(*piece.widths)
        if at + width > length - 0.1 - 2.1 * bool(opening):
            continue
        _place(b, corner, side, at, piece, width)
        at += width + b.rng.uniform(0.1, 0.5)


def _place(b: Builder, corner: Span, side: int, at: float, piece: Piece, width: float) -> None:
    turn = side * np.pi / 2
    b.stand_at(corner[0] + at * np.cos(turn), corner[1] + at * np.sin(turn), turn)
    piece.build(b, width)
    if piece.is_low and b.rng.random() < 0.8:
        _painting(b, width)


def _painting(b: Builder, room: float) -> None:
    width, height = room * b.rng.uniform(0.45, 0.7), b.rng.uniform(0.5, 0.8)
    left, top = (room - width) / 2, 1.4 + height
    b.box((left - 0.04, left + width + 0.04), (0, 0.03), (1.36, top + 0.04), b.wood())
    b.panel((left + width, 0.04, top), (-width, 0, 0), (0, 0, -height), textures.painting(b))


def _door(b: Builder, width: float) -> None:
    wood = b.wood()
    b.box((0, width), (0, 0.03), (0, 2.12), WHITE)
    b.box((0.07, width - 0.07), (0.03, 0.045), (0, 2.05), wood)
    for z in ((0.18, 0.85), (1.1, 1.88)):
        b.box((0.22, width - 0.22), (0.045, 0.055), z, tuple(x * 5 // 6 for x in wood))
    b.box((0.11, 0.25), (0.06, 0.09), (0.97, 1), DARK)


def _window(b: Builder, width: float) -> None:
    b.box((0.2, width - 0.2), (0, 0.03), (0.86, 2.26), WHITE)
    b.panel((width - 0.27, 0.04, 2.2), (0.54 - width, 0, 0), (0, 0, -1.27), textures.landscape(b))
    b.box((width / 2 - 0.025, width / 2 + 0.025), (0.04, 0.06), (0.9, 2.22), WHITE)
    b.box((0.25, width - 0.25), (0.04, 0.055), (1.72, 1.76), WHITE)
    b.box((0.2, width - 0.2), (0, 0.13), (0.83, 0.87), WHITE)
    b.box((0, width), (0.1, 0.13), (2.36, 2.39), DARK)
    cloth = b.colour()
    for fold in range(3):
        shade = tuple(x * (10 - fold % 2 * 2) // 10 for x in cloth)
        for left in (0.1 * fold, width - 0.1 * (fold + 1)):
            b.box((left, left + 0.1), (0.08, 0.17 - fold % 2 * 0.03), (0.1, 2.36), shade)
