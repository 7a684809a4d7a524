"""The bonus that an agent earns on a batch, from its own decoders and memory."""

import jax
import jax.numpy as jnp

from beliefrl.data.trials import Trials
from beliefrl.learners.belief import decoder_input
from beliefrl.learners.bonus import Bonus, BonusConfig, bebold, curiosity
from beliefrl.learners.lookahead import Future
from beliefrl.losses.policy_gradient import Steps
from beliefrl.methods.onpolicy.layered import LayeredPolicy


def earned_bonus(config: BonusConfig, bonus: Bonus, policy: LayeredPolicy, trials: Trials) -> Steps:
    if config.kind == "bebold":
        return bebold(config, bonus, policy.features, trials, policy.spec)
    belief = policy.belief_vector(trials.extras.memory)
    before, after = (
        policy.recall.keys(state, belief) if policy.recall else bonus.random(state)
        for state in map(
            policy.features.state, (trials.steps.observation, trials.steps.next_observation)
        )
    )
    return curiosity(config, surprises(policy, trials), (before, after), trials, policy.spec)


def surprises(policy: LayeredPolicy, trials: Trials) -> dict[str, Steps]:
    """Each decoder's loss on each step, under the mean of the belief before it."""
    assert policy.encoder and policy.decoders and policy.assembly.belief
    # Each step becomes a trial of its own, with one belief.
    memory, steps = jax.tree.map(
        lambda leaf: leaf.reshape(-1, 1, *leaf.shape[2:]), (trials.extras.memory, trials.steps)
    )
    mean, log_std = policy.encoder.belief(memory.hidden)
    latent = decoder_input(policy.assembly.belief, mean, log_std, jnp.zeros_like(mean))
    features, decoders, whole = policy.features, policy.decoders, jnp.ones((len(mean), 1, 1))
    errors = {}
    if decoders.state is not None:
        errors["state"] = decoders.state.loss(latent, steps, features, whole)
    if decoders.reward is not None:
        errors["reward"] = decoders.reward.loss(decoders.dispersed(latent), steps, features, whole)
    if (world := policy.world) is not None:
        context = world.context(latent, memory.core and memory.core.levels.get("world"))
        now = Future(steps, features.of_step(*steps[:4]), 0 * whole[:, 0], whole[:, 0] > 0)
        errors |= world.errors(context, [now], features)
    return {name: error.reshape(trials.valid.shape) for name, error in errors.items()}
