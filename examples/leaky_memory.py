"""VariBAD with a leaky sum of its steps as its memory."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from numpy.random import Generator

from beliefrl import extend


class LeakySum(extend.SequenceModel):
    @dataclass(frozen=True)
    class Settings:
        decay: float = 0.99
        """The share of the sum that each step keeps."""

    network: extend.MLP

    def __init__(self, rng: Generator, settings: Settings, sizes: extend.Sizes) -> None:
        self.settings, self.size = settings, sizes.hidden
        self.network = extend.MLP(rng, [sizes.inputs, sizes.hidden, sizes.hidden], jnp.tanh)

    def step(self, carry: Array, x: Array) -> tuple[Array, Array]:
        total = self.settings.decay * carry + self.network(x)
        return total, total / jnp.sqrt(1 + jnp.mean(total**2))


LEAKY = extend.with_parts("varibad", leaky=LeakySum)
