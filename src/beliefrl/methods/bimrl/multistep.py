"""A decoder that predicts a step and the few after it (Rohani et al., 2022)."""

from collections.abc import Mapping, Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from beliefrl.nets.decoders import StepDecoder
from beliefrl.nets.gru import GRU
from beliefrl.nets.layers import Embedding, Linear, relu

_EMBEDDING, _STATE = 32, 16
StepFeatures = Mapping[str, Float[Array, "trial step _"]]


class MultiStepDecoder(eqx.Module):
    """A trunk predicts the first step and starts a GRU, which reads the true later inputs."""

    trunk: StepDecoder
    embedding: Embedding | None
    gru: GRU | None
    heads: list[Linear]
    outputs: int = eqx.field(static=True)

    def __init__(
        self,
        rng: np.random.Generator,
        context_size: int,
        reads: tuple[Mapping[str, int], Mapping[str, int]],
        layers: Sequence[int],
        outputs: int,
        steps: int,
    ) -> None:
        """`reads` has the sizes of what it reads of the first step, and of each later one."""
        (first, later), self.outputs = reads, outputs
        width = outputs + (_STATE if steps else 0)
        self.trunk = StepDecoder(rng, context_size, first, _EMBEDDING, layers, width)
        self.embedding = self.gru = None
        if steps:
            self.embedding = Embedding(rng, later, dict.fromkeys(later, _EMBEDDING), relu)
            self.gru = GRU(rng, self.embedding.size, _STATE, steps)
        self.heads = [Linear(rng, _STATE, outputs, 0.5) for _ in range(steps)]

    def __call__(
        self, context: Float[Array, "trial anchor context"], steps: Sequence[StepFeatures]
    ) -> list[Float[Array, "trial anchor step outputs"]]:
        """One prediction for each of `steps`, which may be fewer than it has heads for."""
        first, hidden = jnp.split(self.trunk(context, steps[0]), [self.outputs], axis=-1)
        predictions, hidden = [first], jnp.tanh(hidden)
        for head, later in zip(self.heads, steps[1:], strict=False):
            assert self.embedding is not None and self.gru is not None
            hidden, _ = self.gru.step(hidden, self.embedding(later)[:, None])
            predictions.append(head(hidden))
        return predictions
