"""VAE-MDP (Delgrange, Nowé and Pérez, 2022): loss = distortion + beta rate - alpha entropy."""

from dataclasses import dataclass, field
from typing import Annotated, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from beliefrl.core.method import Metrics
from beliefrl.distillation import objective, relaxations
from beliefrl.distillation.config import DistillConfig
from beliefrl.distillation.controller import (
    Blueprint,
    Choice,
    Code,
    Controller,
    action_context,
)
from beliefrl.distillation.mixture import Mixture, MixtureConfig
from beliefrl.distillation.objective import Batch, Loss, Model, Objective, decayed
from beliefrl.distillation.relaxations import bernoulli_log_prob, concrete_log_density, logistic
from beliefrl.errors import UsageError
from beliefrl.nets.layers import parameter
from beliefrl.settings.values import Fraction, Natural, NonNegative, Positive, Range

_CALM_CHANGE, _CALM_UPDATES, _MOST_ENCODER_UPDATES = 0.5, 10, 100


@dataclass(frozen=True, kw_only=True)
class VAEConfig:
    encoder_temperature: Positive = 2 / 3
    """Temperature of the relaxed bits, at the start."""
    encoder_decay: Fraction = 1e-5
    """The fraction by which it falls with each update. The action encoder's falls alike."""
    prior_temperature: Positive = 0.5
    """Temperature of the transition model's relaxed bits, at the start."""
    prior_decay: Fraction = 1e-5
    """The fraction by which it falls with each update. The latent policy's falls alike."""
    entropy_weight: NonNegative = 1.0
    """Alpha, the weight on the entropy of the codes over a batch, at the start."""
    entropy_decay: Fraction = 5e-4
    """The fraction by which it falls with each update."""
    entropy_floor: NonNegative = 0.0
    """Alpha falls no lower than this."""
    entropy_moves: Annotated[int, Range(2)] = 32
    """Moves of a batch that the entropy is estimated from; the work grows with its square."""
    action_entropy: NonNegative = 1.0
    """Weight, beside that of the codes, on the entropy of the action encoder."""
    rate_weight: NonNegative = 1.0
    """Where beta, the weight on the rate, ends; 1 gives the evidence lower bound."""
    rate_start: NonNegative = 0.0
    """Where beta starts."""
    rate_growth: Fraction = 5e-5
    """Beta goes this share of its way with each update."""
    policy_weight: NonNegative = 10.0
    """Weight on the action in the distortion; 1 gives the evidence lower bound. With 0, the policy
    learns only from steps.policy_only_frames on."""
    settling: Annotated[float, Range(0, 0.9)] = 0.0
    """In this last share of training the bits are frozen, and the rest learns from the very codes
    of use. A model of the noisy, relaxed ones expects far more changes of code than there are."""
    mix_actions: bool = False
    """Average the transition model over the latent policy, and ignore the discrete action taken."""
    aggressive_updates: Natural = 0
    """For this many updates, the encoder learns alone until it settles, and then the rest once."""


@dataclass(frozen=True, kw_only=True)
class VAEMethodConfig(DistillConfig):
    vae: VAEConfig = field(default_factory=VAEConfig)
    decoder: MixtureConfig = field(default_factory=MixtureConfig)


class Turn(NamedTuple):
    """The state of aggressive encoder training (He et al., 2019)."""

    encoder_updates: Float[Array, ""]
    calm_updates: Float[Array, ""]
    loss: Float[Array, ""]

    @property
    def settled(self) -> Array:
        return (self.calm_updates >= _CALM_UPDATES) | (
            self.encoder_updates >= _MOST_ENCODER_UPDATES
        )


class _Acting(NamedTuple):
    choice: Choice
    distortion: Float[Array, " batch"]
    rate: ArrayLike = 0.0
    entropy: ArrayLike = 0.0
    straying: ArrayLike = 0.0
    """KL(action encoder || policy). Beyond a weight of 1, it must grow with the decoder's term, or
    the action encoder would tell the decoder what the bits do not tell the policy."""


