"""The default objective: imitate on the controller's own states, through bits that are predictable.

The states are the student's and the targets the teacher's, as in DAgger (Ross et al., 2011).
"""

from dataclasses import dataclass, field
from typing import ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from beliefrl.core.method import Metrics
from beliefrl.distillation import objective
from beliefrl.distillation.config import DistillConfig
from beliefrl.distillation.controller import (
    Blueprint,
    Choice,
    Code,
    Controller,
    action_context,
    every_action_context,
)
from beliefrl.distillation.objective import Batch, Loss, Model, Objective
from beliefrl.distillation.paths import Paths
from beliefrl.distillation.relaxations import (
    bernoulli_log_prob,
    imbalance,
    logistic,
    straight_through,
)
from beliefrl.errors import UsageError
from beliefrl.settings.values import Fraction, NonNegative

_FINE = 0.02


@dataclass(frozen=True, kw_only=True)
class ImitationConfig:
    predictability: NonNegative = 0.2
    """How hard the transition and reward models pull on the bits. More gives fewer, steadier
    codes, and less a closer imitation."""
    growth: Fraction = 2e-4
    """That pull starts at 0, and goes this share of its way with each update."""
    action_weight: NonNegative = 200.0
    """For continuous actions: weight on the squared error of the one that the controller takes."""
    balance: NonNegative = 1.0
    """For continuous actions: how hard each bit is pulled towards being set half of the time."""


@dataclass(frozen=True, kw_only=True)
class ImitationMethodConfig(DistillConfig):
    imitation: ImitationConfig = field(default_factory=ImitationConfig)


class Imitation(Objective):
    """The default objective: copy the teacher through bits that a model can predict."""

    quantises: ClassVar = True

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        if self.latent.quantised and not blueprint.spec.has_bounded_reals:
            raise UsageError("latent.quantised needs bounded continuous actions. Set it to false.")
        entries = len(blueprint.spec.action_categories)
        if self.latent.quantised and self.latent.bits < entries:
            raise UsageError(
                f"latent.quantised needs a bit for each of the action's {entries} entries. Raise "
                "latent.bits, or set it to false."
            )

    def init(self, rng: np.random.Generator, state_size: int) -> Model:
        return {"transition": self._transition(rng), "reward": self._reward(rng)}

    def noise_sizes(self) -> dict[str, int]:
        return {"bits": 2 * self.latent.bits}

    def loss(self, controller: Controller, model: Model, batch: Batch, policy_only: bool) -> Loss:
        config = cast(ImitationMethodConfig, self.blueprint.config).imitation
        moves, origin = batch.moves, batch.moves.origin
        noise = logistic(objective.both_sides(batch.uniform["bits"]))
        bit_logits = objective.both_logits(controller, moves)
        codes = objective.both_codes(moves, straight_through(bit_logits + noise))
        metrics: Metrics = {}
        on_bits: ArrayLike = 0.0
        if self.blueprint.discrete:
            cost = objective.imitation_cost(controller, codes[0], origin.advice)
            choice = self.blueprint.choice_of(origin.action)
        elif self.latent.quantised:
            level = controller.level(self.blueprint.visible(jax.lax.stop_gradient(codes[0])))
            unit = self.blueprint.last_places()[None]
            action, advice = (
                ((x - level) / unit).clip(-1, 1) for x in (origin.action, origin.advice)
            )
            rest = origin._replace(action=action, advice=advice)
            cost, _, choice = self._continuous(controller, codes[0], rest)
            error = controller.encoded(origin.state, origin.labels) - origin.advice
            # Nearly the absolute error: a regulator's small corrections count too.
            on_bits = (batch.weight * origin.acts * jnp.hypot(error, _FINE).sum(axis=-1)).mean()
            metrics = {"loss/action": on_bits}
        else:
            cost, error, choice = self._continuous(controller, codes[0], origin)
            # The latent actions can explain the advice by themselves, and the bits then die out.
            miss, skew = (batch.weight * error).mean(), imbalance(bit_logits[0], origin.acts)
            metrics = {"loss/action": miss, "loss/balance": skew}
            on_bits = config.action_weight * miss + config.balance * skew
        cost, choice = cost * origin.acts, choice * origin.acts[:, None]
        # The models learn at full strength; only their gradient into the bits is scaled.
        pull = config.predictability * (1 - objective.decayed(1, config.growth, batch.time))
        code, following = pull * codes + (1 - pull) * jax.lax.stop_gradient(codes)
        logits = model["transition"].logits(self.context(code, choice), following)
        paid = jax.lax.stop_gradient(self.reward_context(code, choice, following))
        terms = {
            "loss/policy": cost,
            "loss/transition": -bernoulli_log_prob(following, logits),
            "loss/reward": self.reward_loss(controller, model, paid, origin.reward),
        }
        of_moves = sum(terms.values(), jnp.zeros_like(cost))
        metrics |= {name: term.mean() for name, term in terms.items()}
        return Loss((batch.weight * of_moves).mean() + on_bits, metrics, of_moves)

    def _continuous(
        self, controller: Controller, code: Code, origin: Paths
    ) -> tuple[Float[Array, " batch"], Float[Array, " batch"], Choice]:
        """-log sum_k pi(k | z) p(advice | z, k); the squared error of the likeliest k's action;
        and the latent action nearest the executed one."""
        count, decoder = self.blueprint.choices, controller.action_decoder
        assert decoder is not None
        visible = self.blueprint.visible(code)
        contexts = every_action_context(visible, count)
        preferences, means = controller.preferences(visible), decoder.mean(contexts)
        joint = decoder.log_prob(contexts, origin.advice[:, None]) + jax.nn.log_softmax(preferences)
        # Only the bits learn from this error: it would draw the decoder to between two modes.
        likeliest = action_context(visible, jax.nn.one_hot(preferences.argmax(axis=-1), count))
        taken = jax.lax.stop_gradient(decoder).mean(likeliest)
        error = ((taken - origin.advice) ** 2).sum(axis=-1) * origin.acts
        nearest = ((means - origin.action[:, None]) ** 2).sum(axis=-1).argmin(axis=-1)
        return -jax.nn.logsumexp(joint, axis=-1), error, jax.nn.one_hot(nearest, count)
