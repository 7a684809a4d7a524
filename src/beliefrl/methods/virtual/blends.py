"""LDM's imagined tasks: blends of the beliefs in real trials (Lee and Chung, 2021)."""

from dataclasses import dataclass
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.errors import UsageError
from beliefrl.methods.context import Memory
from beliefrl.methods.parts import ContextParts
from beliefrl.methods.virtual.base import (
    Flags,
    Latents,
    VirtualConfig,
    flat_dirichlet,
    random_subsets,
)
from beliefrl.settings.values import Fraction, Positive, Range

Weights = Float[Array, "trial latent source"]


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

    def check(self, parts: ContextParts) -> None:
        if self.active and parts.run.trials_per_iteration < 3:
            raise UsageError(
                "A virtual trial blends two real ones or more. Raise run.trials_per_iteration to 3."
            )

    def choose(self, key: PRNGKeyArray, count: int, ratio: Array) -> Flags:
        rounding, which = jax.random.split(key)
        number = jnp.minimum(jnp.floor(ratio * count + jax.random.uniform(rounding)), count - 2)
        return random_subsets(which, jnp.ones(count, bool), number)

    def invent(self, key: PRNGKeyArray, policy: Any, material: None, virtual: Flags) -> Weights:
        """beta Dirichlet(1, ..., 1) - (beta - 1) / n over n real trials, for each dimension."""
        count, keys = len(virtual), jax.random.split(key)
        sources = random_subsets(keys[0], jnp.broadcast_to(~virtual, (count, count)), self.sources)
        sources = jnp.broadcast_to(sources[:, None], (count, policy.encoder.latent_size, count))
        even = sources / sources.sum(axis=-1, keepdims=True)
        return even + self.extrapolation * (flat_dirichlet(keys[1], sources) - even)

    def latents(self, policy: Any, memory: Memory, tasks: Weights, noise: Array) -> Latents:
        mean, log_std = policy.encoder.belief(memory.hidden)
        return jnp.einsum("tls,sl->tl", tasks, mean + jnp.exp(log_std) * noise)
