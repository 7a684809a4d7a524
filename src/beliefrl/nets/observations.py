"""Observation encoders: for vectors, for grids of symbols, and for images."""

import itertools
from abc import abstractmethod

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from beliefrl.envs.images import ObservationPart, find_parts, picture_shape
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.nets.convolution import ConvNet, PixelConfig, Trunk, patches, require_convolvable
from beliefrl.nets.layers import MLP, RELU_GAIN, Linear, relu
from beliefrl.nets.normaliser import feature_size
from beliefrl.nets.parts import Part

WINDOW = 3
_CELL, _KEY, _VALUE, _QUERIES, _SIGHT = 8, 4, 8, 4, 64
Vector = Float[Array, " _"]


class ObservationEncoder(Part):
    """Turns one observation into the vector that the memory, the decoders and the policy read.

    Subclass it for observations with a structure that dense layers learn slowly, and set `size`.
    """

    size: int = eqx.field(static=True)
    """The width of the result."""

    @abstractmethod
    def __call__(self, observation: Vector, normalised: Vector) -> Vector:
        """Both are flat: in the environment's units, and standardised or one-hot."""


class FlatEncoder(ObservationEncoder):
    """The default, for vectors: the normalised observation as it is."""

    def __call__(self, observation: Vector, normalised: Vector) -> Vector:
        return normalised


class GridEncoder(ObservationEncoder):
    """For a small grid of symbols, such as MiniGrid's: an embedding of each cell, a convolution,
    and then a dense layer or attention (Mott et al., 2019)."""

    of_cell: Linear
    of_window: Linear
    to_queries: MLP | None
    to_sight: Linear
    grid: tuple[int, int] = eqx.field(static=True)

    def __init__(
        self, rng: np.random.Generator, grid: tuple[int, int], inputs: int, context: int = 0
    ) -> None:
        """With a `context` of other inputs to make queries from, it uses attention."""
        self.grid, self.size = grid, _SIGHT
        self.of_cell = Linear(rng, inputs // (grid[0] * grid[1]), _CELL, 2.0)
        self.of_window = Linear(rng, WINDOW**2 * _CELL, _KEY + _VALUE, RELU_GAIN)
        places, coordinates = self._basis.shape
        self.to_queries, read = None, places * (_KEY + _VALUE)
        if context:
            self.to_queries = MLP(rng, [context, 32, _QUERIES * (_KEY + coordinates)], relu)
            read = _QUERIES * (_VALUE + coordinates)
        self.to_sight = Linear(rng, read, _SIGHT, 1.0)

    def __call__(self, observation: Vector, normalised: Vector) -> Vector:
        return self.encode(normalised, [])

    def encode(
        self, state: Float[Array, "*batch inputs"], context: list[Float[Array, "*batch _"]]
    ) -> Float[Array, "*batch sight"]:
        cells = self.of_cell(state.reshape(-1, *self.grid, len(self.of_cell.weight)))
        seen = self.of_window(patches(cells)).reshape(len(cells), len(self._basis), -1)
        seen = relu(seen) if self.to_queries is None else self._attend(seen, context)
        return jnp.tanh(self.to_sight(seen.reshape(*state.shape[:-1], -1)))

    def _attend(self, seen: Float[Array, "batch place _"], context: list[Array]) -> Array:
        assert self.to_queries is not None
        basis = jax.lax.broadcast(self._basis, seen.shape[:1])
        keys, values = (jnp.concatenate([x, basis], -1) for x in jnp.split(seen, [_KEY], axis=-1))
        asking = jax.lax.stop_gradient(jnp.concatenate(context, axis=-1))
        queries = self.to_queries(asking).reshape(len(seen), _QUERIES, -1)
        weights = jax.nn.softmax(jnp.einsum("bqk,bpk->bqp", queries, keys))
        return jnp.einsum("bqp,bpv->bqv", weights, values)

    @property
    def _basis(self) -> Float[np.ndarray, "place 4"]:
        """cos(pi u i / rows) cos(pi v j / columns) for u, v in {1, 2}: where a place is."""
        sides = [side - WINDOW + 1 for side in self.grid]
        waves = [np.cos(np.pi * np.outer(np.arange(1, n + 1), [1, 2]) / n) for n in sides]
        return np.einsum("iu,jv->ijuv", *waves).reshape(-1, 4).astype(np.float32)


class ImageEncoder(ObservationEncoder):
    """For camera images: DrQ-v2's convolutions and trunk, beside the observation's other parts."""

    convolutions: ConvNet
    trunk: Trunk
    images: tuple[ObservationPart, ...] = eqx.field(static=True)
    others: tuple[tuple[int, int], ...] = eqx.field(static=True)
    """Where each other part starts and stops in the normalised observation."""

    def __init__(self, rng: np.random.Generator, spec: Spec, one_hot: bool) -> None:
        parts, config = find_parts(spec.observation_space), PixelConfig()
        self.images = tuple(part for part in parts if part.shades)
        require_convolvable(picture_shape(self.images))
        self.convolutions = ConvNet(rng, picture_shape(self.images), config.channels)
        self.trunk = Trunk(rng, self.convolutions.size, config.trunk, 1.0)
        widths = [feature_size(x.categories) if one_hot else len(x.categories) for x in parts]
        spans = itertools.pairwise([0, *itertools.accumulate(widths)])
        self.others = tuple(span for span, x in zip(spans, parts, strict=True) if not x.shades)
        self.size = config.trunk + sum(stop - start for start, stop in self.others)

    def __call__(self, observation: Vector, normalised: Vector) -> Vector:
        image = jnp.concatenate([part.picture(observation, jnp) for part in self.images], axis=-1)
        encoded = self.trunk(self.convolutions(image[None], in_scan=True))[0]
        return jnp.concatenate([encoded, *(normalised[slice(*span)] for span in self.others)])


def require_grid(setting: str, spec: Spec) -> None:
    if min(spec.grid or [0]) < WINDOW:
        raise UsageError(
            f"{setting} needs an observation that is one grid of at least {WINDOW} by {WINDOW} "
            "cells. Use flat."
        )


def require_images(what: str, spec: Spec) -> None:
    if not any(part.shades for part in find_parts(spec.observation_space)):
        raise UsageError(
            f"{what} needs images: arrays of uint8, or with the same finite bounds throughout. "
            "Add --env.pixels to a gym:ID environment."
        )
