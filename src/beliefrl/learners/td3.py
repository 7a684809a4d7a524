"""Deterministic policy gradients with twin critics, in the styles of TD3 and of DrQ-v2."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.lax import stop_gradient
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from beliefrl.data.replay import Steps
from beliefrl.learners.descent import AdamState, Metrics
from beliefrl.nets.layers import parameter
from beliefrl.nets.readers import Action, Actor, Critic
from beliefrl.nets.senses import Seen, Senses
from beliefrl.settings.values import Count, Fraction, NonNegative, Positive, Range

_BOUND, _SATURATED = 1 - 1e-6, 2.5
Twins = Float[Array, "2 batch"]


@dataclass(frozen=True, kw_only=True)
class StepConfig:
    learning_rate: Positive = 1e-3
    """Adam's step size at the start."""
    final_rate: Fraction = 0.1
    """The step size falls linearly to this fraction of its start; 1 keeps it constant."""
    discount: Fraction = 0.99
    """Gamma, for each decision."""
    target_rate: Fraction = 0.01
    """How far the target networks move towards the trained ones each time."""
    steps: Annotated[int, Range(1, 256)] = 3
    """Decisions whose rewards a target sums before it bootstraps."""
    batch_steps: Count = 128
    """Transitions in each update."""
    frames_per_update: Positive = 4.0
    """Frames collected for each update."""
    normalise_rewards: bool = True
    """Divide rewards by their running root mean square."""
    saturation: NonNegative = 0.0
    """Weight on the square of how far the actor's output is beyond 2.5, before its tanh. Far out,
    no other gradient reaches it, and it stays on a bound for good."""


@dataclass(frozen=True, kw_only=True)
class TD3:
    """Fujimoto et al., 2018."""

    noise: NonNegative = 0.1
    """Standard deviation of the noise on a target's action."""
    noise_clip: NonNegative = 0.5
    """The most that this noise may be."""
    delay: Count = 2
    """Updates of the critics for each one of the actor and the targets."""

    has_target_actor: ClassVar[bool] = True

    def next_action(self, mean: Action, normal: Action, exploration: ArrayLike) -> Action:
        return perturbed(mean, self.noise * normal, self.noise_clip)

    def own_action(self, mean: Action, normal: Action, exploration: ArrayLike) -> Action:
        return mean

    def judged(self, twins: Twins) -> Float[Array, " batch"]:
        return twins[0]


@dataclass(frozen=True, kw_only=True)
class DrQ:
    """Yarats et al., 2022. Both losses use the noise of exploration."""

    noise_clip: NonNegative = 0.3
    """The most that the noise on an action may be in an update."""

    has_target_actor: ClassVar[bool] = False
    delay: ClassVar[int] = 1

    def next_action(self, mean: Action, normal: Action, exploration: ArrayLike) -> Action:
        return perturbed(mean, normal * exploration, self.noise_clip)

    own_action = next_action

    def judged(self, twins: Twins) -> Float[Array, " batch"]:
        return twins.min(axis=0)


def perturbed(mean: Action, noise: Action, most: float) -> Action:
    """Within the bounds, but with the gradient that it would have without them."""
    action = mean + jnp.clip(noise, -most, most)
    return action + stop_gradient(jnp.clip(action, -_BOUND, _BOUND) - action)


class Networks(NamedTuple):
    senses: Senses
    actor: Actor
    critic: Critic
    slow_actor: Actor | None
    slow_critic: Critic
    actor_adam: AdamState
    critic_adam: AdamState
    """For the critic and the encoder."""


class Emphasis(NamedTuple):
    """What adaptation adds to both losses: L = mean_i(weight_i L_i) + pull |theta - anchor|^2."""

    weights: Float[Array, " batch"]
    pull: Float[Array, ""]
    actor: Actor
    critic: Critic


class Pace(NamedTuple):
    rate: ArrayLike
    exploration: ArrayLike
    sight: ArrayLike = 1.0
    """0 holds the actor's trunk still."""


def fresh_optimisers(senses: Senses, actor: Actor, critic: Critic) -> tuple[AdamState, AdamState]:
    def zeros(tree: PyTree) -> AdamState:
        moments = (jax.tree.map(lambda x: parameter(np.zeros(x.shape)), tree) for _ in range(2))
        return AdamState(jax.device_put(np.int32(0)), *moments)

    return zeros(actor), zeros((critic, senses.encoder))


