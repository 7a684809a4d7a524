"""DrQ-v2's random shifts and convolutional encoder (Yarats et al., 2022)."""

from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, Shaped

from beliefrl.errors import UsageError
from beliefrl.nets.layers import RELU_GAIN, Linear, normalised, normc, parameter, relu
from beliefrl.settings.values import Count, Frames, Natural, Width

Images = Shaped[Array, "batch height width channel"]
_STRIDES = (2, 1, 1, 1)
_CHANNELS_LAST: Any = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}
_LEAST_SIDE = 15


@dataclass(frozen=True, kw_only=True)
class PixelConfig:
    stack: Count = 3
    """How many of the latest images are read together, so that motion shows."""
    shift: Natural = 2
    """In updates, each image is moved by up to this many pixels."""
    channels: Width = 16
    """Channels of each of the four convolutions."""
    trunk: Width = 50
    """Width to which the actor, and the critic, reduce the last convolution."""
    blind_frames: Frames[Natural] = 0
    """Frames for which only the critic reads images. Untrained image features make the actor
    jitter, which misleads it where reward needs steady actions and numbers alone go a long way."""


def random_shift(images: Images, most: int, key: PRNGKeyArray) -> Images:
    """One offset for each image and all its channels. The edge fills the gap."""
    padded = jnp.pad(images, ((0, 0), (most, most), (most, most), (0, 0)), mode="edge")
    offsets = jax.random.randint(key, (len(images), 2), 0, 2 * most + 1)
    return jax.vmap(lambda x, at: jax.lax.dynamic_slice(x, (*at, 0), images.shape[1:]))(
        padded, offsets
    )


def patches(images: Images, stride: int = 1) -> Images:
    """Each 3 by 3 window as one pixel, so that a matrix product convolves.

    On a CPU, the gradient of XLA's own convolution is over ten times slower inside a scan.
    """
    batch, height, width, channels = images.shape
    steps = (1, stride, stride, 1)
    shifted = [
        jax.lax.slice(images, (0, i, j, 0), (batch, height - 2 + i, width - 2 + j, channels), steps)
        for i, j in np.ndindex(3, 3)
    ]
    return jnp.concatenate(shifted, axis=-1)


def require_convolvable(shape: tuple[int, int, int]) -> None:
    if min(shape[:2]) < _LEAST_SIDE:
        raise UsageError(
            f"The convolutions need images of at least {_LEAST_SIDE} pixels a side. Use larger "
            "ones, or raise run.image_size."
        )


class ConvNet(eqx.Module):
    """DrQ-v2's four convolutions, the first with a stride of 2, on pixels from 0 to 255."""

    kernels: list[Float[Array, "3 3 inputs outputs"]]
    biases: list[Float[Array, " outputs"]]
    size: int = eqx.field(static=True)

    def __init__(self, rng: np.random.Generator, shape: tuple[int, int, int], outputs: int) -> None:
        height, width, inputs = shape
        self.kernels, self.biases = [], []
        for stride in _STRIDES:
            weights = normc(rng, 9 * inputs, outputs, RELU_GAIN)
            self.kernels.append(parameter(weights.reshape(3, 3, inputs, outputs)))
            self.biases.append(parameter(np.zeros(outputs)))
            height, width, inputs = (height - 3) // stride + 1, (width - 3) // stride + 1, outputs
        self.size = height * width * outputs

    def __call__(self, images: Images, in_scan: bool = False) -> Float[Array, "batch size"]:
        x = images.astype(jnp.float32) * (1 / 255) - 0.5
        for kernel, bias, stride in zip(self.kernels, self.biases, _STRIDES, strict=True):
            if in_scan:
                x = patches(x, stride) @ kernel.reshape(-1, len(bias))
            else:
                x = jax.lax.conv_general_dilated(
                    x, kernel, (stride,) * 2, "VALID", **_CHANNELS_LAST
                )
            x = relu(x + bias[None, None, None])
        return x.reshape(len(x), -1)


class Trunk(eqx.Module):
    """Linear, layer norm, tanh."""

    linear: Linear
    gain: Float[Array, " size"]
    offset: Float[Array, " size"]

    def __init__(self, rng: np.random.Generator, inputs: int, size: int, gain: float) -> None:
        self.linear = Linear(rng, inputs, size, 1.0)
        self.gain, self.offset = parameter(np.full(size, gain)), parameter(np.zeros(size))

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch size"]:
        y = normalised(self.linear(x))
        gain, offset = (jnp.broadcast_to(v, y.shape) for v in (self.gain, self.offset))
        return jnp.tanh(gain * y + offset)
