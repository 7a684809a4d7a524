"""What one branch learns from its own trials: PPO, and then the value level."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.data.trials import Trials
from beliefrl.envs.spec import Spec
from beliefrl.learners import ppo
from beliefrl.learners.descent import AdamState, Metrics, descend
from beliefrl.learners.lookahead import futures
from beliefrl.losses.elbo import choose_terms
from beliefrl.losses.policy_gradient import masked_mean
from beliefrl.methods.context import Inputs
from beliefrl.methods.onpolicy.config import Assembly
from beliefrl.methods.onpolicy.layered import CoreState, LayeredPolicy
from beliefrl.nets.moments import Moments

_VALUE_ANCHORS, _VALUE_STEPS = 12, 24
_FEW_MINIBATCHES, _SMALL_MINIBATCH = 4, 750
# The encoder is "memory" where PPO trains it, so that its two gradients are reported apart.
_FIELDS = {
    "policy": "actor_critic",
    "memory": "encoder",
    "decoder": "decoders",
    "value_level": "value",
}


class Improved(NamedTuple):
    policy: LayeredPolicy
    adam: AdamState
    metrics: Metrics


def with_parts(policy: LayeredPolicy, parts: dict[str, Any]) -> LayeredPolicy:
    return policy.replace(**{_FIELDS.get(name, name): part for name, part in parts.items()})


def ppo_parts(assembly: Assembly, policy: LayeredPolicy) -> dict[str, Any]:
    parts = {
        "policy": policy.actor_critic,
        "memory": policy.encoder if assembly.policy_trains_encoder else None,
        "own_memory": policy.own_memory,
        "control": policy.control,
        "recall": policy.recall,
    }
    return {name: part for name, part in parts.items() if part is not None}


def inputs_when_acting(policy: LayeredPolicy, trials: Trials) -> Inputs:
    return policy.inputs(trials.extras.memory, policy.percept(trials), trials.extras.noise)


def targets(
    assembly: Assembly, policy: LayeredPolicy, trials: Trials, paid: Trials, returns: Moments
) -> ppo.Batch:
    """The batch for PPO, with axes (trial, time). `paid` has the rewards that it learns from."""
    inputs = policy.scaled(inputs_when_acting(policy, trials))
    if assembly.run.overlap and assembly.is_recurrent:
        parts = ppo_parts(assembly, policy)
        distribution, value, _ = _from_history(assembly, policy, parts, trials)
    else:
        distribution, value = policy.actor_critic(inputs)
    final_value = None
    if assembly.bootstraps:
        percept = policy.percept(trials, after=True)
        final_inputs = policy.inputs(policy.after_each_step(trials), percept, trials.extras.noise)
        _, final_value = policy.actor_critic(policy.scaled(final_inputs))
    steps_left = policy.spec.max_episode_steps - 1 - trials.extras.memory.clock[..., 0]
    advantage, target = ppo.estimate(assembly.ppo, paid, returns, value, final_value, steps_left)
    action, log_prob = trials.extras.sampled_action, trials.extras.log_prob
    batch = ppo.Batch(inputs, action, log_prob, value, advantage, target, trials.valid)
    return ppo.decoupled(batch, distribution.log_prob(action)) if assembly.run.overlap else batch


def train_policy(
    assembly: Assembly,
    policy: LayeredPolicy,
    adam: AdamState,
    played: tuple[Trials, ppo.Batch],
    progress: Float[Array, ""],
    key: PRNGKeyArray,
) -> Improved:
    trials, batch = played

    def from_inputs(parts: dict[str, Any], inputs: Any) -> Any:
        return *parts["policy"](inputs), {}

    evaluate: Any = from_inputs
    if assembly.is_recurrent:
        evaluate, batch = partial(_from_history, assembly, policy), batch._replace(inputs=trials)
    else:
        batch = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), batch)
    config = _for_batch(assembly, policy.spec, trials)
    parts, adam, metrics = ppo.improve(
        config, evaluate, ppo_parts(assembly, policy), adam, batch, progress, key
    )
    return Improved(with_parts(policy, parts), adam, metrics)


def _from_history(
    assembly: Assembly, policy: LayeredPolicy, parts: dict[str, Any], trials: Trials
) -> Any:
    """(distribution, value, further losses), with the memories among `parts` unrolled anew."""
    current, notes, losses = with_parts(policy, parts), trials.extras, {}
    history = (policy.features.of_step(*trials.steps[:4]), trials.steps.episode_end)
    unrolled = {
        field: parts[name].unroll(*history)[:, :-1]
        for name, field in (("memory", "hidden"), ("own_memory", "own"))
        if name in parts
    }
    if "control" in parts:
        # The levels read the belief as it was, so they take the encoder that acted.
        hidden, error = current.replace(encoder=policy.encoder).replay_control(trials)
        unrolled["core"] = CoreState({"control": hidden})
        if weight := assembly.recall.reconstruction_weight:
            losses["loss/recall"] = (weight, masked_mean(error, trials.valid))
    inputs = current.inputs(notes.memory._replace(**unrolled), policy.percept(trials), notes.noise)
    return *current.actor_critic(policy.scaled(inputs)), losses


def _for_batch(assembly: Assembly, spec: Spec, trials: Trials) -> ppo.PPOConfig:
    """The minibatches were chosen for trials that reach the limit. Shorter ones need fewer."""
    count, steps = assembly.ppo.minibatches, trials.valid.size
    if assembly.run.batch_steps and trials.valid.shape[1] < spec.trial_steps:
        while count > _FEW_MINIBATCHES and count % 2 == 0 and steps < count * _SMALL_MINIBATCH:
            count //= 2
    momentum = assembly.ppo.momentum
    if assembly.run.overlap and count < assembly.ppo.minibatches:
        momentum = min(momentum, ppo.lagged_momentum(count))
    return replace(assembly.ppo, minibatches=count, momentum=momentum)


def train_value_level(
    assembly: Assembly,
    policy: LayeredPolicy,
    adam: AdamState,
    played: tuple[Trials, ppo.Batch],
    progress: Float[Array, ""],
    key: PRNGKeyArray,
) -> Improved:
    """On the fresh trials, whose returns PPO has just estimated. One step for each half."""
    (trials, batch), config = played, assembly.ppo
    data = (trials, *(jnp.where(batch.valid, x, 0) for x in (batch.target, batch.value)))

    def loss(parts: dict[str, Any], drawn: Any) -> tuple[Array, Metrics]:
        trials, returns, critic = jax.tree.map(lambda leaf: leaf[drawn[0]], data)
        model, lengths = parts["value_level"], trials.valid.sum(axis=1)
        hidden = jax.vmap(model.level.unroll)(
            *with_parts(policy, parts).level_inputs("value", trials)
        )
        anchors, steps = (
            choose_terms(key, lengths, trials.valid.shape[1], count)
            for key, count in zip(
                jax.random.split(drawn[1]), (_VALUE_ANCHORS, _VALUE_STEPS), strict=True
            )
        )
        ahead = futures(policy.features, trials, steps.position, assembly.lookahead.steps)
        error = model.errors(anchors.take(hidden), ahead, returns, critic).mean()
        return error, {"loss/value_ahead": error}

    halves = jnp.resize(jnp.arange(len(trials.valid)), (2, -(-len(trials.valid) // 2)))
    rate = config.learning_rate * (1 - progress * (1 - config.final_rate))
    drawn, parts = (halves, jax.random.split(key)), {"value_level": policy.value}
    parts, adam, metrics = descend(loss, parts, adam, drawn, rate, config.max_grad_norm)
    return Improved(with_parts(policy, parts), adam, metrics)
