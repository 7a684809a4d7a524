"""What a belief must predict: rewards, next states or the task, each as a term of the ELBO."""

import math
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, Float, Int, PRNGKeyArray

from beliefrl.belief.encoder import Latent
from beliefrl.belief.model import BeliefBatch, BeliefModel, LossTerm
from beliefrl.belief.step_decoder import (
    PeakDecoder,
    StepDecoder,
    gaussian_nll,
    reward_coefficients,
    reward_statistics,
)
from beliefrl.core.trials import Transition
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.nets.distributions import combination_index
from beliefrl.nets.layers import MLP, relu
from beliefrl.nets.normaliser import Inputs, Normaliser
from beliefrl.nets.parts import Sizes, Weighted
from beliefrl.settings.values import Fraction, NonNegative, OptionalWidth, Range, Rare, Width

Latents = Float[Array, "*batch belief latent"]
Mask = Float[Array, "*batch step embedding"] | None
_MOST_HEADS = 10_000


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    reward: Literal["none", "squared", "bernoulli", "categorical"] = "squared"
    """Loss of the reward decoder. The last two need an environment with `reward_values`."""
    reward_heads: Literal["none", "state", "action"] = "none"
    """Decode from the latent alone, with one output for each discrete next state or action."""
    reward_inputs: Rare[tuple[Literal["state", "action", "next_state"], ...]] = (
        "state",
        "action",
        "next_state",
    )
    """What the reward decoder reads beside the latent, if it has no heads."""
    peaks: Rare[Annotated[int, Range(0, 16)]] = 0
    """Above 0, the reward is a sum of so many peaks over those inputs, and the latent only places
    them. It suits tasks that move a goal, and can imagine goals in new places."""
    state: Literal["none", "deterministic", "gaussian"] = "deterministic"
    """Loss of the next-state decoder: squared error, or a Gaussian with a learned spread."""
    state_target: Rare[Literal["change", "next_state"]] = "change"
    """What the state decoder predicts."""
    task: Literal["none", "id", "description"] = "none"
    """Also learn to name the true task, which is then needed in training but not in use."""
    reward_weight: NonNegative = 1.0
    """Weight on the reward decoder's loss."""
    state_weight: NonNegative = 1.0
    """Weight on the state decoder's loss."""
    task_weight: NonNegative = 1.0
    """Weight on the task decoder's loss."""
    embedding_size: Rare[OptionalWidth] = 32
    """Width of a ReLU layer for each input but the latent; 0 for no such layer."""
    layers: tuple[Width, ...] = (64, 32)
    """Hidden layers of each decoder."""
    raw_units: Rare[bool] = False
    """Measure squared errors in the environment's units, in place of standard deviations."""
    dropout: Rare[Fraction] = 0.0
    """The share of those embeddings to drop in training. The latent is never dropped."""
    dispersion_weight: Rare[NonNegative] = 0.0
    """Above 0, the reward decoder reads the latent through a network that must rebuild the
    encoder's state from it, and this weighs that network's error."""
    dispersion_layers: Rare[tuple[Width, ...]] = (64,)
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
        if self.peaks and (self.dropout or self.reward_heads != "none"):
            raise UsageError(
                "decoder.peaks have no heads and no dropout. Set decoder.dropout to 0 and "
                "decoder.reward_heads to none."
            )
        if self.task == "description" and not spec.task_size:
            raise UsageError("decoder.task = description needs tasks that are numbers. Use id.")
        if self.task == "id" and spec.train_tasks is None:
            raise UsageError("decoder.task = id needs a fixed set of tasks. Set run.train_tasks.")

    def head_counts(self, spec: Spec) -> tuple[int, ...]:
        by_kind = {"state": spec.observation_categories, "action": spec.action_categories}
        return by_kind.get(self.reward_heads, ())


