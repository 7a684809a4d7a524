"""A decoder's network, and the negative log-likelihoods of its outputs."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from beliefrl.nets.layers import MLP, RELU_GAIN, Embedding, Linear, parameter, relu, softplus

RewardLikelihood = Literal["squared", "bernoulli", "categorical"]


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
        """A dropout mask for steps of this shape; None without dropout."""
        if not self.dropout:
            return None
        kept = jax.random.uniform(key, (*shape, self.embedding.size)) >= self.dropout
        return kept / ((1 - self.dropout) or 1)


class PeakDecoder(eqx.Module):
    """A sum of peaks f(|step - W latent|): the task only says where each peak stands.

    A free decoder learns that nothing pays where no training task does. This one cannot, so a
    latent between two tasks' pays between their places.
    """

    to_centres: Linear
    log_scales: Float[Array, "peak width"]
    profiles: list[MLP]
    names: tuple[str, ...] = eqx.field(static=True)

    def __init__(
        self,
        rng: np.random.Generator,
        latent_size: int,
        sizes: Mapping[str, int],
        peaks: int,
        layers: Sequence[int],
        outputs: int,
    ) -> None:
        self.names, width = tuple(sizes), sum(sizes.values())
        self.to_centres = Linear(rng, latent_size, peaks * width, 0.5)
        self.log_scales = parameter(np.zeros((peaks, width)))
        self.profiles = [MLP(rng, [1, *layers, outputs], relu, 0.1) for _ in range(peaks)]

    def __call__(
        self,
        latent: Float[Array, "*batch belief latent"],
        steps: Mapping[str, Float[Array, "*batch step _"]],
        mask: Array | None = None,
    ) -> Float[Array, "*batch belief step outputs"]:
        place = jnp.concatenate([steps[name] for name in self.names], axis=-1)[..., None, :, :]
        centres = jnp.split(self.to_centres(latent)[..., None, :], len(self.profiles), axis=-1)
        outputs = []
        for profile, centre, logs in zip(self.profiles, centres, self.log_scales, strict=True):
            distance = jnp.sqrt((place - centre) ** 2 @ jnp.exp(logs)[:, None] + 1e-4)
            # It starts as a cone, which draws the centre towards a reward from any distance.
            outputs.append(profile(distance) - distance)
        return sum(outputs[1:], outputs[0])


def reward_statistics(
    likelihood: RewardLikelihood,
    standardised: Float[Array, "*batch"],
    reward_class: Int[Array, "*batch"],
    classes: int,
) -> list[Float[Array, "*batch"]]:
    """A reward's loss is `reward_statistics` . `reward_coefficients`.

    Being linear in the statistics, it can be summed over many steps before decoding.
    """
    if likelihood == "squared":
        return [jnp.ones_like(standardised), standardised, standardised**2]
    return [1.0 * (reward_class == index) for index in range(classes)]


def reward_coefficients(
    likelihood: RewardLikelihood, output: Float[Array, "*batch output"]
) -> list[Float[Array, "*batch"]]:
    """(p^2, -2 p, 1) for the squared error of a prediction p; else -log P of each class."""
    if likelihood == "categorical":
        return list(jnp.unstack(-jax.nn.log_softmax(output), axis=-1))
    output = output[..., 0]
    if likelihood == "squared":
        return [output**2, -2 * output, jnp.ones_like(output)]
    miss = softplus(output)  # -log sigmoid(-output)
    return [miss, miss - output]


def gaussian_nll(
    output: Float[Array, "*batch twice_size"], target: Float[Array, "*#batch size"]
) -> Float[Array, "*batch"]:
    """-log N(target; mean, std^2), averaged over dimensions, for output = (mean, raw std).

    std = 0.05 + softplus(raw): without the floor, deterministic dynamics would have no optimum.
    """
    mean, raw = jnp.split(output, 2, axis=-1)
    std = 0.05 + jax.nn.softplus(raw)
    return (((target - mean) / std) ** 2 / 2 + jnp.log(std)).mean(-1) + math.log(2 * math.pi) / 2
