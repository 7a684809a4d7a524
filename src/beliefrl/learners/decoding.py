"""What a belief must predict: the decoders, and their loss for each (belief, step) pair."""

import math
from dataclasses import dataclass
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.random import Generator

from beliefrl.data.trials import Transition
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.losses import elbo
from beliefrl.nets.decoders import StepDecoder
from beliefrl.nets.features import Features
from beliefrl.nets.layers import MLP, relu
from beliefrl.settings.values import Fraction, NonNegative, OptionalWidth, Width

Latents = Float[Array, "*batch belief latent"]
PairWeights = Float[Array, "trial belief step"]
Mask = Float[Array, "*batch step embedding"] | None
_MOST_HEADS = 10_000


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    reward: Literal["none", "squared", "bernoulli", "categorical"] = "squared"
    """Loss of the reward decoder. The last two need an environment with `reward_values`."""
    reward_heads: Literal["none", "state", "action"] = "none"
    """Decode from the latent alone, with one output for each discrete next state or action."""
    reward_inputs: tuple[Literal["state", "action", "next_state"], ...] = (
        "state",
        "action",
        "next_state",
    )
    """What the reward decoder reads beside the latent, if it has no heads."""
    state: Literal["none", "deterministic", "gaussian"] = "deterministic"
    """Loss of the next-state decoder: squared error, or a Gaussian with a learned spread."""
    state_target: Literal["change", "next_state"] = "change"
    """What the state decoder predicts."""
    task: Literal["none", "id", "description"] = "none"
    """Also learn to name the true task, which is then needed in training but not in use."""
    reward_weight: NonNegative = 1.0
    """Weight on the reward decoder's loss."""
    state_weight: NonNegative = 1.0
    """Weight on the state decoder's loss."""
    task_weight: NonNegative = 1.0
    """Weight on the task decoder's loss."""
    embedding_size: OptionalWidth = 32
    """Width of a ReLU layer for each input but the latent; 0 for no such layer."""
    layers: tuple[Width, ...] = (64, 32)
    """Hidden layers of each decoder."""
    raw_units: bool = False
    """Measure squared errors in the environment's units, in place of standard deviations."""
    dropout: Fraction = 0.0
    """The share of those embeddings to drop in training. The latent is never dropped."""
    dispersion_weight: NonNegative = 0.0
    """Above 0, the reward decoder reads the latent through a network that must rebuild the
    encoder's state from it, and this weighs that network's error."""
    dispersion_layers: tuple[Width, ...] = (64,)
    """Hidden layers of that network."""

    def check(self, spec: Spec) -> None:
        """Refuse decoders that this environment cannot supply a target for."""
        values = spec.reward_values
        if not self.layers or not self.reward_inputs:
            raise UsageError("decoder.layers and decoder.reward_inputs need at least one entry.")
        if self.reward in ("bernoulli", "categorical") and not values:
            raise UsageError(
                f"decoder.reward = {self.reward} needs an environment that lists its "
                "reward_values. Use squared."
            )
        if self.reward == "bernoulli" and values and len(values) != 2:
            raise UsageError(
                f"decoder.reward = bernoulli needs 2 reward values, not {len(values)}. "
                "Use categorical."
            )
        if self.reward_heads != "none" and not 0 < math.prod(self.head_counts(spec)) <= _MOST_HEADS:
            raise UsageError(
                f"decoder.reward_heads = {self.reward_heads} needs a discrete {self.reward_heads} "
                f"space of at most {_MOST_HEADS:,} values. Use none."
            )
        if self.dropout and self.reward_heads != "none":
            raise UsageError(
                "decoder.reward_heads leave nothing to drop. Set decoder.dropout to 0."
            )
        if self.task == "description" and not spec.task_size:
            raise UsageError("decoder.task = description needs tasks that are numbers. Use id.")
        if self.task == "id" and spec.train_tasks is None:
            raise UsageError("decoder.task = id needs a fixed set of tasks. Set run.train_tasks.")

    def head_counts(self, spec: Spec) -> tuple[int, ...]:
        by_kind = {"state": spec.observation_categories, "action": spec.action_categories}
        return by_kind.get(self.reward_heads, ())


