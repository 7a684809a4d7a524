"""Furniture, in metres. Each piece stands against a wall at y = 0, from x = 0 to its width."""

from collections.abc import Callable
from typing import NamedTuple

from beliefrl.envs.tour.shapes import Builder, Colour, Span

WHITE, DARK = (242, 240, 234), (35, 35, 40)


class Piece(NamedTuple):
    build: Callable[[Builder, float], None]
    widths: Span
    is_low: bool = True
    """Whether a picture or a window fits above it."""


def table(b: Builder, x: Span, y: Span, height: float, wood: Colour) -> None:
    b.box(x, y, (height - 0.05, height), wood)
    for left in (x[0] + 0.02, x[1] - 0.07):
        for front in (y[0] + 0.02, y[1] - 0.07):
            b.box((left, left + 0.05), (front, front + 0.05), (0, height - 0.05), wood)


def chair(b: Builder, x: float, y: float, facing: int, colour: Colour) -> None:
    """`facing` is 1 to look along y, or -1."""
    table(b, (x - 0.21, x + 0.21), (y - 0.21, y + 0.21), 0.46, colour)
    b.box((x - 0.21, x + 0.21), (y - 0.21 * facing, y - 0.17 * facing), (0.46, 0.9), colour)


def vase(b: Builder, x: float, y: float, z: float) -> None:
    colour = b.colour()
    b.cone(x, y, (z, z + 0.12), (0.05, 0.09), colour)
    b.cone(x, y, (z + 0.12, z + 0.3), (0.09, 0.03), colour)


def _lamp(b: Builder, x: float, y: float, z: Span) -> None:
    b.cone(x, y, (z[0], z[0] + 0.03), (0.12, 0.1), DARK)
    b.box((x - 0.015, x + 0.015), (y - 0.015, y + 0.015), z, DARK)
    b.cone(x, y, (z[1] - 0.22, z[1]), (0.19, 0.11), b.colour((0.08, 0.15), (0.2, 0.6), (0.95, 1)))


def _sofa(b: Builder, width: float) -> None:
    cloth, seats = b.colour(), max(1, round(width / 0.8))
    lighter = tuple(min(255, shade + 22) for shade in cloth)
    b.box((0, width), (0.05, 0.85), (0.06, 0.3), cloth)
    b.box((0, width), (0.04, 0.25), (0.3, 0.85), cloth)
    for left in (0, width - 0.15):
        b.box((left, left + 0.15), (0.25, 0.86), (0.3, 0.62), cloth)
    each = (width - 0.3) / seats
    for left in (0.15 + seat * each for seat in range(seats)):
        b.box((left + 0.015, left + each - 0.015), (0.25, 0.88), (0.3, 0.44), lighter)
        b.box((left + 0.1, left + 0.45), (0.25, 0.37), (0.44, 0.76), b.colour())


def _shelves(b: Builder, width: float) -> None:
    wood = b.wood()
    b.box((0, width), (0.02, 0.04), (0, 1.95), tuple(shade * 2 // 3 for shade in wood))
    for left in (0, width - 0.03):
        b.box((left, left + 0.03), (0.04, 0.33), (0, 1.95), wood)
    for level in range(6):
        floor, left = 0.05 + 0.38 * level, 0.04
        b.box((0.03, width - 0.03), (0.04, 0.33), (floor - 0.03, floor), wood)
        while level < 5 and (right := left + b.rng.uniform(0.07, 0.16)) < width - 0.04:
            if b.rng.random() < 0.75:
                top = floor + b.rng.uniform(0.2, 0.31)
                b.box((left, right - 0.005), (0.06, 0.28), (floor, top), b.colour())
            left = right


def _drawers(b: Builder, width: float, height: float, rows: int) -> None:
    wood = b.wood()
    front = wood if b.rng.random() < 0.4 else b.colour(saturation=(0.05, 0.5), value=(0.7, 0.95))
    b.box((0, width), (0.02, 0.45), (0, height), tuple(shade * 3 // 4 for shade in wood))
    each = (height - 0.08) / rows
    for low in (0.06 + row * each for row in range(rows)):
        for left in (0.03, width / 2 + 0.01):
            right, middle = left + width / 2 - 0.04, left + width / 4 - 0.02
            b.box((left, right), (0.45, 0.47), (low, low + each - 0.025), front)
            handle = (low + each / 2 - 0.02, low + each / 2 + 0.01)
            b.box((middle - 0.06, middle + 0.06), (0.47, 0.49), handle, DARK)


def _sideboard(b: Builder, width: float) -> None:
    _drawers(b, width, 0.75, 3)
    _lamp(b, 0.22, 0.24, (0.75, 1.2))
    vase(b, width - 0.2, 0.24, 0.75)


def _television(b: Builder, width: float) -> None:
    _drawers(b, width, 0.45, 1)
    b.box((width / 2 - 0.1, width / 2 + 0.1), (0.15, 0.25), (0.45, 0.55), DARK)
    b.box((0.15, width - 0.15), (0.18, 0.22), (0.53, 1.1), DARK)


def _desk(b: Builder, width: float) -> None:
    table(b, (0, width), (0.03, 0.65), 0.75, b.wood())
    b.box((0.4, 0.5), (0.12, 0.18), (0.75, 0.86), DARK)
    b.box((0.18, 0.72), (0.18, 0.2), (0.84, 1.16), DARK)
    b.box((0.2, 0.7), (0.2, 0.205), (0.86, 1.14), b.colour((0.5, 0.65)))
    _lamp(b, width - 0.2, 0.22, (0.75, 1.15))
    chair(b, width / 2, 0.75, -1, b.colour())


def _plant(b: Builder, width: float) -> None:
    x, height = width / 2, b.rng.uniform(1, 1.6)
    b.cone(x, 0.3, (0, 0.36), (0.13, 0.19), b.colour((0.02, 0.08)))
    b.box((x - 0.015, x + 0.015), (0.285, 0.315), (0.36, height - 0.1), b.wood())
    for _ in range(6):
        (dx, dy), z = b.rng.uniform(-0.12, 0.12, 2), b.rng.uniform(0.6, height - 0.1)
        leaf = b.colour((0.24, 0.38), (0.5, 0.85), (0.35, 0.7))
        b.cone(x + dx, 0.3 + dy, (z, z + 0.25), (0.16, 0.03), leaf)


PIECES = (
    Piece(_sofa, (1.7, 2.3)),
    Piece(_sofa, (0.85, 1.0)),
    Piece(_sideboard, (1.0, 1.6)),
    Piece(_television, (1.2, 1.6)),
    Piece(_desk, (1.2, 1.5)),
    Piece(_shelves, (0.8, 1.4), is_low=False),
    Piece(lambda b, width: _drawers(b, width, 2.0, 1), (0.9, 1.3), is_low=False),
    Piece(_plant, (0.55, 0.65), is_low=False),
    Piece(_plant, (0.55, 0.65), is_low=False),
    Piece(lambda b, width: _lamp(b, width / 2, 0.3, (0, 1.6)), (0.45, 0.5), is_low=False),
)
