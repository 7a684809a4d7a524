"""From trials to transitions between (state, belief) pairs (Dorfman et al., 2021)."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from beliefrl.agents.policy import ContextPolicy, Memory
from beliefrl.core.policy import Belief, Percept
from beliefrl.core.trials import Transition, Trials
from beliefrl.envs.spaces import MASK
from beliefrl.nets.normaliser import Inputs
from beliefrl.rl.algorithm import Batch
from beliefrl.rl.bonus import IntrinsicReward
from beliefrl.rl.buffer import uniform_places
from beliefrl.rl.policy_gradient import Steps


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
    """(the policy with its input moments updated, the trials' one-step transitions)

    Each transition leads to the next one's state. The exception is a time limit where the policy
    has no clock: it leads to the true final state, and counts as if the episode went on.
    """
    steps, rewards = trials.steps, policy.config.rewards
    before, after = memories(policy, trials)
    noise_key, reward_key = jax.random.split(key)
    noise = policy.noise(noise_key, trials.valid.shape)
    inputs = policy.inputs(before, policy.percept(trials), noise)
    policy = policy.with_input_moments(inputs, trials.valid)
    following, discount = _successors(policy, trials, before)
    reward = steps.reward
    if rewards is not None and rewards.belief != "none":
        belief = policy.belief(before if rewards.belief == "before" else after)
        assert belief is not None
        reward = belief_rewards(policy, belief, steps, rewards.samples, reward_key)
    next_inputs = policy.inputs(after, following, jnp.roll(noise, -1, axis=1))
    reward = _as_learned(policy, reward, intrinsic)
    return policy, _batch(policy, inputs, steps.action, reward, next_inputs, discount)


def drawn_steps(trials: Trials, key: PRNGKeyArray, shape: tuple[int, ...]) -> Int[Array, "..."]:
    """Uniformly drawn valid steps, as indices into the flattened (trial, time) axes."""
    valid = trials.valid.ravel()
    return jnp.nonzero(valid, size=len(valid))[0][uniform_places(key, shape, valid.sum())]


def transitions_from(
    policy: Any,
    trials: Trials,
    first: Int[Array, "*batch"],
    span: int,
    intrinsic: IntrinsicReward | None,
) -> Batch:
    """`span`-step transitions from the flat indices `first`, cut at the episode's end.

    The gradient of their inputs reaches the memory, and that of their next inputs does not.
    """
    before, after = memories(policy, trials)
    following, discount = _successors(policy, trials, before)
    paid, (count, length) = _as_learned(policy, trials.steps.reward, intrinsic), trials.valid.shape

    def at(tree: Any, places: Array) -> Any:
        return jax.tree.map(lambda x: x.reshape(count * length, *x.shape[2:])[places], tree)

    last, reward, kept = first, at(paid, first), at(discount, first)
    for _ in range(span - 1):
        goes_on = ~at(trials.steps.episode_end, last)
        last += goes_on
        reward += goes_on * kept * at(paid, last)
        kept *= jnp.where(goes_on, at(discount, last), 1)
    noise = jnp.zeros((*first.shape, 0))
    inputs = policy.inputs(*at((before, policy.percept(trials)), first), noise)
    next_inputs = policy.inputs(*at((after, following), last), noise)
    batch = _batch(policy, inputs, at(trials.steps.action, first), reward, next_inputs, kept)
    return batch._replace(next_inputs=jax.lax.stop_gradient(batch.next_inputs))


def _successors(policy: Any, trials: Trials, before: Memory) -> tuple[Percept, Steps]:
    """(each step's next percept, the discount on that state's value)"""
    steps, limit = trials.steps, policy.spec.max_episode_steps
    carries_on = ~(
        steps.episode_end if "clock" in policy.config.policy.inputs else steps.terminated
    )
    reset = jnp.roll(steps.observation, -1, axis=1)
    following = policy.percept(trials, after=True)._replace(
        observation=jnp.where(carries_on[..., None], steps.next_observation, reset)
    )
    # As in PPO, an episode that ends early waits out its time, or failing would cost nothing.
    waiting = jnp.where(steps.terminated, limit - 1 - before.clock[..., 0], 0)
    next_episode = ~trials.trial_end & (policy.belief_model is not None)
    discount = policy.config.td.discount ** (1 + waiting)
    return following, jnp.where(carries_on | next_episode, discount, 0)


def _as_learned(policy: Any, reward: Steps, intrinsic: IntrinsicReward | None) -> Steps:
    if intrinsic is not None:
        return reward / intrinsic.unit + intrinsic.bonus
    return reward / _reward_scale(policy) if policy.config.td.normalise_rewards else reward


def _batch(
    policy: Any, inputs: Inputs, action: Array, reward: Array, following: Inputs, discount: Array
) -> Batch:
    masks = (inputs[MASK], following[MASK]) if MASK in inputs else None
    return Batch(policy.joined(inputs), action, reward, policy.joined(following), discount, masks)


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
    """The rewards' standard deviation, or their magnitude while all have been equal."""
    moments = policy.normaliser.reward_moments
    size = jnp.abs(moments.mean[0])
    return jnp.where(moments.variance[0] > 0, jnp.maximum(moments.std[0], 0.1 * size), size + 1e-12)
