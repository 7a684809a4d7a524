"""SDVT's imagined tasks: new compositions of the learned subtasks (Lee, Cho and Sung, 2023)."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.agents.policy import Memory
from beliefrl.agents.virtual import (
    Flags,
    Latents,
    VirtualConfig,
    final_summaries,
    flat_dirichlet,
    random_subsets,
)
from beliefrl.core.trials import Trials, real_trials
from beliefrl.errors import UsageError
from beliefrl.nets.layers import parameter
from beliefrl.nets.normaliser import RunningMeanStd
from beliefrl.settings.values import Count

Compositions = Float[Array, "trial subtask"]
_MIXED = 3


class SamplerState(NamedTuple):
    usage: RunningMeanStd
    """Running moments of the composition, over all steps so far."""
    finals: Compositions
    """A sample from the end of the latest real trial in each place of the batch."""


@dataclass(frozen=True, kw_only=True)
class CompositionConfig(VirtualConfig):
    sampler: Literal["rms", "dir", "uni", "dir_interpolate"] = "rms"
    """Dirichlet around the mean composition; Dirichlet, or equal shares, on a few subtasks; or a
    Dirichlet blend of a few real trials' compositions."""
    mixed_subtasks: Count | None = None
    """How many the last three samplers mix; none is 3, or all if there are fewer."""
    vary_count: bool = False
    """Mix any number from 1 to that, with equal chances."""
    whole_batches: bool = False
    """Make a batch all virtual or all real, in place of deciding for each trial."""

    def check(self, parts: Any) -> None:
        super().check(parts)
        self.check_mixed(parts.mixture.subtasks)
        trials = parts.run.trials_per_iteration
        if self.sampler == "dir_interpolate" and (self.mixed_subtasks or 0) > trials:
            raise UsageError(
                f"virtual.mixed_subtasks = {self.mixed_subtasks} blends more trials than the "
                f"{trials} of an iteration. Lower it, or raise run.trials_per_iteration."
            )

    def check_mixed(self, subtasks: int) -> None:
        if (self.mixed_subtasks or 0) > subtasks:
            raise UsageError(
                f"virtual.mixed_subtasks = {self.mixed_subtasks} is more than the {subtasks} "
                "subtasks that exist. Lower it, or raise mixture.subtasks."
            )

    def sampler_state(self, policy: Any, trials: int) -> SamplerState:
        count = policy.config.mixture.subtasks
        return SamplerState(
            RunningMeanStd.unit(count), parameter(np.full((trials, count), 1 / count))
        )

    def gathered(
        self, sampler_state: SamplerState, policy: Any, trials: Trials, key: PRNGKeyArray
    ) -> SamplerState:
        usage = sampler_state.usage.update(policy.composition(trials.extras.memory), trials.valid)
        gumbel = jax.random.gumbel(key, sampler_state.finals.shape)
        finals = policy.belief_model.posterior.sample(final_summaries(policy, trials), gumbel)
        return SamplerState(
            usage, jnp.where(real_trials(trials)[:, None], finals, sampler_state.finals)
        )

    def choose(self, key: PRNGKeyArray, count: int, ratio: Array) -> Flags:
        coins = jax.random.uniform(key, (1 if self.whole_batches else count,))
        return jnp.broadcast_to(coins < ratio, (count,))

    def invent(
        self, key: PRNGKeyArray, policy: Any, sampler_state: SamplerState, virtual: Flags
    ) -> Compositions | Latents:
        """Compositions y, or if steady a sample of the prior p(z | y) of each."""
        compositions = self.compositions(key, sampler_state, len(virtual))
        if not self.steady:
            return compositions
        mean, log_std = policy.belief_model.posterior.prior_of(compositions)
        return mean + jnp.exp(log_std) * jax.random.normal(jax.random.split(key, 4)[3], mean.shape)

    def compositions(
        self, key: PRNGKeyArray, sampler_state: SamplerState, count: int
    ) -> Compositions:
        keys = jax.random.split(key, 3)
        if self.sampler == "rms":
            return jax.random.dirichlet(key, jnp.maximum(sampler_state.usage.mean, 1e-6), (count,))
        blends = self.sampler == "dir_interpolate"
        corners = sampler_state.finals if blends else jnp.eye(sampler_state.finals.shape[1])
        size: Any = self.mixed_subtasks or min(_MIXED, len(corners))
        if self.vary_count:
            size = jax.random.randint(keys[0], (count, 1), 1, size + 1)
        chosen = random_subsets(keys[1], jnp.ones((count, len(corners)), bool), size)
        weights = chosen / size if self.sampler == "uni" else flat_dirichlet(keys[2], chosen)
        return weights @ corners

    def latents(self, policy: Any, memory: Memory, tasks: Compositions, noise: Array) -> Latents:
        if self.steady:
            return tasks
        mean, log_std = policy.belief_model.posterior.given(memory.hidden, tasks)
        return mean + jnp.exp(log_std) * noise
