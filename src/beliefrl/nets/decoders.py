"""Networks that predict rewards, next states or the task from a value of the latent."""

from collections.abc import Mapping, Sequence

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.nets.layers import MLP, RELU_GAIN, Embedding, Linear, relu


class StepDecoder(eqx.Module):
    """A ReLU network of (latent, step), applied to every pair of the two.

    The first layer is a sum of two parts, so each latent and each step passes through it once.
    """

    embedding: Embedding
    from_step: Linear
    from_latent: Linear
    rest: MLP
    dropout: float = eqx.field(static=True)

    def __init__(
        self,
        rng: np.random.Generator,
        latent_size: int,
        sizes: Mapping[str, int],
        embedding_size: int,
        layers: Sequence[int],
        outputs: int,
        dropout: float = 0.0,
    ) -> None:
        self.dropout = dropout
        self.embedding = Embedding(rng, sizes, dict.fromkeys(sizes, embedding_size), relu)
        self.from_step = Linear(rng, self.embedding.size, layers[0], RELU_GAIN)
        self.from_latent = Linear(rng, latent_size, layers[0], 0.5)
        self.rest = MLP(rng, [*layers, outputs], relu, output_gain=0.1)

    def __call__(
        self,
        latent: Float[Array, "*batch belief latent"],
        steps: Mapping[str, Float[Array, "*batch step _"]],
        mask: Float[Array, "*batch step embedding"] | None = None,
    ) -> Float[Array, "*batch belief step outputs"]:
        """`mask` is dropout. It spares the latent, so that the decoder comes to rely on that."""
        embedded = self.embedding(steps)
        by_step = self.from_step(embedded if mask is None else embedded * mask)[..., None, :, :]
        return self.rest(relu(self.from_latent(latent)[..., None, :] + by_step))

    def mask(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array | None:
        """Dropout for steps of this shape; None if it has none."""
        if not self.dropout:
            return None
        kept = jax.random.uniform(key, (*shape, self.embedding.size)) >= self.dropout
        return kept / ((1 - self.dropout) or 1)
