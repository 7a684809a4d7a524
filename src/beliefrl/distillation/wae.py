"""WAE-MDP (Delgrange, Nowé and Pérez, 2023): reconstruction, plus two Wasserstein distances."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, ArrayLike, Float

from beliefrl.distillation import objective
from beliefrl.distillation.bit_models import Autoregressive
from beliefrl.distillation.config import DistillConfig
from beliefrl.distillation.controller import (
    Blueprint,
    Choice,
    Code,
    Controller,
    every_action_context,
)
from beliefrl.distillation.objective import Batch, Loss, Model, Objective
from beliefrl.distillation.relaxations import gumbel, logistic
from beliefrl.errors import UsageError
from beliefrl.nets.layers import MLP, relu
from beliefrl.settings.values import Count, NonNegative, Positive

_CRITICS = ("stationary_critic", "transition_critic")
# Of nats against the action's error, which is at most 2.
_STRAYING = 0.2


@dataclass(frozen=True, kw_only=True)
class WAEConfig:
    encoder_temperature: Positive = 1 / 3
    """Temperature of the relaxed bits."""
    prior_temperature: Positive = 1 / 3
    """Temperature of the bits that the transition model and the stationary prior draw."""
    policy_temperature: Positive = 2 / 3
    """Temperature of the latent actions that the policy draws."""
    action_temperature: Positive = 1 / 3
    """Temperature of the action encoder, for continuous actions."""
    stationary_weight: NonNegative = 1.0
    """On the distance between the real codes and the stationary prior."""
    transition_weight: NonNegative = 1.0
    """On the distance between real and predicted next codes."""
    gradient_penalty: NonNegative = 20.0
    """Keeps the critics' slopes near 1."""
    critic_updates: Count = 2
    """The critics learn in every update, and the rest in one of this many."""
    squared: bool = False
    """Square the sum of the reconstruction errors."""
    policy_weight: NonNegative = 10.0
    """On imitating the latent action directly. With 0, only the stationary critic teaches it."""


@dataclass(frozen=True, kw_only=True)
class WAEMethodConfig(DistillConfig):
    wae: WAEConfig = field(default_factory=WAEConfig)


