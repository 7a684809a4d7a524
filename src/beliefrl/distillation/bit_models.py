"""Distributions over a vector of bits, given a context."""

from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from beliefrl.nets.layers import MLP, normc, parameter, relu

Context = Float[Array, "batch context"]
Bits = Float[Array, "batch bit"]
Decide = Callable[[Array], Array]
"""From a logit with its logistic noise added to a bit, which may be relaxed."""


class LabelsThenBits(eqx.Module):
    """Independent labels, and then independent bits given the labels."""

    of_labels: MLP
    of_bits: MLP
    labels: int = eqx.field(static=True)

    def __init__(
        self, rng: np.random.Generator, context: int, layers: Sequence[int], labels: int, size: int
    ) -> None:
        self.of_labels = MLP(rng, [context, *layers, labels], relu, output_gain=0.1)
        self.of_bits = MLP(rng, [context + labels, *layers, size - labels], relu, output_gain=0.1)
        self.labels = labels

    def logits(self, context: Context, code: Bits) -> Bits:
        """The logit of each bit of `code`, given those that it depends on."""
        labelled = jnp.concatenate([context, code[:, : self.labels]], axis=-1)
        return jnp.concatenate([self.of_labels(context), self.of_bits(labelled)], axis=-1)

    def sample(
        self, context: Context, noise: Float[Array, "draw batch bit"], decide: Decide
    ) -> Float[Array, "draw batch bit"]:
        labels = decide(self.of_labels(context)[None] + noise[..., : self.labels])
        repeated = jnp.broadcast_to(context, (len(noise), *context.shape))
        logits = self.of_bits(jnp.concatenate([repeated, labels], axis=-1))
        return jnp.concatenate([labels, decide(logits + noise[..., self.labels :])], axis=-1)


class Autoregressive(eqx.Module):
    """Each bit given all before it, by one hidden layer (Larochelle and Murray, 2011)."""

    trunk: MLP
    into: Float[Array, "bit hidden"]
    out: Float[Array, "bit hidden"]
    bias: Float[Array, " bit"]

    def __init__(
        self, rng: np.random.Generator, context: int, layers: Sequence[int], size: int
    ) -> None:
        self.trunk = MLP(rng, [context, *layers], relu)
        self.into = parameter(normc(rng, size, layers[-1], 1.0))
        self.out = parameter(normc(rng, layers[-1], size, 0.1).T)
        self.bias = parameter(np.zeros(size))

    def logits(self, context: Context, code: Bits) -> Bits:
        earlier = np.tri(len(self.bias), k=-1, dtype=np.float32)[:, :, None] * self.into[None]
        hidden = self.trunk(context)[:, None] + jnp.einsum("bj,ijh->bih", code, earlier)
        return (relu(hidden) * self.out[None]).sum(axis=-1) + self.bias[None]

    def sample(
        self, context: Context, noise: Float[Array, "draw batch bit"], decide: Decide
    ) -> Float[Array, "draw batch bit"]:
        def draw(hidden: Array, of_bit: tuple[Array, ...]) -> tuple[Array, Array]:
            into, out, bias, noise = of_bit
            bit = decide(relu(hidden) @ out + bias + noise)
            return hidden + bit[..., None] * into[None, None], bit

        first = jnp.broadcast_to(self.trunk(context), (*noise.shape[:2], self.into.shape[1]))
        each = (self.into, self.out, self.bias, jnp.moveaxis(noise, -1, 0))
        return jnp.moveaxis(jax.lax.scan(draw, first, each)[1], 0, -1)
