"""The default objective: imitate on the controller's own states, through bits that are predictable.

The states are the student's and the targets the teacher's, as in DAgger (Ross et al., 2011).
"""

from dataclasses import dataclass, field
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from beliefrl.losses.relaxations import bernoulli_log_prob, logistic, straight_through
from beliefrl.methods.distillation import objective
from beliefrl.methods.distillation.config import DistillConfig
from beliefrl.methods.distillation.controller import Choice, Code, Controller, every_action_context
from beliefrl.methods.distillation.objective import Batch, Loss, Model, Objective
from beliefrl.settings.values import Fraction, NonNegative


@dataclass(frozen=True, kw_only=True)
class ImitationConfig:
    predictability: NonNegative = 0.2
    """How hard the transition and reward models pull on the bits. More gives fewer, steadier
    codes, and less a closer imitation."""
    growth: Fraction = 2e-4
    """That pull starts at 0, and goes this share of its way with each update."""


@dataclass(frozen=True, kw_only=True)
class ImitationMethodConfig(DistillConfig):
    imitation: ImitationConfig = field(default_factory=ImitationConfig)


class Imitation(Objective):
    def init(self, rng: np.random.Generator, state_size: int) -> Model:
        return {"transition": self._transition(rng), "reward": self._reward(rng)}

    def noise_sizes(self) -> dict[str, int]:
        return {"bits": 2 * self.latent.bits}

    def loss(self, controller: Controller, model: Model, batch: Batch, policy_only: bool) -> Loss:
        config = cast(ImitationMethodConfig, self.blueprint.config).imitation
        moves, origin = batch.moves, batch.moves.origin
        noise = logistic(objective.both_sides(batch.uniform["bits"]))
        bits = straight_through(objective.both_logits(controller, moves) + noise)
        codes = objective.both_codes(moves, bits)
        if self.blueprint.discrete:
            cost = objective.imitation_cost(controller, codes[0], origin.advice)
            choice = self.blueprint.choice_of(origin.action)
        else:
            cost, choice = self._continuous(controller, codes[0], origin.advice, origin.action)
        cost, choice = cost * origin.acts, choice * origin.acts[:, None]
        # The models learn at full strength; only their gradient into the bits is scaled.
        pull = config.predictability * (1 - objective.decayed(1, config.growth, batch.time))
        code, following = pull * codes + (1 - pull) * jax.lax.stop_gradient(codes)
        logits = model["transition"].logits(self.context(code, choice), following)
        paid = jax.lax.stop_gradient(self.reward_context(code, choice, following))
        terms = {
            "loss/policy": cost,
            "loss/transition": -bernoulli_log_prob(following, logits),
            "loss/reward": -model["reward"].log_prob(paid, origin.reward[:, None]),
        }
        of_moves = sum(terms.values(), jnp.zeros_like(cost))
        metrics = {name: term.mean() for name, term in terms.items()}
        return Loss((batch.weight * of_moves).mean(), metrics, of_moves)

    def _continuous(
        self, controller: Controller, code: Code, advice: Array, action: Array
    ) -> tuple[Float[Array, " batch"], Choice]:
        """-log sum_k pi(k | z) p(advice | z, k), and the latent action nearest the executed one."""
        count, decoder = self.blueprint.choices, controller.action_decoder
        assert decoder is not None
        visible = self.blueprint.visible(code)
        contexts = every_action_context(visible, count)
        joint = decoder.log_prob(contexts, advice[:, None])
        joint += jax.nn.log_softmax(controller.preferences(visible))
        nearest = ((decoder.mean(contexts) - action[:, None]) ** 2).sum(axis=-1).argmin(axis=-1)
        return -jax.nn.logsumexp(joint, axis=-1), jax.nn.one_hot(nearest, count)
