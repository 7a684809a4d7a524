"""A matrix of associations that changes by a learned Hebbian rule (Rohani et al., 2022)."""

from typing import Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from beliefrl.nets.layers import parameter

Rule = Literal["matrix", "elementwise"]
Weights = Float[Array, "key value"]


class Plasticity(eqx.Module):
    """A and B are learned by the policy's gradient, through the weights that they write."""

    growth: Float[Array, "key value"]
    decay: Float[Array, "_ value"]
    rule: Rule = eqx.field(static=True)
    rate: float = eqx.field(static=True)
    ceiling: float = eqx.field(static=True)

    def __init__(
        self,
        rng: np.random.Generator,
        rule: Rule,
        shape: tuple[int, int],
        rate: float,
        ceiling: float,
    ) -> None:
        centre, decay = (0, (shape[1], shape[1])) if rule == "matrix" else (1, shape)
        self.growth = parameter(rng.normal(centre, 0.01, shape))
        self.decay = parameter(rng.normal(centre, 0.01, decay))
        self.rule, self.rate, self.ceiling = rule, rate, ceiling

    def __call__(
        self,
        weights: Weights,
        keys: Float[Array, "slot key"],
        values: Float[Array, "slot value"],
        steps: int = 4,
    ) -> Weights:
        """Repeats W += rate dW. Rows of zeros in K and V count for nothing.

        matrix:       dW = A (ceiling - W)' K'V - K'K W B'
        elementwise:  dW = A * (ceiling - W) * K'V - B * K'K W
        """
        pairs, overlap = jnp.einsum("sk,sv->kv", keys, values), jnp.einsum("sk,sl->kl", keys, keys)
        for _ in range(steps):
            room, echo = self.ceiling - weights, overlap @ weights
            if self.rule == "matrix":
                change = self.growth @ (room.T @ pairs) - echo @ self.decay.T
            else:
                change = self.growth * room * pairs - self.decay * echo
            weights += self.rate * change
        return weights
