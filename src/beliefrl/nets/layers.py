"""Dense layers that accept any leading axes."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

TANH_GAIN = 5 / 3
RELU_GAIN = 2**0.5


class Module(eqx.Module):
    """A pytree of arrays, of which changed copies can be made.

    A stored array is named by its path of fields. `stored_as` gives the name that a field has in
    files where that differs; an empty name leaves the field out of the path.
    """

    stored_as: ClassVar[Mapping[str, str]] = {}

    def replace(self, **fields: Any) -> Self:
        assert fields.keys() <= {x.name for x in dataclasses.fields(self)}, fields.keys()
        # Not copy.copy: Equinox would hold that copy for ever, as one that is still initialising.
        changed = object.__new__(type(self))
        vars(changed).update(vars(self) | fields)
        return changed


def parameter(values: Float[np.ndarray, "..."]) -> Float[Array, "..."]:
    return jax.device_put(np.array(values, np.float32, order="C"))


def normc(
    rng: np.random.Generator, inputs: int, outputs: int, gain: float
) -> Float[np.ndarray, "inputs outputs"]:
    """Gaussian weights, rescaled so that each output's have the norm `gain`."""
    weight = rng.standard_normal((inputs, outputs))
    return gain * weight / np.linalg.norm(weight, axis=0, keepdims=True)


class Linear(eqx.Module):
    """x W + b, over any leading axes. Each output's weights start with the norm `gain`."""

    weight: Float[Array, "inputs outputs"]
    bias: Float[Array, " outputs"]

    def __init__(
        self,
        rng: np.random.Generator,
        inputs: int,
        outputs: int,
        gain: float = 1.0,
        bias: Float[np.ndarray, " outputs"] | None = None,
    ) -> None:
        self.weight = parameter(normc(rng, inputs, outputs, gain))
        self.bias = parameter(np.zeros(outputs) if bias is None else bias)

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        rows = x.reshape(-1, x.shape[-1]) if x.ndim > 2 else x
        y = rows @ self.weight + jax.lax.broadcast(self.bias, rows.shape[:-1])
        return y.reshape(*x.shape[:-1], -1)


def relu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    # jax.nn.relu is a custom derivative, which is slower to trace.
    return jnp.where(x > 0, x, 0)


def sigmoid(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    # On a CPU, XLA's tanh is cheaper than its logistic function.
    return 0.5 * jnp.tanh(0.5 * x) + 0.5


def softplus(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    # Unlike jax.nn.softplus, these operations vectorise on a CPU, and export.
    return (x + jnp.abs(x)) / 2 + jnp.log(1 + jnp.exp(-jnp.abs(x)))


def normalised(x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred / jnp.sqrt((centred * centred).mean(axis=-1, keepdims=True) + 1e-5)


class MLP(eqx.Module):
    """Dense layers of these `sizes`, inputs first. The last has no activation."""

    layers: list[Linear]
    activation: Callable[[Array], Array] = eqx.field(static=True)

    def __init__(
        self,
        rng: np.random.Generator,
        sizes: Sequence[int],
        activation: Callable[[Array], Array],
        output_gain: float = 1.0,
    ) -> None:
        hidden_gain = RELU_GAIN if activation is relu else TANH_GAIN
        gains = [hidden_gain] * (len(sizes) - 2) + [output_gain]
        self.layers = [
            Linear(rng, *s, gain) for s, gain in zip(pairwise(sizes), gains, strict=True)
        ]
        self.activation = activation

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        for layer in self.layers[:-1]:
            x = self.activation(layer(x))
        return self.layers[-1](x)


class Embedding(eqx.Module):
    """Gives each named input a layer of its own and joins the results."""

    layers: dict[str, Linear | None]
    activation: Callable[[Array], Array] = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def __init__(
        self,
        rng: np.random.Generator,
        sizes: Mapping[str, int],
        widths: Mapping[str, int],
        activation: Callable[[Array], Array],
    ) -> None:
        """An input of width 0 is passed on as it is."""
        self.layers = {
            name: Linear(rng, size, widths[name], 1.0) if widths[name] else None
            for name, size in sorted(sizes.items())
        }
        self.activation = activation
        self.size = sum(widths[name] or size for name, size in sizes.items())

    def __call__(
        self, inputs: Mapping[str, Float[Array, "*batch _"]]
    ) -> Float[Array, "*batch size"]:
        parts = [
            inputs[name] if layer is None else self.activation(layer(inputs[name]))
            for name, layer in self.layers.items()
        ]
        return jnp.concatenate(parts, axis=-1)