class RewardDecoder(eqx.Module):
    network: MLP | StepDecoder
    likelihood: elbo.RewardLikelihood = eqx.field(static=True)
    values: tuple[float, ...] = eqx.field(static=True)
    heads: str = eqx.field(static=True)
    head_counts: tuple[int, ...] = eqx.field(static=True)
    raw_units: bool = eqx.field(static=True)

    def __init__(
        self,
        rng: Generator,
        config: DecoderConfig,
        spec: Spec,
        latent_size: int,
        sizes: dict[str, int],
    ) -> None:
        assert config.reward != "none"
        self.likelihood, self.values = config.reward, tuple(spec.reward_values or ())
        self.heads, self.head_counts = config.reward_heads, config.head_counts(spec)
        self.raw_units = config.raw_units and config.reward == "squared"
        outputs = len(self.values) if config.reward == "categorical" else 1
        if self.head_counts:
            layers = [latent_size, *config.layers, math.prod(self.head_counts) * outputs]
            self.network = MLP(rng, layers, relu, output_gain=0.1)
        else:
            read: dict[str, int] = {name: sizes[name] for name in config.reward_inputs}
            self.network = StepDecoder(
                rng, latent_size, read, config.embedding_size, config.layers, outputs
            )

    def loss(
        self,
        latent: Latents,
        steps: Transition,
        features: Features,
        weights: PairWeights,
        mask: Mask = None,
    ) -> Float[Array, "trial belief"]:
        moments = features.reward_moments
        standardised = (steps.reward - moments.mean[0]) / moments.std[0]
        borders = np.convolve(self.values, [0.5, 0.5], "valid") if len(self.values) > 1 else ()
        reward_class = sum((steps.reward > b for b in borders), jnp.zeros(steps.reward.shape, int))
        statistics = elbo.reward_statistics(
            self.likelihood, standardised, reward_class, len(self.values)
        )
        coefficients = elbo.reward_coefficients(
            self.likelihood, self._decode(latent, steps, features, mask)
        )
        if self.head_counts:
            head = jax.nn.one_hot(self._head(steps), math.prod(self.head_counts))
            totals = [weights @ (head * statistic[..., None]) for statistic in statistics]
        else:
            totals = [weights * statistic[:, None] for statistic in statistics]
        terms = [a * b for a, b in zip(totals, coefficients, strict=True)]
        return sum(terms[1:], terms[0]).sum(axis=-1) * (
            moments.variance[0] if self.raw_units else 1
        )

    def reward_map(self, latent: Float[Array, "*batch latent"]) -> Float[Array, "*batch head"]:
        """Each head's prediction: standardised, or from 0 (least reward) to 1 (most)."""
        assert isinstance(self.network, MLP)
        output = self.network(latent).reshape(*latent.shape[:-1], math.prod(self.head_counts), -1)
        return self._mean(output)

    def expected_reward(
        self,
        latent: Float[Array, "belief latent"],
        steps: Transition,
        features: Features,
        mask: Mask = None,
    ) -> Float[Array, "belief step"]:
        """In the environment's own units."""
        mean = self._mean(self._decode(latent, steps, features, mask))
        mean = mean[:, self._head(steps)] if self.head_counts else mean
        if self.likelihood == "squared":
            return features.reward_moments.mean[0] + features.reward_moments.std[0] * mean
        return self.values[0] + (self.values[-1] - self.values[0]) * mean

    def _decode(self, latent: Latents, steps: Transition, features: Features, mask: Mask) -> Array:
        """One output for each head, or for each step."""
        if isinstance(self.network, MLP):
            return self.network(latent).reshape(*latent.shape[:-1], math.prod(self.head_counts), -1)
        return self.network(latent, features.of_step(*steps[:4]), mask)

    def _mean(self, output: Float[Array, "*batch output"]) -> Float[Array, "*batch"]:
        if self.likelihood == "categorical":
            levels = (np.array(self.values) - self.values[0]) / (np.ptp(self.values) or 1)
            return jax.nn.softmax(output) @ levels.astype(np.float32)
        return jax.nn.sigmoid(output[..., 0]) if self.likelihood == "bernoulli" else output[..., 0]

    def _head(self, steps: Transition) -> Int[Array, "*batch step"]:
        entries = steps.next_observation if self.heads == "state" else steps.action
        columns = jnp.unstack(entries.astype(int), axis=-1)
        return jnp.ravel_multi_index(columns, self.head_counts, mode="clip")


