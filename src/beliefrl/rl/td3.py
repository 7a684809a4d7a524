"""Twin delayed deep deterministic policy gradients (Fujimoto et al., 2018)."""

from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from beliefrl.core.method import Metrics
from beliefrl.nets.deterministic import Action, Actor, Critic
from beliefrl.nets.layers import Module, parameter
from beliefrl.nets.sequences import MakeMemory
from beliefrl.nets.values import LayersConfig
from beliefrl.nets.window_encoder import EncodedWindow, WindowEncoder
from beliefrl.rl.algorithm import Algorithm, Batch, Stage, polyak
from beliefrl.rl.optimiser import Adam, AdamState, adam_state, adam_step, annealed
from beliefrl.settings.values import Common, Count, Fraction, NonNegative, Positive, Range

_BOUND, _SATURATED = 1 - 1e-6, 2.5


@dataclass(frozen=True, kw_only=True)
class StepConfig:
    learning_rate: Common[Positive] = 1e-3
    """Adam's step size at the start."""
    final_rate: Fraction = 0.1
    """The step size falls linearly to this fraction of its start; 1 keeps it constant."""
    discount: Common[Fraction] = 0.99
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
class TD3Config:
    noise: NonNegative = 0.1
    """Standard deviation of the noise on a target's action."""
    noise_clip: NonNegative = 0.5
    """The most that this noise may be."""
    delay: Count = 2
    """Updates of the critics for each one of the actor and the targets."""


class TD3State(Module):
    stored_as: ClassVar = {
        "encoder": "senses",
        "target_actor": "slow_actor",
        "target_critic": "slow_critic",
    }
    encoder: WindowEncoder
    actor: Actor
    critic: Critic
    target_actor: Actor | None
    target_critic: Critic
    actor_adam: AdamState
    critic_adam: AdamState
    """For the critic and the encoder's convolutions."""


class Proximal(NamedTuple):
    """In adaptation, each loss becomes mean_i(weight_i L_i) + pull |theta - anchor|^2."""

    weights: Float[Array, " batch"]
    pull: Float[Array, ""]
    anchor: TD3State


