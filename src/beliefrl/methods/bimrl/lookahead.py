"""Predicting states, rewards, actions and returns several steps ahead."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from beliefrl.belief.model import BeliefBatch, LossTerm, as_vector
from beliefrl.belief.step_decoder import StepDecoder, gaussian_nll
from beliefrl.core.trials import Transition, Trials, at_times
from beliefrl.errors import UsageError
from beliefrl.methods.bimrl.levels import CoreConfig, Level
from beliefrl.nets.distributions import Categorical
from beliefrl.nets.gru import GRU
from beliefrl.nets.layers import Embedding, Linear, relu
from beliefrl.nets.normaliser import Normaliser
from beliefrl.nets.parts import Weighted
from beliefrl.rl.policy_gradient import clipped_huber
from beliefrl.settings.values import Fraction, NonNegative, Range, Width

_EMBEDDING, _STATE = 32, 16
StepFeatures = Mapping[str, Float[Array, "trial step _"]]
Target = Literal["state", "reward", "action"]
Errors = Float[Array, "trial anchor step"]
_READS = {
    "state": (("state", "action"), ("action",)),
    "reward": (("next_state", "action"), ("next_state", "action")),
    "action": (("state", "next_state"), ("next_state",)),
    "value": (("state", "action"), ("action",)),
}
_VALUE_CLIP = 0.2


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


@dataclass(frozen=True, kw_only=True)
class LookaheadConfig:
    targets: tuple[Target, ...] = ()
    """What the belief must also predict several steps ahead, with the world level if it has one."""
    steps: Annotated[int, Range(0, 16)] = 2
    """How many steps past the first these decoders, and the value level's, predict."""
    single_step: tuple[Literal[Target, "value"], ...] = ()
    """The decoders that predict only the first step."""
    discount: Fraction = 0.8
    """Each later step counts this much of the one before. Returns all count alike."""
    weight: NonNegative = 1.0
    """Weight on the targets' losses."""
    state_weight: NonNegative = 1.0
    """A further factor on the state's."""
    reward_weight: NonNegative = 1.0
    """A further factor on the reward's."""
    action_weight: NonNegative = 1.0
    """A further factor on the action's."""
    with_latent: bool = True
    """Decode from the latent as well as from the world level."""
    state: Literal["squared", "gaussian"] = "squared"
    """Loss on the next state."""
    reward: Literal["squared", "positive"] = "squared"
    """Squared error, or cross-entropy on whether the reward is above zero."""
    value: Literal["return", "critic", "clipped_huber"] = "return"
    """The value level's loss: squared error to PPO's return or to its critic, or PPO's own loss."""
    value_reads_reward: bool = False
    """Show the value level's decoder each step's reward too."""
    layers: tuple[Width, ...] = (32, 32)
    """Hidden layers of each decoder's trunk."""

    def check(self, core: CoreConfig) -> None:
        if not self.layers:
            raise UsageError("lookahead.layers needs at least one entry.")
        if "world" in core.levels and not self.targets:
            raise UsageError(
                "Nothing would train the world level. Name some lookahead.targets, or remove it "
                "from core.levels."
            )
        if self.targets and not self.with_latent and "world" not in core.levels:
            raise UsageError(
                "Without the latent, the lookahead decoders need the world level. Add it to "
                "core.levels, or set lookahead.with_latent to true."
            )


class Future(NamedTuple):
    """The steps that lie a fixed offset after the sampled steps of each trial."""

    steps: Transition
    features: StepFeatures
    time: Int[Array, "trial step"]
    valid: Bool[Array, "trial step"]


def futures(
    normaliser: Normaliser, trials: Trials, time: Int[Array, "trial step"], count: int
) -> list[Future]:
    """For the offsets 0 to `count`. None of them reads the padding."""
    lengths = trials.valid.sum(axis=1, keepdims=True)

    def future(offset: int) -> Future:
        within = jnp.minimum(time + offset, lengths - 1)
        steps = jax.tree.map(lambda leaf: at_times(leaf, within), trials.steps)
        return Future(steps, normaliser.of_steps(steps), within, time + offset < lengths)

    return [future(offset) for offset in range(count + 1)]


def _decoder(
    rng: np.random.Generator,
    config: LookaheadConfig,
    target: str,
    sizes: Mapping[str, int],
    context: int,
    outputs: int,
) -> MultiStepDecoder:
    more = ("reward",) if target == "value" and config.value_reads_reward else ()
    first, later = ({name: sizes[name] for name in names + more} for names in _READS[target])
    steps = 0 if target in config.single_step else config.steps
    return MultiStepDecoder(rng, context, (first, later), config.layers, outputs, steps)


