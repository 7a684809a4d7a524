"""Floors, walls, rugs, paintings and the view from a window."""

import numpy as np
from PIL import Image, ImageDraw

from beliefrl.envs.tour.scene import Picture
from beliefrl.envs.tour.shapes import Builder


def floorboards(b: Builder) -> Picture:
    lengths = (np.arange(128) + b.rng.integers(43, size=(32, 1))) // 43
    shades = np.take_along_axis(b.rng.uniform(0.85, 1.1, (32, 4)), lengths, 1).repeat(4, axis=0)
    shades[::4] *= 0.88
    return _bytes(shades[..., None] * b.wood())


def wall(b: Builder, paint: tuple[int, ...]) -> Picture:
    """Darker towards its edges, as in a lit room."""
    middle = np.sin(np.linspace(0.15, np.pi - 0.15, 64)) ** 0.3
    shades = 0.78 + 0.22 * np.outer(middle, middle) + b.rng.normal(0, 0.006, (64, 64))
    return _bytes(shades[..., None] * paint)


def rug(b: Builder) -> Picture:
    colours = np.array([b.colour(value=(0.4, 0.85)) for _ in range(3)])
    x, y = np.abs(np.indices((64, 64)) - 31.5)
    rings = (x + y if b.rng.random() < 0.5 else np.maximum(x, y)) // b.rng.integers(6, 13)
    return _bytes(colours[np.where(np.maximum(x, y) > 28, 2, rings % 2).astype(int)])


def painting(b: Builder) -> Picture:
    image = Image.new("RGB", (64, 64), b.colour(saturation=(0, 0.4), value=(0.8, 1)))
    pen = ImageDraw.Draw(image)
    for _ in range(b.rng.integers(4, 9)):
        corner = b.rng.integers(-8, 48, 2)
        shape = pen.ellipse if b.rng.random() < 0.5 else pen.rectangle
        shape([*corner.tolist(), *(corner + b.rng.integers(10, 34, 2)).tolist()], b.colour())
    return np.asarray(image)


def landscape(b: Builder) -> Picture:
    down, across = np.indices((64, 64)) / 63
    picture = np.array([120, 180, 250]) + down[..., None] * [170, 100, 10]
    for level in (0.58, 0.72, 0.86):
        ridge = level + 0.05 * np.sin(b.rng.uniform(4, 11) * across + b.rng.uniform(0, 6))
        picture[down > ridge] = b.colour((0.22, 0.4), (0.35, 0.7), (1.3 - level, 1.4 - level))
    return _bytes(picture)


def _bytes(values: np.ndarray) -> Picture:
    return values.clip(0, 255).astype(np.uint8)
