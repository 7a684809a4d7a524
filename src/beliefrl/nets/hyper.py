"""An MLP whose weights are a linear function of a context (Beck et al., 2022)."""

from collections.abc import Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from beliefrl.nets.layers import MLP, parameter


class HyperMLP(eqx.Module):
    """A tanh network with the parameters W e + b, for the context e."""

    base: MLP
    """b"""
    generators: list[Float[Array, "inputs_plus_1 context outputs"]]
    """W, for each layer; the last row generates its bias."""

    def __init__(
        self, rng: np.random.Generator, sizes: Sequence[int], context_size: int, output_gain: float
    ) -> None:
        """Bias-HyperInit: b is an ordinary network, and W is zero."""
        self.base = MLP(rng, sizes, jnp.tanh, output_gain)
        self.generators = [
            parameter(np.zeros((len(x.weight) + 1, context_size, len(x.bias))))
            for x in self.base.layers
        ]

    def __call__(
        self, x: Float[Array, "*batch inputs"], context: Float[Array, "*batch context"]
    ) -> Float[Array, "*batch outputs"]:
        for depth, (layer, generator) in enumerate(
            zip(self.base.layers, self.generators, strict=True)
        ):
            x = jnp.tanh(x) if depth else x
            # One product with the shared W, so no sample's own weights are ever stored.
            padded = jnp.concatenate([x, jnp.ones_like(x[..., :1])], axis=-1)
            pairs = (padded[..., None] * context[..., None, :]).reshape(*x.shape[:-1], -1)
            x = layer(x) + pairs @ generator.reshape(-1, generator.shape[-1])
        return x