class WAE(Objective):
    """WAE-MDP's objective (Delgrange, Nowé and Pérez, 2023): moves are matched by critics."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self.config = cast(WAEMethodConfig, blueprint.config).wae
        if blueprint.config.replay.priorities != "none":
            raise UsageError("The critics compare unweighted batches. Set replay.priorities none.")

    def init(self, rng: np.random.Generator, state_size: int) -> Model:
        layers, size = self.latent.layers, self.blueprint.code_bits
        context, actions = size + self.blueprint.choices, len(self.blueprint.spec.action_categories)
        return self._action_encoder(rng) | {
            "transition": Autoregressive(rng, context, layers, size),
            "reward": self._reward(rng),
            "decoder": MLP(rng, [size, *layers, state_size], relu),
            "prior": Autoregressive(rng, 1, layers[-1:], self.blueprint.label_bits),
            _CRITICS[0]: MLP(rng, [context + size, *layers, 1], relu),
            _CRITICS[1]: MLP(rng, [state_size + actions + context + size, *layers, 1], relu),
        }

    def noise_sizes(self) -> dict[str, int]:
        size = self.blueprint.code_bits
        return {"prior": size, "next": 2 * size, "policy": self.blueprint.choices, "between": 2}

    def loss(self, controller: Controller, model: Model, batch: Batch, policy_only: bool) -> Loss:
        config, moves, origin = self.config, batch.moves, batch.moves.origin
        logits = objective.both_logits(controller, moves)
        codes = objective.both_codes(moves, jax.nn.sigmoid(2 * logits / config.encoder_temperature))
        code, following = codes
        choice, action_error, imitation = self._acting(controller, model, batch, code)
        states = controller.moments.standardise(jnp.stack([origin.state, moves.next_state]))
        observed = 1 - codes[..., self.blueprint.label_bits - 1]
        paid = self.reward_context(code, choice, following)
        paid = model["reward"].mean(paid, self.reward_limits(controller))
        error = (observed * _length(model["decoder"](2 * codes - 1) - states)).sum(axis=0)
        error += action_error + _length(paid - origin.reward[:, None])
        error = error**2 if config.squared else error

        imagined, imagined_choice = self._from_prior(controller, model, batch)
        contexts = jnp.concatenate(
            [self.context(code, choice), self.context(imagined, imagined_choice)]
        )
        noise = jnp.concatenate(objective.both_sides(logistic(batch.uniform["next"])))
        drawn, imagined_next = jnp.split(
            model["transition"].sample(contexts, noise[None], self._relaxed)[0], 2
        )
        given = jnp.concatenate([states[0], origin.action, code, choice], axis=-1)
        stationary, stationary_loss = self._distance(
            model[_CRITICS[0]],
            given[:, :0],
            jnp.concatenate([code, choice, drawn], axis=-1),
            jnp.concatenate([imagined, imagined_choice, imagined_next], axis=-1),
            batch.uniform["between"][:, :1],
        )
        transition, transition_loss = self._distance(
            model[_CRITICS[1]], given, following, drawn, batch.uniform["between"][:, 1:]
        )
        total = error.mean() + config.policy_weight * imitation.mean()
        total += config.stationary_weight * (stationary + stationary_loss)
        total += config.transition_weight * (transition + transition_loss)
        metrics = {"loss/reconstruction": error.mean(), "loss/policy": imitation.mean()}
        return Loss(
            total, metrics | {"loss/stationary": stationary, "loss/transition": transition}, error
        )

    def learns(self, part: str, turn: None, update: Array) -> ArrayLike:
        return part in _CRITICS or (update + 1) % self.config.critic_updates == 0

    def _relaxed(self, noisy_logits: Array) -> Array:
        return jax.nn.sigmoid(noisy_logits / self.config.prior_temperature)

    def _acting(
        self, controller: Controller, model: Model, batch: Batch, code: Code
    ) -> tuple[Choice, ArrayLike, Float[Array, " batch"]]:
        """(the executed latent action, the teacher's reconstruction error, its imitation's cost)"""
        origin, visible = batch.moves.origin, self.blueprint.visible(code)
        if controller.action_decoder is None:
            cost = objective.imitation_cost(controller, code, origin.advice)
            choice = self.blueprint.choice_of(origin.action)
            return choice * origin.acts[:, None], 0.0, cost * origin.acts
        # In use the decoder reads hard bits, where it would otherwise have to extrapolate.
        visible += stop_gradient(jnp.round(visible) - visible)
        logits = objective.action_logits(model, code, origin) / self.config.action_temperature
        advised, executed = jax.nn.softmax(logits) * origin.acts[None, :, None]
        # Each latent action is decoded by itself: a blend of them could fit where none does.
        decoded = controller.action_decoder.mean(every_action_context(visible, advised.shape[-1]))
        error = (advised * _length(decoded - origin.advice[:, None])).sum(axis=-1)
        log_policy = jax.nn.log_softmax(controller.preferences(visible))
        # The encoder's cost is bounded: otherwise the action that leads early takes all the advice.
        straying = -(stop_gradient(advised) * log_policy).sum(axis=-1)
        straying += (advised * (1 - stop_gradient(jnp.exp(log_policy)))).sum(axis=-1)
        return executed, error, error + _STRAYING * straying

    def _from_prior(
        self, controller: Controller, model: Model, batch: Batch
    ) -> tuple[Code, Choice]:
        """Labels from the learned prior, fair coins for the bits, and the policy's action."""
        count = self.blueprint.label_bits
        of_labels, of_bits = jnp.split(logistic(batch.uniform["prior"]), [count], axis=-1)
        labels = model["prior"].sample(jnp.ones((len(of_bits), 1)), of_labels[None], self._relaxed)
        code = jnp.concatenate([labels[0], self._relaxed(of_bits)], axis=-1)
        noisy = controller.preferences(self.blueprint.visible(code)) + gumbel(
            batch.uniform["policy"]
        )
        acts = self.blueprint.acts(code)[:, None]
        return code, jax.nn.softmax(noisy / self.config.policy_temperature) * acts

    def _distance(
        self, critic: MLP, given: Array, real: Array, fake: Array, between: Array
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """The critic's estimate, which moves only the samples; and its loss, which moves only it.

        The loss is -estimate + penalty (|slope| - 1)^2, at points between the two (Gulrajani et
        al., 2017).
        """

        def judge(critic: Any, given: Array) -> Callable[[Array], Array]:
            return lambda x: critic(jnp.concatenate([given, x], axis=-1)).sum()

        frozen, learning = judge(stop_gradient(critic), given), judge(critic, stop_gradient(given))
        estimate = (frozen(real) - frozen(fake)) / len(real)
        real, fake = stop_gradient((real, fake))
        slope = _length(jax.grad(learning)(fake + between * (real - fake)))
        penalty = self.config.gradient_penalty * ((slope - 1) ** 2).mean()
        return estimate, penalty - (learning(real) - learning(fake)) / len(real)


def _length(x: Float[Array, "*batch size"]) -> Float[Array, "*batch"]:
    return jnp.sqrt((x * x).sum(axis=-1) + 1e-8)
