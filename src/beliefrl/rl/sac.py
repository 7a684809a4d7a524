"""Soft actor-critic (Haarnoja et al., 2018)."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.core.method import Metrics
from beliefrl.nets.distributions import TanhGaussian
from beliefrl.nets.layers import parameter
from beliefrl.nets.values import SquashedActor, TwinCritic
from beliefrl.rl.algorithm import Batch, OneLossAlgorithm, Stage, conservative_gap, soft_value
from beliefrl.rl.optimiser import Params
from beliefrl.settings.values import Positive

_PENALISED_ACTIONS = 2


@dataclass(frozen=True, kw_only=True)
class SACConfig:
    temperature: Positive = 0.1
    """Alpha, the weight on entropy, at the start."""
    target_entropy: float | None = -1.0
    """The entropy for each action dimension that alpha is tuned to give; none keeps alpha fixed."""


@dataclass(frozen=True)
class SAC(OneLossAlgorithm):
    """A stochastic actor, twin critics and a tuned entropy bonus, for bounded actions."""

    config: SACConfig
    size: int

    def networks(self, rng: np.random.Generator, inputs: int) -> Params:
        return {
            "policy": SquashedActor(rng, self.layers, inputs, self.size),
            "critic": TwinCritic(rng, self.layers, inputs, self.size),
            "temperature": parameter(np.log(self.config.temperature)),
        }

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "*shape action"]:
        return jax.random.normal(key, (*shape, self.size))

    def act(self, actor: SquashedActor, x: Array, noise: Array, now: Stage) -> Array:
        return actor(x).sample(noise)

    def loss(
        self, networks: Params, targets: Params, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """One sum, in which each term reaches only its own part."""
        actor, critic, fixed = networks["policy"], networks["critic"], stop_gradient(networks)
        temperature = jnp.exp(fixed["temperature"])
        noise, next_noise = self.noise(key, (2, len(batch.reward)))
        following = fixed["policy"](batch.next_inputs)
        target = batch.reward + batch.discount * soft_value(
            targets["critic"](batch.next_inputs, following.sample(next_noise)),
            following.log_prob_of_sample(next_noise),
            temperature,
        )
        # Only the critic's loss may train a memory behind the inputs.
        seen = stop_gradient(batch.inputs)
        values, policy = critic(batch.inputs, batch.action), actor(seen)
        log_prob = policy.log_prob_of_sample(noise)
        chosen = fixed["critic"](seen, policy.sample(noise))
        metrics = {
            "loss/value": ((values - target[None]) ** 2).mean(),
            "loss/policy": -soft_value(chosen, log_prob, temperature).mean(),
            "policy/entropy": -log_prob.mean(),
            "policy/temperature": temperature,
        }
        total = metrics["loss/value"] + metrics["loss/policy"]
        if self.config.target_entropy is not None:
            excess = metrics["policy/entropy"] - self.config.target_entropy * self.size
            total += networks["temperature"] * stop_gradient(excess)
        if self.td.conservative:
            gap = self._gap(
                critic, stop_gradient(policy), batch, values, jax.random.fold_in(key, 1)
            )
            total, metrics["loss/conservative"] = total + self.td.conservative * gap, gap
        return total, metrics

    def _gap(
        self,
        critic: TwinCritic,
        policy: TanhGaussian,
        batch: Batch,
        logged: Array,
        key: PRNGKeyArray,
    ) -> Float[Array, ""]:
        """The CQL penalty, estimated from uniform actions and the policy's own, in equal parts."""
        shape = (_PENALISED_ACTIONS, *batch.action.shape)
        noise = jax.random.normal(key, (2, *shape))
        uniform = jax.lax.erf(noise[0] / math.sqrt(2))
        policy = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, shape), policy)
        actions = jnp.concatenate([uniform, policy.sample(noise[1])])
        even = jnp.full(shape[:-1], -self.size * math.log(2))
        log_weights = -jnp.concatenate([even, policy.log_prob_of_sample(noise[1])])
        inputs = jnp.broadcast_to(batch.inputs, (len(actions), *batch.inputs.shape))
        values = critic(inputs, actions).swapaxes(1, 2)
        log_weights = log_weights.T[None] - math.log(len(actions))
        return conservative_gap(values, log_weights, logged).mean()