@dataclass(frozen=True)
class Updater:
    config: StepConfig
    style: TD3 | DrQ

    def __call__(
        self,
        nets: Networks,
        batch: Steps,
        key: PRNGKeyArray,
        pace: Pace,
        emphasis: Emphasis | None = None,
    ) -> tuple[Networks, Metrics]:
        keys = jax.random.split(key, 3)
        target = self.target(nets, batch, keys[0], pace)
        nets, seen, metrics = self.improve_critic(nets, batch, target, keys[1], pace, emphasis)

        def improved() -> Any:
            moved = self.improve_actor(nets, seen, keys[2], pace, emphasis)
            slow = optax.incremental_update(
                (moved.slow_actor and moved.actor, moved.critic),
                (moved.slow_actor, moved.slow_critic),
                self.config.target_rate,
            )
            return moved.actor, moved.actor_adam, *slow

        names = ("actor", "actor_adam", "slow_actor", "slow_critic")
        if self.style.delay == 1:
            changed = improved()
        else:
            due = nets.critic_adam.count % self.style.delay == 0
            changed = jax.lax.cond(due, improved, lambda: tuple(getattr(nets, x) for x in names))
        return nets._replace(**dict(zip(names, changed, strict=True))), metrics

    def target(
        self, nets: Networks, batch: Steps, key: PRNGKeyArray, pace: Pace
    ) -> Float[Array, " batch"]:
        """y = sum_{i<n} gamma^i r_{t+i} + gamma^n min_k Q'_k(o_{t+n}, a')"""
        shift_key, noise_key = jax.random.split(key)
        seen = nets.senses(batch.following, shift_key)
        mean = (nets.slow_actor or nets.actor)(seen)
        normal = jax.random.normal(noise_key, mean.shape)
        twins = nets.slow_critic(seen, self.style.next_action(mean, normal, pace.exploration))
        reward = batch.reward
        if self.config.normalise_rewards:
            moments = nets.senses.features.reward_moments
            reward /= jnp.hypot(moments.mean[0], moments.std[0]) * nets.senses.layout.repeat
        return reward + batch.discount * twins.min(axis=0)

    def improve_critic(
        self,
        nets: Networks,
        batch: Steps,
        target: Float[Array, " batch"],
        key: PRNGKeyArray,
        pace: Pace,
        emphasis: Emphasis | None,
    ) -> tuple[Networks, Seen, Metrics]:
        """Also returns what was seen before the step."""

        def loss(parts: Any) -> tuple[Array, Any]:
            critic, encoder = parts
            seen = _with_encoder(nets.senses, encoder)(batch.now, key)
            twins = critic(seen, batch.now.action[:, -1])
            errors = ((twins - target[None]) ** 2).sum(axis=0)
            metrics = {"loss/value": errors.mean(), "policy/value": twins.mean()}
            return _total(errors, emphasis, critic, "critic"), (seen, metrics)

        parts = (nets.critic, nets.senses.encoder)
        gradient, (seen, metrics) = jax.grad(loss, has_aux=True)(parts)
        (critic, encoder), adam = _descended(parts, gradient, nets.critic_adam, pace.rate)
        senses = _with_encoder(nets.senses, encoder)
        return nets._replace(senses=senses, critic=critic, critic_adam=adam), seen, metrics

    def improve_actor(
        self, nets: Networks, seen: Seen, key: PRNGKeyArray, pace: Pace, emphasis: Emphasis | None
    ) -> Networks:
        def loss(actor: Actor) -> Array:
            output = actor.unsquashed(seen)
            mean = jnp.tanh(output)
            normal = jax.random.normal(key, mean.shape)
            twins = nets.critic(seen, self.style.own_action(mean, normal, pace.exploration))
            terms = -self.style.judged(twins)
            if self.config.saturation:
                excess = jnp.maximum(jnp.abs(output) - _SATURATED, 0)
                terms += self.config.saturation * (excess**2).sum(axis=-1)
            return _total(terms, emphasis, actor, "actor")

        gradient = jax.grad(loss)(nets.actor)
        if gradient.reader.trunk is not None:
            held = jax.tree.map(lambda leaf: leaf * pace.sight, gradient.reader.trunk)
            gradient = eqx.tree_at(lambda actor: actor.reader.trunk, gradient, held)
        actor, adam = _descended(nets.actor, gradient, nets.actor_adam, pace.rate)
        return nets._replace(actor=actor, actor_adam=adam)


def _total(
    terms: Float[Array, " batch"], emphasis: Emphasis | None, network: PyTree, name: str
) -> Float[Array, ""]:
    if emphasis is None:
        return terms.mean()
    squares = jax.tree.map(lambda a, b: ((a - b) ** 2).sum(), network, getattr(emphasis, name))
    return (emphasis.weights * terms).mean() + emphasis.pull * sum(jax.tree.leaves(squares))


def _descended(parts: Any, gradient: Any, adam: AdamState, rate: ArrayLike) -> tuple[Any, Any]:
    direction, adam = optax.scale_by_adam().update(gradient, adam)
    return jax.tree.map(lambda value, step: value - rate * step, parts, direction), adam


def _with_encoder(senses: Senses, encoder: Any) -> Senses:
    return senses if encoder is None else eqx.tree_at(lambda x: x.encoder, senses, encoder)