@dataclass(frozen=True)
class TD3(Algorithm):
    """A deterministic actor and twin critics, for bounded continuous actions. It learns from
    windows of steps, whose encoder the critic trains."""

    td: StepConfig
    layers: LayersConfig
    config: Any
    actions: int
    memory: MakeMemory = field(compare=False)

    def init(self, rng: np.random.Generator, inputs: WindowEncoder) -> TD3State:
        actor = Actor(rng, inputs, self.memory, self.layers)
        critic = Critic(rng, inputs, self.memory, self.layers)
        target_actor, target_critic = jax.tree.map(parameter, (actor, critic))
        adams = fresh_moments(inputs, actor, critic)
        return TD3State(inputs, actor, critic, target_actor, target_critic, *adams)

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "*shape action"]:
        return jax.random.normal(key, (*shape, self.actions))

    def act(self, actor: Actor, x: EncodedWindow, noise: Array, now: Stage) -> Array:
        scale: Any = now.noise
        if (inputs := actor.context.config).inertia:
            scale = scale * (1 - inputs.kept_share(self.actions))
        # An untrained actor gives about 0, so uniform noise then gives uniform actions.
        uniform = jax.lax.erf(noise * 0.5**0.5)
        noise = jnp.where(jnp.greater(now.uniform, 0), uniform, noise * scale)
        return jnp.clip(actor(x)[0] + noise, -1, 1)

    def update(
        self, state: TD3State, batches: Batch, key: PRNGKeyArray, now: Stage
    ) -> tuple[TD3State, Metrics]:
        def step(state: TD3State, drawn: Any) -> tuple[TD3State, Metrics]:
            return self.step(state, drawn[0], drawn[1], now)

        drawn = (batches, jax.random.split(key, len(batches.reward)))
        if len(batches.reward) == 1:
            return step(state, jax.tree.map(lambda leaf: leaf[0], drawn))
        state, metrics = jax.lax.scan(step, state, drawn)
        return state, jax.tree.map(jnp.mean, metrics)

    def step(
        self, state: TD3State, batch: Batch, key: PRNGKeyArray, now: Stage
    ) -> tuple[TD3State, Metrics]:
        """Improve the critics; and on every few steps, the actor and the targets."""
        keys = jax.random.split(key, 3)
        target = self.target(state, batch, keys[0], now)
        state, seen, metrics = self.improve_critic(state, batch, target, keys[1], now)

        def delayed(state: TD3State) -> TD3State:
            return self.move_targets(self.improve_actor(state, seen, keys[2], now))

        due = state.critic_adam.count % self.config.delay == 0
        return jax.lax.cond(due, delayed, lambda state: state, state), metrics

    def next_action(
        self, state: TD3State, seen: EncodedWindow, noise: Action, now: Stage
    ) -> Action:
        """Target policy smoothing."""
        assert state.target_actor is not None
        return perturbed(
            state.target_actor(seen), self.config.noise * noise, self.config.noise_clip
        )

    def actor_value(
        self, critic: Critic, seen: EncodedWindow, mean: Action, noise: Action, now: Stage
    ) -> Float[Array, " batch"]:
        """The value that the actor maximises."""
        return critic(seen, mean)[0]

    def target(
        self, state: TD3State, batch: Batch, key: PRNGKeyArray, now: Stage
    ) -> Float[Array, " batch"]:
        """y = sum_{i<n} gamma^i r_{t+i} + gamma^n min_k Q'_k(o_{t+n}, a')"""
        (shift_key, noise_key), reward = jax.random.split(key), batch.reward
        seen = state.encoder(batch.next_inputs, shift_key)
        action = self.next_action(state, seen, self.noise(noise_key, reward.shape), now)
        if self.td.normalise_rewards:
            moments = state.encoder.normaliser.reward_moments
            reward /= jnp.hypot(moments.mean[0], moments.std[0]) * state.encoder.layout.repeat
        return reward + batch.discount * state.target_critic(seen, action).min(axis=0)

    def improve_critic(
        self,
        state: TD3State,
        batch: Batch,
        target: Float[Array, " batch"],
        key: PRNGKeyArray,
        now: Stage,
    ) -> tuple[TD3State, EncodedWindow, Metrics]:
        """One step on the TD error. Also returns the batch as encoded before that step."""

        def loss(parts: Any) -> tuple[Array, Any]:
            seen = state.encoder.replace(convolutions=parts[1])(batch.inputs, key)
            twins = parts[0](seen, batch.action)
            errors = ((twins - target[None]) ** 2).sum(axis=0)
            metrics = {"loss/value": errors.mean(), "policy/value": twins.mean()}
            return _total(errors, now.proximal, parts[0], "critic"), (seen, metrics)

        parts = (state.critic, state.encoder.convolutions)
        gradient, (seen, metrics) = jax.grad(loss, has_aux=True)(parts)
        (critic, convolutions), adam = adam_step(
            self._adam(now), parts, gradient, state.critic_adam
        )
        encoder = state.encoder.replace(convolutions=convolutions)
        return state.replace(encoder=encoder, critic=critic, critic_adam=adam), seen, metrics

    def improve_actor(
        self, state: TD3State, seen: EncodedWindow, key: PRNGKeyArray, now: Stage
    ) -> TD3State:
        def loss(actor: Actor) -> Array:
            output = actor.unsquashed(seen)
            noise = self.noise(key, output.shape[:1])
            terms = -self.actor_value(state.critic, seen, actor.squashed(output, seen), noise, now)
            if self.td.saturation:
                excess = jnp.maximum(jnp.abs(output) - _SATURATED, 0)
                terms += self.td.saturation * (excess**2).sum(axis=-1)
            return _total(terms, now.proximal, actor, "actor")

        gradient = jax.grad(loss)(state.actor)
        trunk = jax.tree.map(lambda leaf: leaf * now.trunk_learns, gradient.context.trunk)
        gradient = gradient.replace(context=gradient.context.replace(trunk=trunk))
        actor, adam = adam_step(self._adam(now), state.actor, gradient, state.actor_adam)
        return state.replace(actor=actor, actor_adam=adam)

    def move_targets(self, state: TD3State) -> TD3State:
        trained = (state.target_actor and state.actor, state.critic)
        actor, critic = polyak(
            (state.target_actor, state.target_critic), trained, self.td.target_rate
        )
        return state.replace(target_actor=actor, target_critic=critic)

    def _adam(self, now: Stage) -> Adam:
        return Adam(annealed(self.td.learning_rate, self.td.final_rate, now.progress))


def fresh_moments(encoder: WindowEncoder, actor: Actor, critic: Critic) -> list[AdamState]:
    return [adam_state(parts, flat=False) for parts in (actor, (critic, encoder.convolutions))]


def perturbed(mean: Action, noise: Action, most: float) -> Action:
    """`mean` plus clipped noise, clipped to the bounds with a straight-through gradient."""
    action = mean + jnp.clip(noise, -most, most)
    return action + stop_gradient(jnp.clip(action, -_BOUND, _BOUND) - action)


def _total(
    terms: Float[Array, " batch"], proximal: Proximal | None, network: PyTree, name: str
) -> Float[Array, ""]:
    if proximal is None:
        return terms.mean()
    squares = jax.tree.map(
        lambda a, b: ((a - b) ** 2).sum(), network, getattr(proximal.anchor, name)
    )
    return (proximal.weights * terms).mean() + proximal.pull * sum(jax.tree.leaves(squares))
