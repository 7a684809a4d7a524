"""What DQN and SAC share: their settings, their batches and their steps."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from beliefrl.data.buffer import uniform_places
from beliefrl.learners.descent import AdamState, Metrics, descend_with_target
from beliefrl.nets.values import ValuePolicyConfig
from beliefrl.settings.values import Count, Fraction, NonNegative, Positive

Networks = dict[str, Any]
"""Named parts. The one that acts is "policy"."""


@dataclass(frozen=True, kw_only=True)
class TDConfig:
    learning_rate: Positive = 1e-3
    """Adam's step size at the start."""
    final_rate: Fraction = 0.0
    """The step size falls linearly to this fraction of its start; 1 keeps it constant."""
    discount: Fraction = 0.95
    """Gamma."""
    target_rate: Fraction = 0.02
    """How far the target networks move towards the trained ones after each step."""
    updates: Count = 64
    """Steps in each iteration."""
    batch_steps: Count = 256
    """Transitions in each step."""
    max_grad_norm: Positive | None = 10.0
    """Longer gradients are shortened to this; none leaves them."""
    normalise_rewards: bool = True
    """Divide rewards by their running spread."""
    conservative: NonNegative = 0.0
    """Weight on the CQL penalty, which lowers the values of actions that the data lacks. For
    narrow logs, start at 1."""


class Batch(NamedTuple):
    inputs: Float[Array, "*batch inputs"]
    action: Float[Array, "*batch action"]
    reward: Float[Array, "*batch"]
    next_inputs: Float[Array, "*batch inputs"]
    discount: Float[Array, "*batch"]
    """Zero where nothing follows."""


class Algorithm(Protocol):
    def init(
        self, rng: np.random.Generator, config: ValuePolicyConfig, inputs: int
    ) -> Networks: ...

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "*shape noise"]: ...

    def act(self, network: Any, x: Array, noise: Array, progress: Array) -> Float[Array, " action"]:
        """`progress` runs from 0 to 1 over the run."""

    def loss(
        self, networks: Networks, targets: Networks, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]: ...


class TDState(NamedTuple):
    networks: Networks
    targets: Networks
    adam: AdamState


def improve(
    config: TDConfig,
    algorithm: Algorithm,
    state: TDState,
    transitions: Batch,
    valid: Bool[Array, " row"],
    progress: Float[Array, ""],
    key: PRNGKeyArray,
) -> tuple[TDState, Metrics]:
    """All the steps of an iteration, on batches drawn from the valid `transitions`."""
    row_key, loss_key = jax.random.split(key)
    (places,) = jnp.nonzero(valid, size=len(valid))
    rows = places[uniform_places(row_key, (config.updates, config.batch_steps), valid.sum())]

    def loss(networks: Networks, targets: Networks, drawn: Any) -> tuple[Array, Metrics]:
        batch = jax.tree.map(lambda leaf: leaf[drawn[0]], transitions)
        return algorithm.loss(networks, targets, batch, drawn[1])

    *learned, metrics = descend_with_target(
        loss,
        *state,
        (rows, jax.random.split(loss_key, config.updates)),
        config.learning_rate * (1 - progress * (1 - config.final_rate)),
        config.max_grad_norm,
        config.target_rate,
    )
    return TDState(*learned), metrics
