"""A policy's computation as NumPy source, which a worker runs without JAX.

Each trial is computed alone, by the same operations wherever it is in a batch. So its result does
not depend on which other trials a worker has.
"""

import importlib
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


class Program(NamedTuple):
    source: str
    """Defines `bind(constants, weights)`, which gives `call(b, *arrays)` for `b` trials."""
    constants: list[Any]

    def bind(self, weights: Sequence[np.ndarray]) -> Callable[..., list[np.ndarray]]:
        """Computes, once, all that depends on the weights alone."""
        return _defined(self.source)(self.constants, weights)


@lru_cache(64)
def _defined(source: str) -> Any:
    scope = vars(np) | {"np": np, "expanded": expanded, "convolved": convolved}
    scope |= {name: partial(_special, name) for name in ("erf", "erfc")}
    exec(source, scope)
    return scope["bind"]


def expanded(array: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Several times faster than `broadcast_to`, on arrays this small."""
    whole = np.empty(shape, array.dtype)
    whole[...] = array
    return whole


def convolved(images: np.ndarray, kernel: np.ndarray, strides: Any, padding: Any) -> np.ndarray:
    """Images have their channels last, and the kernel is (height, width, in, out)."""
    if np.any(padding):
        images = np.pad(images, [(0, 0), *padding, (0, 0)])
    windows = sliding_window_view(images, kernel.shape[:2], (1, 2))[:, :: strides[0], :: strides[1]]
    result = np.empty((*windows.shape[:3], kernel.shape[3]), images.dtype)
    matrix = kernel.reshape(-1, kernel.shape[3])
    for patches, out in zip(windows.transpose(0, 1, 2, 4, 5, 3), result, strict=True):
        np.matmul(patches.reshape(-1, len(matrix)), matrix, out=out.reshape(-1, out.shape[-1]))
    return result


def _special(name: str, array: np.ndarray) -> np.ndarray:
    """SciPy is slow to import, and few policies need it."""
    return getattr(importlib.import_module("scipy.special"), name)(array)
