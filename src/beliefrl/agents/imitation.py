"""Teaching a policy to act as another controller did."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from beliefrl.agents.policy import Memory
from beliefrl.agents.ppo_policy import PPOPolicy
from beliefrl.core.policy import Percept, no_noise
from beliefrl.core.trials import Trials, swapped
from beliefrl.envs.spaces import scaled_limits

_FINE = 0.01
"""Where the pseudo-Huber loss turns from quadratic to linear, in scaled action units."""


def without_noise(
    policy: PPOPolicy, memory: Memory, observation: Float[Array, "trial observation"]
) -> tuple[Float[Array, "trial action"], Float[Array, "trial action"]]:
    """Each trial's deterministic action: (after clipping, before clipping)."""
    act = jax.vmap(lambda own, percept: policy.act(own, percept, no_noise(policy)))
    action, notes = act(memory, Percept(observation))
    return action, notes.sampled_action


def imitation_error(
    policy: PPOPolicy, trials: Trials, guided: Bool[Array, "trial time"]
) -> Float[Array, "trial time"]:
    """The policy's error on each logged action, given the logged observations.

    Only after `guided` steps does it remember the logged action, and else its own. A policy that is
    always guided learns to repeat the last action, and drifts off once that is its own.
    """
    if any(policy.spec.action_categories):
        guided = jnp.ones_like(guided)

    def step(memory: Memory, at: Any) -> tuple[Memory, Any]:
        logged, is_guided = at
        own, wanted = without_noise(policy, memory, logged.observation)
        taken = logged._replace(action=jnp.where(is_guided[:, None], logged.action, own))
        return jax.vmap(policy.observe)(memory, taken), (memory, wanted)

    along = swapped((trials.steps, guided))
    played = jax.lax.scan(step, jax.vmap(lambda _: policy.start())(guided), along)[1]
    memory, wanted = swapped(played)
    if any(policy.spec.action_categories):
        inputs = policy.inputs(memory, policy.percept(trials), jnp.zeros((*guided.shape, 0)))
        return -policy.decide(policy.scaled(inputs))[0].log_prob(trials.steps.action)
    return distance(policy, wanted, trials.steps.action)


def distance(
    policy: PPOPolicy, wanted: Float[Array, "*batch action"], taken: Float[Array, "*batch action"]
) -> Float[Array, "*batch"]:
    """Pseudo-Huber loss on scaled actions. Exceeding a bound that `taken` is at costs nothing."""
    limits = scaled_limits(policy.spec.action_space)
    low, high = (jnp.broadcast_to(x, taken.shape) for x in limits)
    beyond = ((taken >= high - 1e-4) & (wanted > high)) | ((taken <= low + 1e-4) & (wanted < low))
    error = jnp.where(beyond, 0, wanted - taken)
    return (jnp.sqrt(error**2 + _FINE**2) - _FINE).mean(axis=-1)