class StateDecoder(eqx.Module):
    network: StepDecoder
    gaussian: bool = eqx.field(static=True)
    target: str = eqx.field(static=True)
    raw_units: bool = eqx.field(static=True)

    def __init__(
        self, rng: Generator, config: DecoderConfig, latent_size: int, sizes: dict[str, int]
    ) -> None:
        self.gaussian, self.target = config.state == "gaussian", config.state_target
        self.raw_units = config.raw_units
        outputs = sizes[self.target] * (2 if self.gaussian else 1)
        read = {name: sizes[name] for name in ("state", "action")}
        self.network = StepDecoder(
            rng, latent_size, read, config.embedding_size, config.layers, outputs
        )

    def loss(
        self,
        latent: Latents,
        steps: Transition,
        features: Features,
        weights: PairWeights,
        mask: Mask = None,
    ) -> Float[Array, "trial belief"]:
        inputs = features.of_step(*steps[:4])
        output, target = self.network(latent, inputs, mask), inputs[self.target][:, None]
        if self.gaussian:
            error = elbo.gaussian_nll(output, target)
        elif self.raw_units:
            error = (output - target) ** 2 @ features.variances(self.target) / target.shape[-1]
        else:
            error = ((output - target) ** 2).mean(-1)
        return (weights * error).sum(axis=-1)


class TaskDecoder(eqx.Module):
    network: MLP
    by_id: bool = eqx.field(static=True)

    def __init__(self, rng: Generator, config: DecoderConfig, spec: Spec, latent_size: int) -> None:
        self.by_id = config.task == "id"
        outputs = spec.train_tasks if self.by_id else spec.task_size
        assert outputs is not None
        self.network = MLP(rng, [latent_size, *config.layers, outputs], relu, output_gain=0.1)

    def loss(
        self, latent: Latents, task: Float[Array, "trial task"], task_id: Int[Array, " trial"]
    ) -> Float[Array, "trial belief"]:
        output = self.network(latent)
        if self.by_id:
            truth = jax.nn.one_hot(task_id, output.shape[-1])[:, None]
            return -(jax.nn.log_softmax(output) * truth).sum(axis=-1)
        return ((output - task[:, None]) ** 2).mean(axis=-1)


class Decoders(eqx.Module):
    reward: RewardDecoder | None = None
    state: StateDecoder | None = None
    task: TaskDecoder | None = None
    dispersion: MLP | None = None
    dropout: float = eqx.field(static=True, default=0.0)

    def __init__(
        self,
        rng: Generator,
        config: DecoderConfig,
        spec: Spec,
        latent_size: int,
        sizes: dict[str, int],
        hidden_size: int = 0,
    ) -> None:
        """`hidden_size` is the encoder's, which dispersion rebuilds."""
        self.dropout, read = config.dropout, latent_size
        if config.dispersion_weight:
            self.dispersion = MLP(rng, [latent_size, *config.dispersion_layers, hidden_size], relu)
            read = hidden_size
        if config.reward != "none":
            self.reward = RewardDecoder(rng, config, spec, read, sizes)
        if config.state != "none":
            self.state = StateDecoder(rng, config, latent_size, sizes)
        if config.task != "none":
            self.task = TaskDecoder(rng, config, spec, latent_size)

    def dispersed(self, latent: Latents) -> Latents:
        """What the reward decoder reads."""
        return latent if self.dispersion is None else self.dispersion(latent)

    def expected_reward(
        self, latent: Latents, steps: Transition, features: Features, mask: Mask = None
    ) -> Float[Array, "belief step"]:
        assert self.reward is not None
        return self.reward.expected_reward(self.dispersed(latent), steps, features, mask)
