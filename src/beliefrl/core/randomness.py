"""Random numbers that follow from the seed, their use and the iteration."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

import jax
import numpy as np
from jaxtyping import UInt32


class Stream(IntEnum):
    """Uses of randomness that must never overlap."""

    INIT = 0
    COLLECT = 1
    UPDATE = 2
    MONITOR = 3
    EVALUATE = 4
    MODEL = 5
    CERTIFY = 6
    REPLAY = 7
    ADAPT = 8
    CALIBRATE = 9
    ASSESS = 10
    LIMITS = 11


def generator(seed: int, stream: Stream, index: int = 0) -> np.random.Generator:
    """A generator that depends only on its arguments, so checkpoints need not store it."""
    return np.random.default_rng([int(stream), index, seed])


KeyData = UInt32[np.ndarray, "2"]


def draw_key(rng: np.random.Generator) -> KeyData:
    """The data of a JAX key, made without a call into JAX."""
    return rng.integers(2**32, size=2, dtype=np.uint32)


def key_variant(key: Any, index: Any) -> Any:
    """Key data that differs for each index; index 0 leaves the key as it is."""
    return key ^ np.array([0, 1], np.uint32) * index


def with_key_data(function: Callable[..., Any], place: int) -> Callable[..., Any]:
    """Wraps `function` so that its argument at `place` is raw key data in place of a key."""
    return lambda *x: function(*x[:place], jax.random.wrap_key_data(x[place]), *x[place + 1 :])
