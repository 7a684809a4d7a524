"""The networks of off-policy learning: Q-networks, twin critics and SAC's actor."""

import math
from dataclasses import dataclass

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from beliefrl.nets.distributions import TanhGaussian, combination_index, combinations
from beliefrl.nets.inputs import InputConfig
from beliefrl.nets.layers import MLP, normalised, relu
from beliefrl.settings.values import Common, Width

Vectors = Float[Array, "*batch inputs"]


@dataclass(frozen=True, kw_only=True)
class LayersConfig:
    layers: Common[tuple[Width, ...]] = (64, 64)
    """Hidden layers of each network."""
    layer_norm: bool = False
    """Normalise the value networks' hidden layers, which bounds their guesses far from the data."""


@dataclass(frozen=True, kw_only=True)
class ValuePolicyConfig(LayersConfig, InputConfig):
    pass


def normalised_relu(x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
    return relu(normalised(x))


def _value_network(
    rng: np.random.Generator, config: LayersConfig, inputs: int, outputs: int
) -> MLP:
    activation = normalised_relu if config.layer_norm else relu
    return MLP(rng, [inputs, *config.layers, outputs], activation, output_gain=0.1)


class ActionValues(eqx.Module):
    """Q(s, a) = V(s) + A(s, a) - mean A(s, .) for every joint choice (Wang et al., 2016)."""

    network: MLP
    counts: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self, rng: np.random.Generator, config: LayersConfig, inputs: int, counts: tuple[int, ...]
    ) -> None:
        self.network = _value_network(rng, config, inputs, 1 + math.prod(counts))
        self.counts = counts

    def __call__(self, x: Vectors) -> Float[Array, "*batch choice"]:
        value, advantages = jnp.split(self.network(x), [1], axis=-1)
        return value + advantages - advantages.mean(axis=-1, keepdims=True)

    def choice(self, action: Float[Array, "*batch action"]) -> Int[Array, "*batch"]:
        return combination_index(action, self.counts)

    def action(self, choice: Int[Array, ""]) -> Float[Array, " action"]:
        table = combinations(self.counts)
        return (choice == np.arange(len(table), dtype=np.int32)).astype(jnp.float32) @ table


class TwinCritic(eqx.Module):
    networks: list[MLP]

    def __init__(
        self, rng: np.random.Generator, config: LayersConfig, inputs: int, actions: int
    ) -> None:
        self.networks = [_value_network(rng, config, inputs + actions, 1) for _ in range(2)]

    def __call__(
        self, x: Vectors, action: Float[Array, "*batch action"]
    ) -> Float[Array, "2 *batch"]:
        joined = jnp.concatenate([x, action], axis=-1)
        return jnp.stack([network(joined)[..., 0] for network in self.networks])


class SquashedActor(eqx.Module):
    network: MLP

    def __init__(
        self, rng: np.random.Generator, config: LayersConfig, inputs: int, actions: int
    ) -> None:
        self.network = MLP(rng, [inputs, *config.layers, 2 * actions], relu, output_gain=0.01)

    def __call__(self, x: Vectors) -> TanhGaussian:
        mean, log_std = jnp.split(self.network(x), 2, axis=-1)
        return TanhGaussian(mean, jnp.clip(log_std, -20, 2))
