"""Scores for a view from rules of thumb. They are heuristics, and no model of anyone's taste."""

from functools import cache

import numpy as np
from jaxtyping import Float, UInt8

Views = UInt8[np.ndarray, "view side side 3"]
Scores = Float[np.ndarray, " view"]
SIDE, BEST = 64, 8.0
_FAINT, _CORNERS = 0.04, 0.1
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def composition(views: Views) -> Scores:
    """8 (1 - exp(-mean M / 0.03)) (0.4 thirds + 0.2 colour + 0.2 balance + 0.2 exposure),
    where M is the size of the gradient of luminance. A blank wall scores 0.
    """
    colours, side = views.astype(np.float32) / 255, views.shape[1]
    light = colours @ _LUMA
    edges = np.hypot(*np.gradient(light, axis=(1, 2)))
    total = edges.sum(axis=(1, 2)) + 1e-12
    thirds = np.minimum(1, 2 * (edges * _near_thirds(side)).sum(axis=(1, 2)) / total)
    red, green, blue = np.moveaxis(colours, -1, 0)
    spread = (red - green).var(axis=(1, 2)) + ((red + green) / 2 - blue).var(axis=(1, 2))
    colour = np.minimum(1, np.sqrt(spread) / 0.25)
    left, right = edges[..., : side // 2], edges[..., -(side // 2) :]
    balance = 1 - np.abs((left - right).sum(axis=(1, 2))) / total
    exposure = 1 - 2 * np.abs(light.mean(axis=(1, 2)) - 0.5)
    detail = 1 - np.exp(-edges.mean(axis=(1, 2)) / 0.03)
    return BEST * detail * (0.4 * thirds + 0.2 * (colour + balance + exposure))


def subject(views: Views) -> Scores:
    """8 (1 - exp(-(c / 0.1)^2)), where c says how much of the middle has strong edges in two
    directions: the smaller eigenvalue of their structure tensor. Floorboards are too faint to
    count, and the line where a floor meets a wall has one direction.
    """
    colours, side = views.astype(np.float32) / 255, views.shape[1]
    down, across = (x * (side / SIDE) for x in np.gradient(colours, axis=(1, 2)))
    products = np.stack(
        [(a * b).mean(axis=-1) for a, b in ((down, down), (across, across), (down, across))]
    )
    size = products[0] + products[1] + 1e-12
    strong = np.clip((np.sqrt(size) - _FAINT) / _FAINT, 0, 1)
    yy, xx, xy = (products * (strong / size * _near_middle(side))).sum(axis=(2, 3))
    least = (yy + xx) / 2 - np.hypot((yy - xx) / 2, xy)
    return BEST * (1 - np.exp(-((least / _CORNERS) ** 2)))


@cache
def _near_middle(side: int) -> Float[np.ndarray, "side side"]:
    bell = np.exp(-(((np.arange(side) + 0.5) / side - 0.5) ** 2) / (2 * 0.18**2))
    return (np.outer(bell, bell) / bell.sum() ** 2).astype(np.float32)


@cache
def _near_thirds(side: int) -> Float[np.ndarray, "side side"]:
    gaps = np.abs(np.abs((np.arange(side) + 0.5) / side - 0.5) - 1 / 6)
    bell = np.exp(-(gaps**2) / (2 * 0.1**2)).astype(np.float32)
    return np.outer(bell, bell)