class TransitionDecoder(LossTerm):
    """Decodes part of each transition from the latent. The policy also reads its `errors`."""

    name: ClassVar[str]
    dropout_stream: ClassVar[int]
    network: MLP | StepDecoder | PeakDecoder

    def __call__(self, batch: BeliefBatch) -> Weighted:
        steps, (model, normaliser) = batch.transitions, batch.internals[:2]
        mask = self.mask(jax.random.fold_in(batch.key, self.dropout_stream), steps.reward.shape)
        errors = self.errors(model, normaliser, batch.latent, steps, batch.weights, mask)
        return {self.name: (getattr(self.settings, f"{self.name}_weight"), errors)}

    def mask(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Mask:
        return self.network.mask(key, shape) if isinstance(self.network, StepDecoder) else None

    @abstractmethod
    def errors(
        self,
        model: BeliefModel,
        normaliser: Normaliser,
        latent: Latents,
        steps: Transition,
        weights: Float[Array, "trial #belief step"],
        mask: Mask = None,
    ) -> Float[Array, "trial belief"]: ...


class RewardDecoder(TransitionDecoder):
    """p(reward | step, latent): for families whose tasks differ in their reward function."""

    name, dropout_stream = "reward", 1
    values: tuple[float, ...] = eqx.field(static=True)
    head_counts: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, rng: np.random.Generator, config: DecoderConfig, sizes: Sizes) -> None:
        self.settings, self.values = config, tuple(sizes.spec.reward_values or ())
        self.head_counts = config.head_counts(sizes.spec)
        outputs = len(self.values) if config.reward == "categorical" else 1
        if self.head_counts:
            layers = [sizes.inputs, *config.layers, math.prod(self.head_counts) * outputs]
            self.network = MLP(rng, layers, relu, output_gain=0.1)
        elif config.peaks:
            widths, peaks = _widths(sizes, config.reward_inputs), config.peaks
            self.network = PeakDecoder(rng, sizes.inputs, widths, peaks, config.layers, outputs)
        else:
            self.network = _step_decoder(rng, config, sizes, config.reward_inputs, outputs)

    def errors(
        self,
        model: BeliefModel,
        normaliser: Normaliser,
        latent: Latents,
        steps: Transition,
        weights: Float[Array, "trial #belief step"],
        mask: Mask = None,
    ) -> Float[Array, "trial belief"]:
        """The loss is linear in a few statistics of the reward, so steps that share a head are
        summed before decoding."""
        likelihood, moments = self.settings.reward, normaliser.reward_moments
        standardised = (steps.reward - moments.mean[0]) / moments.std[0]
        borders = np.convolve(self.values, [0.5, 0.5], "valid") if len(self.values) > 1 else ()
        reward_class = sum((steps.reward > b for b in borders), jnp.zeros(steps.reward.shape, int))
        statistics = reward_statistics(likelihood, standardised, reward_class, len(self.values))
        output = self._decode(model, latent, model.read(normaliser, steps), mask)
        if self.head_counts:
            head = jax.nn.one_hot(self._head(steps), math.prod(self.head_counts))
            totals = [weights @ (head * statistic[..., None]) for statistic in statistics]
        else:
            totals = [weights * statistic[:, None] for statistic in statistics]
        terms = [
            a * b for a, b in zip(totals, reward_coefficients(likelihood, output), strict=True)
        ]
        in_raw_units = self.settings.raw_units and likelihood == "squared"
        return sum(terms[1:], terms[0]).sum(axis=-1) * (moments.variance[0] if in_raw_units else 1)

    def reward_map(self, model: BeliefModel, latent: Latent) -> Float[Array, "*batch head"]:
        """Each head's prediction: standardised, or from 0 (least reward) to 1 (most)."""
        return self._mean(self._decode(model, latent, {}, None))

    def expected(
        self,
        model: BeliefModel,
        normaliser: Normaliser,
        latent: Float[Array, "belief latent"],
        steps: Transition,
        mask: Mask = None,
    ) -> Float[Array, "belief step"]:
        """Each step's expected reward under each latent, in the environment's units."""
        mean = self._mean(self._decode(model, latent, model.read(normaliser, steps), mask))
        mean = mean[:, self._head(steps)] if self.head_counts else mean
        if self.settings.reward == "squared":
            return normaliser.reward_moments.mean[0] + normaliser.reward_moments.std[0] * mean
        return self.values[0] + (self.values[-1] - self.values[0]) * mean

    def _decode(self, model: BeliefModel, latent: Latents, steps: Inputs, mask: Mask) -> Array:
        """One output for each head, or for each step."""
        if "dispersion" in model.terms:
            latent = model.terms["dispersion"].network(latent)
        if isinstance(self.network, MLP):
            return self.network(latent).reshape(*latent.shape[:-1], math.prod(self.head_counts), -1)
        return self.network(latent, steps, mask)

    def _mean(self, output: Float[Array, "*batch output"]) -> Float[Array, "*batch"]:
        if (likelihood := self.settings.reward) == "categorical":
            levels = (np.array(self.values) - self.values[0]) / (np.ptp(self.values) or 1)
            return jax.nn.softmax(output) @ levels.astype(np.float32)
        return jax.nn.sigmoid(output[..., 0]) if likelihood == "bernoulli" else output[..., 0]

    def _head(self, steps: Transition) -> Int[Array, "*batch step"]:
        entries = steps.next_observation if self.settings.reward_heads == "state" else steps.action
        return combination_index(entries, self.head_counts)


