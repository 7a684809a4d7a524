"""What DQN, SAC and TD3 share: their interface, and their Bellman targets."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from beliefrl.core.method import Metrics
from beliefrl.nets.layers import parameter
from beliefrl.nets.values import LayersConfig
from beliefrl.rl.optimiser import (
    Adam,
    AdamState,
    Params,
    Tracked,
    adam_state,
    annealed,
    descend_tracking,
)
from beliefrl.settings.values import Common, Count, Fraction, NonNegative, Positive

Values = Float[Array, "*batch choice"]


class Batch(NamedTuple):
    """Transitions. An input is a vector for DQN and SAC, and a window of steps for TD3."""

    inputs: PyTree
    action: Float[Array, "*batch action"]
    reward: Float[Array, "*batch"]
    next_inputs: PyTree
    discount: Float[Array, "*batch"]
    """Zero where nothing follows."""
    masks: tuple[Array, Array] | None = None
    """The action masks of the two states."""


class Stage(NamedTuple):
    """The current values of the schedules."""

    progress: ArrayLike
    """From 0 to 1. It sets the learning rate, and DQN's epsilon."""
    noise: ArrayLike = 0.0
    """Standard deviation of the noise on a deterministic actor's actions."""
    uniform: ArrayLike = 0.0
    """1 while that noise is uniform over all actions."""
    trunk_learns: ArrayLike = 1.0
    """0 keeps the actor's layer over image features as it is."""
    proximal: Any = None
    """TD3's `Proximal`, while it adapts to a new task."""


class Algorithm(Protocol):
    """An off-policy algorithm. Its state holds its networks, their targets and Adam's moments."""

    def init(self, rng: np.random.Generator, inputs: Any) -> PyTree:
        """`inputs` is the width of a vector, or the encoder of a window."""

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "*shape noise"]: ...

    def act(self, actor: Any, x: Any, noise: Array, now: Stage) -> Float[Array, " action"]: ...

    def update(
        self, state: Any, batches: Batch, key: PRNGKeyArray, now: Stage
    ) -> tuple[PyTree, Metrics]:
        """One gradient step for each entry along the first axis of `batches`."""


def polyak(target: PyTree, trained: PyTree, rate: float) -> PyTree:
    """Target networks, moved this share of the way to the trained ones."""
    return jax.tree.map(lambda old, new: old + rate * (new - old), target, trained)


@dataclass(frozen=True, kw_only=True)
class TDConfig:
    learning_rate: Common[Positive] = 1e-3
    """Adam's step size at the start."""
    final_rate: Fraction = 0.0
    """The step size falls linearly to this fraction of its start; 1 keeps it constant."""
    discount: Common[Fraction] = 0.95
    """Gamma."""
    target_rate: Fraction = 0.02
    """How far the target networks move towards the trained ones after each step."""
    updates: Count = 64
    """Gradient steps in each iteration."""
    batch_steps: Count = 256
    """Transitions in each step."""
    max_grad_norm: Positive | None = 10.0
    """Gradient-norm clipping threshold; none turns it off."""
    normalise_rewards: bool = True
    """Divide rewards by their running spread."""
    conservative: NonNegative = 0.0
    """Weight on the CQL penalty, which lowers the values of actions that the data lacks. For
    narrow logs, start at 1."""


class TDState(NamedTuple):
    networks: Params
    """The one that acts is named "policy"."""
    targets: Params
    adam: AdamState


@dataclass(frozen=True)
class OneLossAlgorithm(Algorithm):
    """What DQN and SAC share: all networks descend one loss, and their targets follow each step."""

    td: TDConfig
    layers: LayersConfig

    @abstractmethod
    def networks(self, rng: np.random.Generator, inputs: int) -> Params: ...

    @abstractmethod
    def loss(
        self, networks: Params, targets: Params, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]: ...

    def init(self, rng: np.random.Generator, inputs: int, **given: Any) -> TDState:
        networks = self.networks(rng, inputs) | given
        return TDState(networks, jax.tree.map(parameter, networks), adam_state(networks))

    def update(
        self, state: TDState, batches: Batch, key: PRNGKeyArray, now: Stage
    ) -> tuple[TDState, Metrics]:
        td, keys = self.td, jax.random.split(key, len(batches.reward))
        networks, adam, metrics, targets, _ = descend_tracking(
            lambda networks, drawn, targets: (*self.loss(networks, targets, *drawn), None),
            state.networks,
            state.adam,
            (batches, keys),
            Adam(annealed(td.learning_rate, td.final_rate, now.progress), td.max_grad_norm),
            Tracked(state.targets, lambda targets, new, _: polyak(targets, new, td.target_rate)),
        )
        return TDState(networks, targets, adam), metrics


def value_of(values: Values, choice: Int[Array, "*batch"]) -> Float[Array, "*batch"]:
    return (values * jax.nn.one_hot(choice, values.shape[-1])).sum(axis=-1)


def greedy_value(judged: Values, choosing: Values) -> Float[Array, "*batch"]:
    """judged[argmax choosing]: the maximum if they are the same (van Hasselt et al., 2016)."""
    return value_of(judged, choosing.argmax(axis=-1))


def soft_value(
    twins: Float[Array, "2 *batch"], log_prob: Float[Array, "*batch"], temperature: Float[Array, ""]
) -> Float[Array, "*batch"]:
    """min_i Q_i(s, a) - alpha log pi(a | s), for a ~ pi (Haarnoja et al., 2018)."""
    return jnp.minimum(twins[0], twins[1]) - temperature * log_prob


def conservative_gap(
    values: Float[Array, "*batch sample"],
    log_weights: Float[Array, "*batch sample"],
    logged: Float[Array, "*batch"],
) -> Float[Array, "*batch"]:
    """log sum_a w_a exp Q(s, a) - Q(s, logged action)  (CQL; Kumar et al., 2020).

    Discrete actions have w = 1. For n continuous ones drawn from a density p, w = 1 / (n p(a)).
    """
    return jax.nn.logsumexp(values + log_weights, axis=-1) - logged
