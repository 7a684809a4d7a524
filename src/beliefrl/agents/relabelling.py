"""From trials to transitions between (state, belief) pairs (Dorfman et al., 2021)."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.agents.policy import ContextPolicy, Memory
from beliefrl.core.policy import Belief
from beliefrl.core.trials import Transition, Trials
from beliefrl.rl.algorithm import Batch
from beliefrl.rl.bonus import IntrinsicReward


def memories(policy: ContextPolicy, trials: Trials) -> tuple[Memory, Memory]:
    """The memory before and after each step, as the policy would have had it."""
    ends, time = trials.steps.episode_end, jnp.arange(trials.valid.shape[1] + 1)[None]
    starts = jnp.pad(ends, ((0, 0), (1, 0)))
    step = time - jax.lax.cummax(jnp.where(starts, time, 0), axis=1)
    clock, hidden = jnp.stack([step, starts.cumsum(axis=1)], axis=-1).astype(jnp.float32), None
    if policy.belief_model is not None:
        hidden = policy.belief_model.summaries(policy.normaliser, trials.steps)
    whole = Memory(hidden, clock)
    return jax.tree.map(lambda x: x[:, :-1], whole), jax.tree.map(lambda x: x[:, 1:], whole)


def transitions(
    policy: Any, trials: Trials, key: PRNGKeyArray, intrinsic: IntrinsicReward | None = None
) -> tuple[Any, Batch]:
    """Also returns the policy with these trials in the scales of its inputs.

    Each transition leads to the next one's state. The exception is a time limit where the policy
    has no clock: it leads to the true final state, and counts as if the episode went on.
    """
    steps = trials.steps
    config = policy.config.td
    rewards = policy.config.rewards
    spec = policy.spec
    before, after = memories(policy, trials)
    noise_key, reward_key = jax.random.split(key)
    noise = policy.noise(noise_key, trials.valid.shape)
    inputs = policy.inputs(before, policy.percept(trials), noise)
    policy = policy.with_input_moments(inputs, trials.valid)
    carries_on = ~steps.terminated
    if "clock" in policy.config.policy.inputs:
        carries_on = ~steps.episode_end
    reset = jnp.roll(steps.observation, -1, axis=1)
    following = policy.percept(trials, after=True)._replace(
        observation=jnp.where(carries_on[..., None], steps.next_observation, reset)
    )
    # As in PPO, an episode that ends early waits out its time, or failing would cost nothing.
    waiting = jnp.where(steps.terminated, spec.max_episode_steps - 1 - before.clock[..., 0], 0)
    next_episode = ~trials.trial_end & (policy.belief_model is not None)
    discount = jnp.where(carries_on | next_episode, config.discount ** (1 + waiting), 0)
    reward = steps.reward
    if rewards is not None and rewards.belief != "none":
        belief = policy.belief(before if rewards.belief == "before" else after)
        assert belief is not None
        reward = belief_rewards(policy, belief, steps, rewards.samples, reward_key)
    if intrinsic is not None:
        reward = reward / intrinsic.unit + intrinsic.bonus
    elif config.normalise_rewards:
        reward = reward / _reward_scale(policy)
    next_inputs = policy.inputs(after, following, jnp.roll(noise, -1, axis=1))
    return policy, Batch(
        policy.joined(inputs), steps.action, reward, policy.joined(next_inputs), discount
    )


def belief_rewards(
    policy: ContextPolicy, belief: Belief, steps: Transition, samples: int, key: PRNGKeyArray
) -> Float[Array, "trial time"]:
    """The mean decoded reward of each step, over samples of its own belief."""

    def along(trial: tuple[Belief, Transition, Array]) -> Array:
        beliefs, steps, noise = trial
        alone = jax.tree.map(lambda leaf: leaf[:, None], steps)
        expected = jax.vmap(policy.expected_reward, (0, None, 0))(beliefs, noise, alone)
        assert expected is not None
        return expected[:, 0]

    noise = jax.random.normal(key, (len(steps.reward), samples, belief.mean.shape[-1]))
    return jax.lax.map(along, (belief, steps, noise))


def _reward_scale(policy: ContextPolicy) -> Float[Array, ""]:
    """Their spread; or their size, while they have all been the same."""
    moments = policy.normaliser.reward_moments
    size = jnp.abs(moments.mean[0])
    return jnp.where(moments.variance[0] > 0, jnp.maximum(moments.std[0], 0.1 * size), size + 1e-12)