class StateDecoder(TransitionDecoder):
    """p(next state | state, action, latent): for families whose tasks differ in their dynamics."""

    name, dropout_stream = "state", 2
    network: StepDecoder

    def __init__(
        self, rng: np.random.Generator, config: DecoderConfig, sizes: Sizes, target: int
    ) -> None:
        self.settings, outputs = config, target * (2 if config.state == "gaussian" else 1)
        self.network = _step_decoder(rng, config, sizes, ("state", "action"), outputs)

    def errors(
        self,
        model: BeliefModel,
        normaliser: Normaliser,
        latent: Latents,
        steps: Transition,
        weights: Float[Array, "trial #belief step"],
        mask: Mask = None,
    ) -> Float[Array, "trial belief"]:
        output = self.network(latent, model.read(normaliser, steps), mask)
        name = self.settings.state_target
        # The target is never encoded, or the encoder could make it constant.
        target = normaliser.of_steps(steps)[name][:, None]
        if self.settings.state == "gaussian":
            error = gaussian_nll(output, target)
        elif self.settings.raw_units:
            error = (output - target) ** 2 @ normaliser.variances(name) / target.shape[-1]
        else:
            error = ((output - target) ** 2).mean(-1)
        return (weights * error).sum(axis=-1)


class TaskDecoder(LossTerm):
    """p(true task | latent): supervision that training may use, and acting never sees."""

    network: MLP

    def __init__(self, rng: np.random.Generator, config: DecoderConfig, sizes: Sizes) -> None:
        self.settings, spec = config, sizes.spec
        outputs = (spec.train_tasks or 1) if config.task == "id" else spec.task_size
        self.network = MLP(rng, [sizes.inputs, *config.layers, outputs], relu, output_gain=0.1)

    def __call__(self, batch: BeliefBatch) -> Weighted:
        output = self.network(batch.latent)
        if self.settings.task == "id":
            truth = jax.nn.one_hot(batch.trials.task_id, output.shape[-1])[:, None]
            errors = -(jax.nn.log_softmax(output) * truth).sum(axis=-1)
        else:
            errors = ((output - batch.trials.task[:, None]) ** 2).mean(axis=-1)
        return {"task": (self.settings.task_weight, errors)}


class Dispersion(LossTerm):
    """SDVT's dispersion (Lee, Cho and Sung, 2023): a network rebuilds the history's summary from
    the latent, and the reward decoder reads that in place of the latent."""

    stored_as: ClassVar = {"network": ""}
    network: MLP

    def __init__(self, rng: np.random.Generator, config: DecoderConfig, sizes: Sizes) -> None:
        layers = [sizes.inputs, *config.dispersion_layers, sizes.hidden]
        self.settings, self.network = config, MLP(rng, layers, relu)

    def __call__(self, batch: BeliefBatch) -> Weighted:
        errors = (stop_gradient(batch.summary) - self.network(batch.latent)) ** 2
        return {"dispersion": (self.settings.dispersion_weight, errors.mean(axis=-1))}


def make_decoders(
    rng: np.random.Generator, config: DecoderConfig, sizes: Sizes, state_target: int
) -> OrderedDict[str, Any]:
    """`sizes.state` is the width of an encoded observation. Stored runs fix this order."""
    dispersion = Dispersion(rng, config, sizes) if config.dispersion_weight else None
    of_reward = replace(sizes, inputs=sizes.hidden) if dispersion else sizes
    terms = {
        "reward": config.reward != "none" and RewardDecoder(rng, config, of_reward),
        "state": config.state != "none" and StateDecoder(rng, config, sizes, state_target),
        "task": config.task != "none" and TaskDecoder(rng, config, sizes),
        "dispersion": dispersion,
    }
    return OrderedDict((name, term) for name, term in terms.items() if term)


def _step_decoder(
    rng: np.random.Generator, config: DecoderConfig, sizes: Sizes, read: Sequence[str], outputs: int
) -> StepDecoder:
    layers = config.embedding_size, config.layers
    return StepDecoder(rng, sizes.inputs, _widths(sizes, read), *layers, outputs, config.dropout)


def _widths(sizes: Sizes, read: Sequence[str]) -> dict[str, int]:
    return {name: sizes.action if name == "action" else sizes.state for name in read}
