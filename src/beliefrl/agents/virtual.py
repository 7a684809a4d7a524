"""Virtual trials, for SDVT and LDM: real dynamics, with the rewards of an imagined task."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from beliefrl.agents.config import OnPolicyConfig
from beliefrl.agents.on_policy import OnPolicyLearner, OnPolicyState
from beliefrl.agents.policy import ContextPolicy, Memory
from beliefrl.agents.ppo_policy import PPOPolicy
from beliefrl.core.method import Metrics
from beliefrl.core.policy import Imagination
from beliefrl.core.trials import Transition, Trials, real_trials
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.nets.layers import parameter
from beliefrl.settings.values import Fraction

Latents = Float[Array, "trial latent"]
Flags = Bool[Array, " trial"]


@dataclass(frozen=True, kw_only=True)
class VirtualConfig(ABC):
    """Settings of virtual trials. A subclass defines how imagined tasks are sampled."""

    start_ratio: Fraction = 0.0
    """The share of trials that are virtual at the start."""
    final_ratio: Fraction = 0.3
    """That share at the end; it moves linearly in between."""
    ramp: bool = True
    """If false, the share is virtual.final_ratio throughout."""
    dropout: bool = True
    """Keep decoder.dropout on while imagining."""
    steady: bool = False
    """Draw one latent for the whole virtual trial. Otherwise it follows a history, which pulls it
    back to the tasks of training."""

    @property
    def active(self) -> bool:
        return max(self.start_ratio * self.ramp, self.final_ratio) > 0

    def ratio(self, progress: Float[Array, ""]) -> Float[Array, ""]:
        start = self.start_ratio if self.ramp else self.final_ratio
        return start + (self.final_ratio - start) * progress

    def check(self, parts: Any) -> None:
        if self.active and parts.decoder.reward == "none":
            raise UsageError("Virtual trials need a decoder.reward to imagine rewards with.")
        if self.active and parts.belief.latent == "deterministic":
            raise UsageError("Virtual trials sample the latent. Set belief.latent to stochastic.")

    def sampler_state(self, policy: ContextPolicy, trials: int) -> PyTree:
        """The task sampler's initial state, for batches of this many `trials`."""
        return None

    def gathered(
        self, sampler_state: PyTree, policy: ContextPolicy, trials: Trials, key: PRNGKeyArray
    ) -> PyTree:
        """The sampler's state after `trials`, whose extras hold the policy's memory."""
        return sampler_state

    @abstractmethod
    def choose(self, key: PRNGKeyArray, count: int, ratio: Array) -> Flags:
        """Which trials of a batch are virtual."""

    @abstractmethod
    def invent(
        self, key: PRNGKeyArray, policy: ContextPolicy, sampler_state: PyTree, virtual: Flags
    ) -> PyTree:
        """An imagined task for each trial."""

    @abstractmethod
    def latents(
        self, policy: ContextPolicy, memory: Memory, tasks: PyTree, noise: Array
    ) -> Latents:
        """The latent from which each trial's next reward is decoded."""


class StepNoise(NamedTuple):
    latent: Float[Array, "*time trial latent"]
    dropout: Float[Array, "*time trial embedding"] | None


