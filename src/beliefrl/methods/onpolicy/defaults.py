"""The settings for a family that nobody has tuned, from its spaces and its trial length."""

from dataclasses import replace

import numpy as np

from beliefrl.envs.spec import Spec
from beliefrl.learners.belief import BeliefConfig
from beliefrl.learners.decoding import DecoderConfig
from beliefrl.learners.ppo import PPOConfig, lagged_momentum
from beliefrl.methods.base import RunConfig, Settings
from beliefrl.methods.defaults import (
    buffer_trials,
    difficulty,
    encoder_defaults,
    is_maze,
    is_small,
    until_a_plateau,
)
from beliefrl.methods.onpolicy.config import BeliefAgentConfig
from beliefrl.nets.actor_critic import PolicyConfig
from beliefrl.nets.inputs import InputName

_ITERATION_FRAMES, _ITERATIONS = 4096, 400
_MINIBATCH_FRAMES, _MAZE_ITERATION_FRAMES = 1024, 10_000


def run_defaults(spec: Spec) -> RunConfig:
    if is_maze(spec):
        trials = int(np.clip(2 ** round(np.log2(_MAZE_ITERATION_FRAMES / spec.trial_steps)), 8, 32))
        return RunConfig(
            frames=1_000_000, trials_per_iteration=trials, evaluations=10, evaluation_trials=trials
        )
    trials = int(np.clip(2 ** round(np.log2(_ITERATION_FRAMES / spec.trial_steps)), 32, 512))
    frames = _ITERATIONS * _ITERATION_FRAMES * difficulty(spec)
    return RunConfig(
        frames=int(round(frames, -5)), trials_per_iteration=trials, evaluation_trials=2 * trials
    )


def for_speed(spec: Spec) -> Settings:
    if is_maze(spec):
        return until_a_plateau(spec)
    return {
        **until_a_plateau(spec),
        "run.overlap": True,
        "ppo.momentum": lagged_momentum(ppo_defaults(spec).minibatches),
        "run.batch_steps": _ITERATION_FRAMES,
        "ppo.trim_padding": True,
        "ppo.orthogonal": 1.5,
    }


def ppo_defaults(spec: Spec) -> PPOConfig:
    if is_maze(spec):
        minibatches = 4 if run_defaults(spec).trials_per_iteration > 8 else 2
        return PPOConfig(
            learning_rate=2e-3,
            epochs=3 if minibatches == 4 else 4,
            minibatches=minibatches,
            discount=0.97,
            gae_lambda=0.9,
            entropy_weight=0.02,
            final_entropy=0.0,
            trim_padding=True,
        )
    discrete = all(spec.action_categories)
    # Long trials make large batches. Those need more, and so smaller, steps: on the pendulum,
    # four large ones stall.
    batch = run_defaults(spec).trials_per_iteration * spec.trial_steps
    minibatches = int(np.clip(2 ** round(np.log2(batch / _MINIBATCH_FRAMES)), 4, 16))
    return PPOConfig(
        learning_rate=3e-3 if is_small(spec) and minibatches == 4 else 1.5e-3,
        minibatches=minibatches,
        discount=round(float(np.clip(1 - 1 / spec.trial_steps, 0.97, 0.99)), 4),
        gae_lambda=0.8 if discrete else 0.9,
        entropy_weight=0.05 if discrete else 0.02,
        final_entropy=0.0,
        action_prior=0.3,
    )


def policy_defaults(spec: Spec, *inputs: InputName) -> PolicyConfig:
    if is_maze(spec):
        return PolicyConfig(inputs=inputs, layers=(64,), vision="convolution")
    return PolicyConfig(inputs=inputs, layers=(48, 48) if is_small(spec) else (128, 128))


def belief_defaults(spec: Spec) -> BeliefConfig:
    config = BeliefConfig(buffer_trials=buffer_trials(spec), kl_weight=0.02, policy_gradient=True)
    return (
        replace(config, buffer_trials=128, batch_trials=8, updates=1) if is_maze(spec) else config
    )


def belief_agent_defaults(spec: Spec) -> BeliefAgentConfig:
    return BeliefAgentConfig(
        run=run_defaults(spec),
        policy=policy_defaults(spec, "state", "clock", "belief", "memory"),
        ppo=ppo_defaults(spec),
        encoder=encoder_defaults(spec),
        decoder=DecoderConfig(state_target="next_state" if is_maze(spec) else "change"),
        belief=belief_defaults(spec),
    )
