"""What an objective is, and the pieces that they share."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from beliefrl.core.method import Metrics
from beliefrl.distillation.bit_models import LabelsThenBits
from beliefrl.distillation.controller import MOST_LOGIT, Blueprint, Choice, Code, Controller
from beliefrl.distillation.mixture import Limits, Mixture, MixtureConfig
from beliefrl.distillation.paths import Moves, Paths
from beliefrl.errors import UsageError
from beliefrl.nets.layers import MLP, relu

Model = dict[str, Any]
"""The networks beside the controller's. Every objective has "transition" and "reward"."""


class Batch(NamedTuple):
    moves: Moves
    """Transitions, whose rewards are standardised."""
    weight: Float[Array, " batch"]
    uniform: dict[str, Float[Array, "batch _"]]
    time: Float[Array, ""]
    """Updates since the schedules started."""


class Loss(NamedTuple):
    total: Float[Array, ""]
    metrics: Metrics
    of_moves: Float[Array, " batch"]
    """Each move's loss, for prioritised replay."""


class Objective(ABC):
    """A loss for a controller's bits, with the networks that it needs beside the controller's."""

    quantises: ClassVar = False
    """Whether it can train a controller with `latent.quantised`."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint, self.latent = blueprint, blueprint.config.latent
        if self.latent.clips_rewards and blueprint.reward_range is None:
            raise UsageError("latent.clips_rewards needs a reward_range. Give one in the labels.")
        if self.latent.quantised and not self.quantises:
            raise UsageError("This objective learns its own bits. Set latent.quantised to false.")

    @property
    def frozen_from(self) -> float | None:
        """The frames after which the bits no longer learn."""
        return self.blueprint.config.steps.policy_only_frames

    @abstractmethod
    def init(self, rng: np.random.Generator, state_size: int) -> Model: ...

    @abstractmethod
    def noise_sizes(self) -> dict[str, int]:
        """How many uniform numbers each move needs, by their use."""

    @abstractmethod
    def loss(self, controller: Controller, model: Model, batch: Batch, policy_only: bool) -> Loss:
        """`policy_only` is for the phase in which the bits are frozen."""

    def first_turn(self) -> PyTree:
        """The initial state of the schedule of which parts learn, for `learns`."""
        return None

    def learns(self, part: str, turn: PyTree, update: Array) -> ArrayLike:
        """Whether this update moves the named part."""
        return True

    def next_turn(self, turn: PyTree, loss: Array) -> PyTree:
        return turn

    def assess(self, controller: Controller, model: Model, batch: Batch) -> Metrics:
        """Measured once an iteration, on uniformly drawn moves."""
        return {}

    def context(self, code: Code, choice: Choice) -> Float[Array, "batch context"]:
        """The input of the transition and reward models."""
        return jnp.concatenate([2 * code - 1, choice * (self.latent.form == "mdp")], axis=-1)

    def reward_context(self, code: Code, choice: Choice, following: Code) -> Array:
        return jnp.concatenate([self.context(code, choice), 2 * following - 1], axis=-1)

    def reward_limits(self, student: Any) -> Limits:
        """The range that rewards are clipped to, standardised; None if they are not."""
        if not self.latent.clips_rewards:
            return None
        moments = student.reward_moments
        return (jnp.array(self.blueprint.reward_range) - moments.mean) / moments.std

    def reward_loss(
        self, student: Any, model: Model, context: Array, reward: Float[Array, " batch"]
    ) -> Float[Array, " batch"]:
        return -model["reward"].log_prob(context, reward[:, None], self.reward_limits(student))

    def expected_reward(self, student: Any, context: Array) -> Float[Array, "*batch"]:
        """The reward model's mean, in the environment's units."""
        mean = student.model["reward"].mean(context, self.reward_limits(student))[..., 0]
        return student.reward_moments.mean[0] + student.reward_moments.std[0] * mean

    def _transition(self, rng: np.random.Generator) -> LabelsThenBits:
        size, labels = self.blueprint.code_bits, self.blueprint.label_bits
        return LabelsThenBits(rng, size + self.blueprint.choices, self.latent.layers, labels, size)

    def _reward(self, rng: np.random.Generator) -> Mixture:
        inputs = 2 * self.blueprint.code_bits + self.blueprint.choices
        return Mixture(rng, MixtureConfig(min_scale=0.3), [inputs, *self.latent.layers, 1])

    def _action_encoder(self, rng: np.random.Generator) -> Model:
        if self.blueprint.discrete:
            return {}
        inputs = self.blueprint.code_bits + len(self.blueprint.spec.action_categories)
        sizes = [inputs, *self.latent.layers, self.blueprint.choices]
        return {"action_encoder": MLP(rng, sizes, relu)}


def bit_logits(controller: Controller, state: Array, labels: Array) -> Float[Array, "*batch bit"]:
    """Logits of the learned bits. Those of the reset state are fixed to give 0."""
    return jnp.where(labels[..., -1:] > 0.5, -MOST_LOGIT, controller.logits(state, labels))


def both_logits(controller: Controller, moves: Moves) -> Float[Array, "2 batch bit"]:
    """`bit_logits` before and after each move."""
    states = jnp.stack([moves.origin.state, moves.next_state])
    return bit_logits(controller, states, jnp.stack([moves.origin.labels, moves.next_labels]))


def both_codes(moves: Moves, bits: Float[Array, "2 batch bit"]) -> Float[Array, "2 batch code"]:
    return jnp.concatenate([jnp.stack([moves.origin.labels, moves.next_labels]), bits], axis=-1)


def both_sides(noise: Float[Array, "batch twice"]) -> Float[Array, "2 batch once"]:
    return jnp.stack(jnp.split(noise, 2, axis=-1))


def imitation_cost(controller: Controller, code: Code, advice: Array) -> Float[Array, " batch"]:
    """-log pi(the teacher's action | code), for discrete actions."""
    blueprint = controller.blueprint
    log_policy = jax.nn.log_softmax(controller.preferences(blueprint.visible(code)))
    return -(blueprint.choice_of(advice) * log_policy).sum(axis=-1)


def action_logits(model: Model, code: Code, origin: Paths) -> Float[Array, "2 batch choice"]:
    """The action encoder's logits, for the teacher's action and for the executed one."""
    inputs = [jnp.concatenate([2 * code - 1, x], axis=-1) for x in (origin.advice, origin.action)]
    return model["action_encoder"](jnp.stack(inputs))


def decayed(start: float, rate: float, time: Array) -> Float[Array, ""]:
    """start (1 - rate)^time, in a form that float32 keeps for tiny rates."""
    return start * jnp.exp(time * np.log1p(-min(rate, 1 - 1e-9)))