class VirtualTrials(Imagination):
    """Gives some trials of a batch the rewards that the decoder expects in a made-up task."""

    stored_as: ClassVar = {"sampler_state": "material"}
    ratio: Float[Array, ""]
    seen_range: Float[Array, "2"]
    """The least and the greatest real reward so far, for a family that declares no range."""
    sampler_state: PyTree
    config: VirtualConfig = eqx.field(static=True)

    @staticmethod
    def create(config: VirtualConfig, policy: ContextPolicy, trials: int) -> "VirtualTrials":
        """None of the first trials is virtual: there is nothing to imagine them from yet."""
        nothing_seen = parameter(np.array([np.inf, -np.inf]))
        return VirtualTrials(
            parameter(np.zeros(())), nothing_seen, config.sampler_state(policy, trials), config
        )

    def after(
        self, policy: ContextPolicy, trials: Trials, ratio: Array, key: PRNGKeyArray
    ) -> "VirtualTrials":
        reward, (low, high) = trials.steps.reward, self.seen_range
        seen = [reward.min(initial=low, where=trials.valid)]
        seen += [reward.max(initial=high, where=trials.valid)]
        sampler_state = self.config.gathered(self.sampler_state, policy, trials, key)
        return VirtualTrials(ratio, jnp.stack(seen), sampler_state, self.config)

    def draw(self, policy: Any, key: PRNGKeyArray, count: int, steps: int) -> tuple[Any, StepNoise]:
        keys, shape = jax.random.split(key, 4), (steps, count)
        virtual = self.config.choose(keys[0], count, self.ratio)
        tasks = self.config.invent(keys[1], policy, self.sampler_state, virtual)
        model = policy.belief_model
        mask = model.terms["reward"].mask(keys[2], shape) if self.config.dropout else None
        noise = jax.random.normal(keys[3], (*shape, model.posterior.size))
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
        model = policy.belief_model
        decoded = model.terms["reward"].expected(model, policy.normaliser, latents, steps, mask)
        return jnp.clip(decoded, *(policy.spec.reward_range or self.seen_range))


@dataclass(frozen=True, kw_only=True)
class VirtualAgentConfig(OnPolicyConfig):
    virtual: VirtualConfig

    def check(self, spec: Spec) -> None:
        super().check(spec)
        self.virtual.check(self)


class VirtualState(OnPolicyState):
    virtual: VirtualTrials | None


class VirtualLearner(OnPolicyLearner):
    """A PPO method with `virtual` settings."""

    def plan_virtual_trials(
        self, state: VirtualState, trials: Trials, behaviour: PPOPolicy, key: PRNGKeyArray
    ) -> tuple[VirtualState, Metrics]:
        """Update the task sampler, and set the share of virtual trials in the next batch."""
        if (virtual := state.virtual) is None:
            return state, {}
        metrics = {"virtual/ratio": virtual.ratio, "virtual/share": 1 - real_trials(trials).mean()}
        behaviour = behaviour.replace(normaliser=state.policy.normaliser)
        ratio, key = virtual.config.ratio(self.progress(state)), jax.random.fold_in(key, 1)
        return state.replace(virtual=virtual.after(behaviour, trials, ratio, key)), metrics

    @property
    def takes_wider_batches(self) -> bool:
        return not self.config.virtual.active

    def init(self, rng: np.random.Generator) -> VirtualState:
        state = super().init(rng)
        config = self.config.virtual
        batch = self.config.run.trials_per_iteration
        virtual = VirtualTrials.create(config, state.policy, batch) if config.active else None
        return VirtualState(**vars(state), virtual=virtual)

    def imagination(self, state: VirtualState) -> VirtualTrials | None:
        return state.virtual


def with_imagined_rewards(trials: Trials) -> Trials:
    """The trials with the rewards that the policy saw: imagined ones, in virtual trials."""
    reward = trials.info.get("imagined", trials.steps.reward)
    return trials._replace(steps=trials.steps._replace(reward=reward))


def final_summaries(policy: Any, trials: Trials) -> Float[Array, "trial hidden"]:
    """The encoder's output after each trial. The trials' extras hold the policy's memory."""
    last = (jnp.arange(len(trials.valid)), trials.valid.sum(axis=1) - 1)
    steps = with_imagined_rewards(trials).steps
    final = jax.tree.map(lambda x: x[last], (trials.extras.memory, steps))
    return jax.vmap(policy.observe)(*final).hidden


def random_subsets(key: PRNGKeyArray, allowed: Bool[Array, "*batch n"], size: Any) -> Array:
    """A mask of `size` random allowed entries along the last axis, or all if there are fewer."""
    scores = jnp.where(allowed, jax.random.uniform(key, allowed.shape), 2)
    return allowed & (scores.argsort(axis=-1).argsort(axis=-1) < size)


def flat_dirichlet(key: PRNGKeyArray, chosen: Bool[Array, "*batch n"]) -> Float[Array, "*batch n"]:
    """Dirichlet(1, ..., 1) on the chosen places, and exactly zero elsewhere."""
    weights = jnp.where(chosen, jax.random.exponential(key, chosen.shape) + 1e-12, 0)
    return weights / weights.sum(axis=-1, keepdims=True)
