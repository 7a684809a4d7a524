"""VariBAD that reads its observations through learned Fourier features."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from numpy.random import Generator

from beliefrl import extend


class Fourier(extend.ObservationEncoder):
    @dataclass(frozen=True)
    class Settings:
        waves: int = 16
        """How many frequencies each observation is projected on."""

    projection: extend.Linear

    def __init__(self, rng: Generator, settings: Settings, sizes: extend.Sizes) -> None:
        self.size = sizes.inputs + 2 * settings.waves
        self.projection = extend.Linear(rng, sizes.inputs, settings.waves)

    def __call__(self, observation: Array, normalised: Array) -> Array:
        phases = self.projection(normalised)
        return jnp.concatenate([normalised, jnp.sin(phases), jnp.cos(phases)])


FOURIER = extend.with_parts("varibad", fourier=Fourier)
