"""Least squares with a constant, for judging logs."""

from typing import Any

import numpy as np
from jaxtyping import Float

Matrix = Float[np.ndarray, "row column"]


def weights_of(
    x: Matrix, y: Matrix, counts: Any = 1.0
) -> Float[np.ndarray, "column_plus_1 output"]:
    """The last row is the constant. Where columns repeat each other, the smallest that fit."""
    x = np.c_[x, np.ones(len(x))]
    sizes = np.linalg.norm(x, axis=0)
    x = x / (sizes := np.where(sizes > 0, sizes, 1))
    weighted = x * np.reshape(counts, (-1, 1))
    return np.linalg.lstsq(weighted.T @ x, weighted.T @ y, rcond=1e-10)[0] / sizes[:, None]


def robust_weights(x: Matrix, y: Matrix) -> Float[np.ndarray, "column_plus_1 output"]:
    """Steps that a controller's usual law does not explain, as after saturation, count little."""
    weights = weights_of(x, y)
    for _ in range(4 * bool(len(x))):
        sizes = np.abs(residuals(x, y, weights)).sum(axis=1)
        weights = weights_of(x, y, 1 / (1 + (sizes / (3 * np.median(sizes) + 1e-9)) ** 2))
    return weights


def residuals(x: Matrix, y: Matrix, weights: Any = None) -> Matrix:
    weights = weights_of(x, y) if weights is None else weights
    return y - x @ weights[:-1] - weights[-1]
