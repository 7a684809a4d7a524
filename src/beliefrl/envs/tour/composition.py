"""A score for a view from rules of thumb. It is a heuristic, and no model of anyone's taste."""

from functools import cache

import numpy as np
from jaxtyping import Float, UInt8

Views = UInt8[np.ndarray, "view side side 3"]
Scores = Float[np.ndarray, " view"]
SIDE, BEST = 64, 8.0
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


@cache
def _near_thirds(side: int) -> Float[np.ndarray, "side side"]:
    gaps = np.abs(np.abs((np.arange(side) + 0.5) / side - 0.5) - 1 / 6)
    bell = np.exp(-(gaps**2) / (2 * 0.1**2)).astype(np.float32)
    return np.outer(bell, bell)
