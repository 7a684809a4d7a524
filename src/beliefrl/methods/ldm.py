"""LDM (Lee and Chung, 2021): RL² that also trains on blends of a belief model's tasks."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.agents.defaults import (
    belief_defaults,
    encoder_defaults,
    for_speed,
    ppo_agent_defaults,
)
from beliefrl.agents.policy import Memory
from beliefrl.agents.virtual import (
    Flags,
    Latents,
    VirtualAgentConfig,
    VirtualConfig,
    VirtualLearner,
    VirtualState,
    final_summaries,
    flat_dirichlet,
    random_subsets,
    with_imagined_rewards,
)
from beliefrl.belief.decoders import DecoderConfig
from beliefrl.belief.encoder import RecurrentConfig
from beliefrl.core.method import Method, Metrics
from beliefrl.core.trials import Trials, real_trials
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.methods.presets import read_presets
from beliefrl.nets.layers import parameter
from beliefrl.settings.values import Fraction, Positive, Range

Weights = Float[Array, "trial latent source"]


class LatentDynamicsMixture(VirtualLearner):
    """RL² with virtual tasks, for test tasks whose rewards lie between the training tasks'."""

    def update(
        self, state: VirtualState, trials: Trials, key: PRNGKeyArray
    ) -> tuple[VirtualState, Metrics]:
        """Virtual `trials` have decoded rewards, for blends of the real trials' latents."""
        (policy_key, belief_key), behaviour = jax.random.split(key), state.policy
        # 1. Improve the policy and its own memory by PPO, on real and virtual trials alike.
        imagined = with_imagined_rewards(trials)
        state, policy_metrics = self.improve_policy(state, imagined, policy_key, real=trials)
        state = self.update_normalisers(state, trials, behaviour)
        # 2. Set how many of the next trials are virtual.
        state, virtual_metrics = self.plan_virtual_trials(state, trials, behaviour, policy_key)
        # 3. Improve the belief model's ELBO on real trials alone. The policy never reads it.
        state, vae_metrics = self.improve_belief(self.store(state, trials), trials, belief_key)
        return state, policy_metrics | virtual_metrics | vae_metrics


@dataclass(frozen=True, kw_only=True)
class BlendConfig(VirtualConfig):
    start_ratio: Fraction = 0.125
    """The share of each batch's trials that are virtual at the start."""
    final_ratio: Fraction = 0.125
    """That share at the end; it moves linearly in between."""
    sources: Annotated[int, Range(2)] = 14
    """How many of the batch's real trials an imagined task blends, at most."""
    extrapolation: Positive = 1.0
    """Beta: above 1, a blend can lie outside its sources."""

    def check(self, parts: Any) -> None:
        super().check(parts)
        if self.active and parts.run.trials_per_iteration < 3:
            raise UsageError(
                "A virtual trial blends two real ones or more. Raise run.trials_per_iteration to 3."
            )

    def choose(self, key: PRNGKeyArray, count: int, ratio: Array) -> Flags:
        rounding, which = jax.random.split(key)
        number = jnp.minimum(jnp.floor(ratio * count + jax.random.uniform(rounding)), count - 2)
        return random_subsets(which, jnp.ones(count, bool), number)

    def sampler_state(self, policy: Any, trials: int) -> Latents | None:
        """If steady, the final latent of the latest real trial in each place of the batch."""
        shape = (trials, policy.config.encoder.latent_size)
        return parameter(np.zeros(shape)) if self.steady else None

    def gathered(
        self, sampler_state: Latents | None, policy: Any, trials: Trials, key: PRNGKeyArray
    ) -> Latents | None:
        if sampler_state is None:
            return None
        finals, _ = policy.belief_model.posterior(final_summaries(policy, trials))
        return jnp.where(real_trials(trials)[:, None], finals, sampler_state)

    def invent(
        self, key: PRNGKeyArray, policy: Any, sampler_state: Latents | None, virtual: Flags
    ) -> Weights | Latents:
        """Weights on the batch's real trials, or if steady a blend of earlier ones."""
        shape = (len(virtual), policy.config.encoder.latent_size)
        if sampler_state is None:
            return self._weights(key, shape, ~virtual)
        weights = self._weights(key, shape, jnp.ones(len(sampler_state), bool))
        return jnp.einsum("tls,sl->tl", weights, sampler_state)

    def _weights(self, key: PRNGKeyArray, shape: tuple[int, int], allowed: Flags) -> Weights:
        """beta Dirichlet(1, ..., 1) - (beta - 1) / n over n allowed trials, for each dimension."""
        keys, count = jax.random.split(key), len(allowed)
        sources = random_subsets(
            keys[0], jnp.broadcast_to(allowed, (shape[0], count)), self.sources
        )
        sources = jnp.broadcast_to(sources[:, None], (*shape, count))
        even = sources / sources.sum(axis=-1, keepdims=True)
        return even + self.extrapolation * (flat_dirichlet(keys[1], sources) - even)

    def latents(self, policy: Any, memory: Memory, tasks: Array, noise: Array) -> Latents:
        if self.steady:
            return tasks
        mean, log_std = policy.belief_model.posterior(memory.hidden)
        return jnp.einsum("tls,sl->tl", tasks, mean + jnp.exp(log_std) * noise)


def defaults(spec: Spec) -> VirtualAgentConfig:
    encoder = encoder_defaults(spec)
    return VirtualAgentConfig(
        **ppo_agent_defaults(spec, "state", "clock", "memory"),
        memory=RecurrentConfig(hidden_size=encoder.hidden_size),
        encoder=encoder,
        decoder=DecoderConfig(dropout=0.3, state="none"),
        belief=replace(belief_defaults(spec), policy_gradient=False),
        virtual=BlendConfig(),
    )


LDM = Method(
    summary="a recurrent policy, with practice on blends of the tasks it has seen",
    defaults=defaults,
    build=LatentDynamicsMixture,
    untuned=for_speed,
    reads_masks=True,
    presets=read_presets("ldm"),
)
