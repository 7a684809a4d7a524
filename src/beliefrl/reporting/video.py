"""A trial as an animated GIF: the scene, and beside it the bits of its code."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from beliefrl.store.certificates import Example
from beliefrl.verify.latent import unpacked

_MOST_PICTURES, _SIDE, _PANEL, _LINE = 100, 240, 190, 17
_ON, _PATH, _INK = "#d55e00", "#0072b2", "#1c2126"


def moments_of(steps: int) -> list[int]:
    """After how many steps each picture is taken."""
    return np.unique(np.linspace(0, steps, _MOST_PICTURES).round().astype(int)).tolist()


def write_video(
    file: Path,
    example: Example,
    names: Sequence[str],
    places: Sequence[int],
    pictures: Sequence[Any] | None,
) -> None:
    """Without pictures from the environment, the scene is the path of the observation."""
    bits, font = unpacked(example.codes, len(names)), ImageFont.load_default(13)
    lamps = [index for index, name in enumerate(names) if name != "reset"]
    frames = []
    for number, place in enumerate(places):
        scene = Image.fromarray(pictures[number]) if pictures else _path(example, place, font)
        size = (scene.width + _PANEL, max(scene.height, _LINE * (len(lamps) + 3)))
        frames.append(Image.new("RGB", size, "white"))
        frames[-1].paste(scene)
        pen, left = ImageDraw.Draw(frames[-1]), scene.width + 14
        pen.text(
            (left, 6), f"state {place}, return {example.rewards[:place].sum():.4g}", _INK, font
        )
        for line, index in enumerate(lamps, 2):
            box = (left, _LINE * line, left + 11, _LINE * line + 11)
            pen.ellipse(box, _ON if bits[place, index] else "white", "grey")
            pen.text((left + 18, _LINE * line - 2), names[index], _INK, font)
    pauses = [100] * (len(frames) - 1) + [1500]
    frames[0].save(file, save_all=True, append_images=frames[1:], duration=pauses, loop=0)


def _path(example: Example, place: int, font: Any) -> Image.Image:
    points, axes = example.observations[:, :2], "obs[0] across, obs[1] up"
    if points.shape[1] == 1:
        points, axes = np.column_stack([np.arange(len(points)), points]), "time across, obs[0] up"
    shares = (points - points.min(axis=0)) / np.maximum(np.ptp(points, axis=0), 1e-12)
    pixels = [(20 + x * (_SIDE - 40), _SIDE - 34 - y * (_SIDE - 54)) for x, y in shares.tolist()]
    scene = Image.new("RGB", (_SIDE, _SIDE), "#f4f6f8")
    pen, (x, y) = ImageDraw.Draw(scene), pixels[place]
    jumps = np.flatnonzero(example.starts[: place + 1])
    for start, stop in zip(jumps, [*jumps[1:], place + 1], strict=True):
        pen.line(pixels[start:stop], _PATH if stop > place else "#b8c4cc", 2)
    pen.ellipse((x - 6, y - 6, x + 6, y + 6), _ON)
    pen.text((20, _SIDE - 22), axes, _INK, font)
    return scene
