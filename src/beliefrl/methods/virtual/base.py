"""What SDVT's and LDM's virtual trials share: how many there are, and how rewards are decoded."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from beliefrl.data.acting import Imagination
from beliefrl.data.trials import Transition, Trials
from beliefrl.methods.context import ContextPolicy, Memory
from beliefrl.methods.parts import ContextParts
from beliefrl.nets.decoders import dropout_mask
from beliefrl.nets.layers import parameter
from beliefrl.settings.values import Fraction

Latents = Float[Array, "trial latent"]
Flags = Bool[Array, " trial"]


@dataclass(frozen=True, kw_only=True)
class VirtualConfig(ABC):
    """A subclass says how imagined tasks are made."""

    start_ratio: Fraction = 0.0
    """The share of trials that are virtual at the start."""
    final_ratio: Fraction = 0.3
    """That share at the end; it moves linearly in between."""
    dropout: bool = True
    """Keep decoder.dropout on while imagining."""

    @property
    def active(self) -> bool:
        return max(self.start_ratio, self.final_ratio) > 0

    def ratio(self, progress: Float[Array, ""]) -> Float[Array, ""]:
        return self.start_ratio + (self.final_ratio - self.start_ratio) * progress

    def check(self, parts: ContextParts) -> None:  # noqa: B027
        """Refuse what does not fit the other parts."""

    def material(self, policy: ContextPolicy, trials: int) -> PyTree:
        """What imagined tasks are made from, before any batch of so many trials."""
        return None

    def gathered(
        self, material: PyTree, policy: ContextPolicy, trials: Trials, key: PRNGKeyArray
    ) -> PyTree:
        """The same after `trials`, whose extras hold the policy's memory."""
        return material

    @abstractmethod
    def choose(self, key: PRNGKeyArray, count: int, ratio: Array) -> Flags:
        """Which trials of a batch are virtual."""

    @abstractmethod
    def invent(
        self, key: PRNGKeyArray, policy: ContextPolicy, material: PyTree, virtual: Flags
    ) -> PyTree:
        """An imagined task for each trial."""

    @abstractmethod
    def latents(
        self, policy: ContextPolicy, memory: Memory, tasks: PyTree, noise: Array
    ) -> Latents:
        """What each trial's next reward is decoded from."""


class StepNoise(NamedTuple):
    latent: Float[Array, "*time trial latent"]
    dropout: Float[Array, "*time trial embedding"] | None


class VirtualTrials(Imagination):
    ratio: Float[Array, ""]
    seen_range: Float[Array, "2"]
    """Of real rewards, for a family that declares none."""
    material: PyTree
    config: VirtualConfig = eqx.field(static=True)

    @staticmethod
    def create(config: VirtualConfig, policy: ContextPolicy, trials: int) -> "VirtualTrials":
        """None of the first trials is virtual: there is nothing to imagine them from yet."""
        nothing_seen = parameter(np.array([np.inf, -np.inf]))
        return VirtualTrials(
            parameter(np.zeros(())), nothing_seen, config.material(policy, trials), config
        )

    def after(
        self, policy: ContextPolicy, trials: Trials, ratio: Array, key: PRNGKeyArray
    ) -> "VirtualTrials":
        reward, (low, high) = trials.steps.reward, self.seen_range
        seen = [reward.min(initial=low, where=trials.valid)]
        seen += [reward.max(initial=high, where=trials.valid)]
        material = self.config.gathered(self.material, policy, trials, key)
        return VirtualTrials(ratio, jnp.stack(seen), material, self.config)

    def draw(self, policy: Any, key: PRNGKeyArray, count: int, steps: int) -> tuple[Any, StepNoise]:
        keys, shape = jax.random.split(key, 4), (steps, count)
        virtual = self.config.choose(keys[0], count, self.ratio)
        tasks = self.config.invent(keys[1], policy, self.material, virtual)
        decoders, mask = policy.decoders, None
        if self.config.dropout and decoders.dropout:
            size = decoders.reward.network.embedding.size
            mask = dropout_mask(keys[2], decoders.dropout, (*shape, size))
        noise = jax.random.normal(keys[3], (*shape, policy.encoder.latent_size))
        return (virtual, tasks), StepNoise(noise, mask)

    def rewards(
        self, policy: Any, memory: Memory, steps: Transition, drawn: tuple[Any, StepNoise]
    ) -> tuple[Float[Array, " trial"], Flags]:
        (virtual, tasks), noise = drawn
        latents = self.config.latents(policy, memory, tasks, noise.latent)
        alone = jax.tree.map(lambda leaf: leaf[:, None], (latents, steps, noise.dropout))
        return jax.vmap(self.decode, (None, 0, 0, 0))(policy, *alone)[:, 0, 0], virtual

    def decode(
        self, policy: Any, latents: Latents, steps: Transition, mask: Array | None = None
    ) -> Float[Array, "trial step"]:
        decoded = policy.decoders.expected_reward(latents, steps, policy.features, mask)
        return jnp.clip(decoded, *(policy.spec.reward_range or self.seen_range))


def real_trials(trials: Trials) -> Flags:
    return ~trials.info.get("virtual", jnp.zeros_like(trials.valid))[:, 0]


def as_felt(trials: Trials) -> Trials:
    """With the rewards that the policy's memory saw."""
    reward = trials.info.get("imagined", trials.steps.reward)
    return trials._replace(steps=trials.steps._replace(reward=reward))


def random_subsets(key: PRNGKeyArray, allowed: Bool[Array, "*batch n"], size: Any) -> Array:
    """True at `size` of the allowed places along the last axis, or at all if there are fewer."""
    scores = jnp.where(allowed, jax.random.uniform(key, allowed.shape), 2)
    return allowed & (scores.argsort(axis=-1).argsort(axis=-1) < size)


def flat_dirichlet(key: PRNGKeyArray, chosen: Bool[Array, "*batch n"]) -> Float[Array, "*batch n"]:
    """Dirichlet(1, ..., 1) on the chosen places, and exactly zero elsewhere."""
    weights = jnp.where(chosen, jax.random.exponential(key, chosen.shape) + 1e-12, 0)
    return weights / weights.sum(axis=-1, keepdims=True)