class WorldModel(LossTerm):
    """BIMRL's term of the ELBO: decoders that predict several steps ahead, from the latent and
    from the world level if there is one."""

    level: Level | None
    decoders: dict[str, MultiStepDecoder]
    config: LookaheadConfig = eqx.field(static=True)

    def __init__(
        self,
        rng: np.random.Generator,
        config: LookaheadConfig,
        level: Level | None,
        sizes: Mapping[str, int],
    ) -> None:
        """`sizes` are those of a step's features and of the `latent`."""
        self.level, self.config = level, config
        context = sizes["latent"] * config.with_latent + (len(level.to_output.bias) if level else 0)
        states = sizes["next_state"] * (2 if config.state == "gaussian" else 1)
        outputs = {"state": states, "reward": 1, "action": sizes["action"]}
        self.decoders = {
            name: _decoder(rng, config, name, sizes, context, outputs[name])
            for name in sorted(set(config.targets))
        }

    def __call__(self, batch: BeliefBatch) -> Weighted:
        (model, normaliser, draw, summaries), steps, top = batch.internals, batch.trials.steps, None
        if self.level is not None:
            after = as_vector(model.posterior(summaries))[:, 1:]
            x = self.level.embed(normaliser.of_steps(steps), steps.episode_end, after)
            top = draw.beliefs.take(self.level.unroll(x, None))
        ahead = futures(normaliser, batch.trials, draw.steps.position, self.config.steps)
        errors = self.errors(self.context(batch.latent, top), ahead, normaliser)
        weights = {x: self.config.weight * getattr(self.config, f"{x}_weight") for x in errors}
        return {f"{k}_ahead": (weights[k], (batch.weights * x).sum(-1)) for k, x in errors.items()}

    def context(self, latent: Array, hidden: Array | None) -> Float[Array, "trial anchor context"]:
        parts = [latent] if self.config.with_latent else []
        if self.level is not None and hidden is not None:
            parts.append(self.level.output(hidden))
        return jnp.concatenate(parts, axis=-1)

    def errors(
        self,
        context: Float[Array, "trial anchor context"],
        ahead: list[Future],
        normaliser: Normaliser,
    ) -> dict[str, Errors]:
        """sum_k discount^k valid(j + k) loss(step j + k | context t), for each target."""

        def total(name: str, decoder: MultiStepDecoder) -> Errors:
            predictions = decoder(context, [future.features for future in ahead])
            terms = [
                self.config.discount**k
                * future.valid[:, None]
                * self._loss(name, x, future, normaliser)
                for k, (x, future) in enumerate(zip(predictions, ahead, strict=False))
            ]
            return sum(terms[1:], terms[0])

        return {name: total(name, decoder) for name, decoder in self.decoders.items()}

    def _loss(self, name: str, output: Array, future: Future, normaliser: Normaliser) -> Errors:
        if name == "action" and all(normaliser.action_categories):
            choice = Categorical(output, normaliser.action_categories)
            return -choice.log_prob(future.steps.action[:, None])
        if name == "reward" and self.config.reward == "positive":
            paid = jnp.broadcast_to(future.steps.reward[:, None] > 0, output.shape[:-1])
            return optax.sigmoid_binary_cross_entropy(output[..., 0], paid)
        target = future.features["next_state" if name == "state" else name][:, None]
        if name == "state" and self.config.state == "gaussian":
            return gaussian_nll(output, target)
        return ((output - target) ** 2).mean(axis=-1)


class ValueModel(eqx.Module):
    """The value level, and the decoder of returns that trains it."""

    level: Level
    decoder: MultiStepDecoder
    kind: str = eqx.field(static=True)

    def __init__(
        self,
        rng: np.random.Generator,
        config: LookaheadConfig,
        level: Level,
        sizes: Mapping[str, int],
    ) -> None:
        self.level, self.kind = level, config.value
        self.decoder = _decoder(rng, config, "value", sizes, len(level.to_output.bias), 1)

    def errors(
        self,
        hidden: Float[Array, "trial anchor hidden"],
        ahead: list[Future],
        returns: Float[Array, "trial time"],
        critic: Float[Array, "trial time"],
    ) -> Errors:
        """sum_k valid(j + k) loss(return after step j + k | level at t). Both are 0 as padding."""
        predictions = self.decoder(self.level.output(hidden), [x.features for x in ahead])
        terms = []
        for prediction, future in zip(predictions, ahead, strict=False):
            value = prediction[..., 0]
            target, old = (
                jnp.broadcast_to(
                    at_times(jnp.pad(x, ((0, 0), (0, 1))), future.time + 1)[:, None], value.shape
                )
                for x in (returns, critic)
            )
            if self.kind == "clipped_huber":
                error = clipped_huber(value, old, target, _VALUE_CLIP)
            else:
                error = (value - (old if self.kind == "critic" else target)) ** 2
            terms.append(future.valid[:, None] * error)
        return sum(terms[1:], terms[0])