class VAE(Objective):
    """VAE-MDP's objective (Delgrange, Nowé and Pérez, 2022): a variational bound on the moves."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        whole = cast(VAEMethodConfig, blueprint.config)
        self.config, self._decoder = whole.vae, whole.decoder
        if self.config.mix_actions and not blueprint.discrete:
            raise UsageError("vae.mix_actions needs discrete actions. Set it to false.")
        if not self.config.policy_weight and whole.steps.policy_only_frames is None:
            raise UsageError("With vae.policy_weight 0, set steps.policy_only_frames too.")

    @property
    def frozen_from(self) -> float | None:
        if super().frozen_from or not self.config.settling:
            return super().frozen_from
        whole = self.blueprint.config
        training = whole.run.frames - whole.mimic.warmup_frames
        return whole.run.frames - self.config.settling * training

    def init(self, rng: np.random.Generator, state_size: int) -> Model:
        sizes = [self.blueprint.code_bits, *self.latent.layers, state_size]
        return self._action_encoder(rng) | {
            "transition": self._transition(rng),
            "reward": self._reward(rng),
            "decoder": Mixture(rng, self._decoder, sizes),
        }

    def noise_sizes(self) -> dict[str, int]:
        return {"bits": 2 * self.latent.bits, "choice": self.blueprint.choices}

    def loss(self, controller: Controller, model: Model, batch: Batch, policy_only: bool) -> Loss:
        config, time = self.config, batch.time
        if policy_only and config.settling:
            return self._loss_on_whole_bits(controller, model, batch)
        temperature = decayed(config.encoder_temperature, config.encoder_decay, time)
        logits = objective.both_logits(controller, batch.moves)
        u = (logits + logistic(objective.both_sides(batch.uniform["bits"]))) / temperature
        code, following = objective.both_codes(batch.moves, jax.nn.sigmoid(u))
        acting = self._acting(controller, model, batch, code)
        prior = decayed(config.prior_temperature, config.prior_decay, time)

        def log_prior(choice: Choice) -> Array:
            predicted = model["transition"].logits(self.context(code, choice), following)
            of_labels, of_bits = jnp.split(predicted, [self.blueprint.label_bits], axis=-1)
            return bernoulli_log_prob(batch.moves.next_labels, of_labels) + concrete_log_density(
                u[1], of_bits, prior
            )

        if config.mix_actions:
            count, acts = self.blueprint.choices, batch.moves.origin.acts[:, None]
            each = jax.vmap(lambda one: log_prior(one[None] * acts), out_axes=1)(jnp.eye(count))
            policy = jax.nn.log_softmax(controller.preferences(self.blueprint.visible(code)))
            likelihood = jax.nn.logsumexp(each + policy, axis=-1)
        else:
            likelihood = log_prior(acting.choice)
        rate = concrete_log_density(u[1], logits[1], temperature) - likelihood + acting.rate
        terms = self._distortion(controller, model, batch, code, acting.choice, following)
        distortion = terms["loss/state"] + terms["loss/reward"]
        side, count = int(self.blueprint.discrete), config.entropy_moves
        entropy = relaxations.marginal_entropy(u[side, :count], logits[side, :count], temperature)
        entropy += config.action_entropy * acting.entropy
        alpha = decayed(config.entropy_weight, config.entropy_decay, time)
        alpha = jnp.maximum(alpha, config.entropy_floor)
        to_go = decayed(1, config.rate_growth, time)
        beta = config.rate_weight * (1 - to_go) + config.rate_start * to_go
        policy_weight = config.policy_weight or float(policy_only)
        weighted = distortion + policy_weight * acting.distortion + beta * rate - alpha * entropy
        weighted += max(policy_weight - 1, 0) * acting.straying
        terms |= {"loss/policy": acting.distortion, "loss/rate": rate, "latent/entropy": entropy}
        metrics = {name: term.mean() for name, term in terms.items()}
        metrics |= {"latent/alpha": alpha, "latent/beta": beta, "latent/temperature": temperature}
        return Loss(
            (batch.weight * weighted).mean(), metrics, distortion + acting.distortion + rate
        )

    def _loss_on_whole_bits(self, controller: Controller, model: Model, batch: Batch) -> Loss:
        bits = 1.0 * (objective.both_logits(controller, batch.moves) > 0)
        code, following = objective.both_codes(batch.moves, bits)
        acting = self._acting(controller, model, batch, code)
        choice = jax.lax.stop_gradient(acting.choice)
        predicted = model["transition"].logits(self.context(code, choice), following)
        terms = self._distortion(controller, model, batch, code, choice, following)
        terms["loss/rate"] = -bernoulli_log_prob(following, predicted)
        of_moves = terms["loss/rate"] + terms["loss/reward"] + acting.distortion + acting.straying
        metrics = {
            name: x.mean() for name, x in (terms | {"loss/policy": acting.distortion}).items()
        }
        return Loss((batch.weight * of_moves).mean(), metrics, of_moves)

    def assess(self, controller: Controller, model: Model, batch: Batch) -> Metrics:
        """The evidence lower bound with whole bits."""
        logits = objective.both_logits(controller, batch.moves)
        bits = 1.0 * (logits + logistic(objective.both_sides(batch.uniform["bits"])) > 0)
        code, following = objective.both_codes(batch.moves, bits)
        acting = self._acting(controller, model, batch, code)
        predicted = model["transition"].logits(self.context(code, acting.choice), following)
        rate = bernoulli_log_prob(bits[1], logits[1]) - bernoulli_log_prob(following, predicted)
        terms = self._distortion(controller, model, batch, code, acting.choice, following)
        return {"latent/elbo": -sum(terms.values(), rate + acting.rate + acting.distortion).mean()}

    def first_turn(self) -> Turn:
        return Turn(*(parameter(np.zeros(())) for _ in Turn._fields))

    def learns(self, part: str, turn: Turn, update: Array) -> ArrayLike:
        return (update >= self.config.aggressive_updates) | (turn.settled != (part == "encoder"))

    def next_turn(self, turn: Turn, loss: Array) -> Turn:
        calm = jnp.where(jnp.abs(loss - turn.loss) <= _CALM_CHANGE, turn.calm_updates + 1, 0)
        going_on = ~turn.settled
        return Turn(going_on * (turn.encoder_updates + 1), going_on * calm, loss)

    def _distortion(
        self,
        controller: Controller,
        model: Model,
        batch: Batch,
        code: Code,
        choice: Choice,
        following: Code,
    ) -> dict[str, Array]:
        moves, paid = batch.moves, self.reward_context(code, choice, following)
        state = controller.moments.standardise(moves.next_state)
        observed = 1 - moves.next_labels[:, -1]
        return {
            "loss/state": -observed * model["decoder"].log_prob(2 * following - 1, state),
            "loss/reward": self.reward_loss(controller, model, paid, moves.origin.reward),
        }

    def _acting(self, controller: Controller, model: Model, batch: Batch, code: Code) -> _Acting:
        origin, blueprint, config = batch.moves.origin, self.blueprint, self.config
        acts, visible = origin.acts, blueprint.visible(code)
        if controller.action_decoder is None:
            cost = objective.imitation_cost(controller, code, origin.advice)
            return _Acting(blueprint.choice_of(origin.action) * acts[:, None], cost * acts)
        own = decayed(1 / (blueprint.choices - 1), config.encoder_decay, batch.time)
        prior = decayed(2 / (3 * (blueprint.choices - 1)), config.prior_decay, batch.time)
        logits = objective.action_logits(model, code, origin)
        y = jax.nn.log_softmax((logits + relaxations.gumbel(batch.uniform["choice"])[None]) / own)
        (advised, executed), preferences = jnp.exp(y), controller.preferences(visible)
        rate = relaxations.choice_log_density(y[0], logits[0], own)
        rate -= relaxations.choice_log_density(y[0], preferences, prior)
        decoded = controller.action_decoder.log_prob(
            action_context(visible, advised), origin.advice
        )
        log_q = jax.nn.log_softmax(logits[0])
        entropy = -(jnp.exp(log_q) * log_q).sum(axis=-1).mean()
        straying = (jnp.exp(log_q) * (log_q - jax.nn.log_softmax(preferences))).sum(axis=-1)
        return _Acting(
            executed * acts[:, None], -decoded * acts, rate * acts, entropy, straying * acts
        )
