"""The settings for a family that nobody has tuned, from its spaces and its trial length."""

import numpy as np

from beliefrl.envs.spec import Spec
from beliefrl.learners.belief import BeliefConfig
from beliefrl.learners.ppo import PPOConfig
from beliefrl.methods.base import RunConfig
from beliefrl.nets.actor_critic import InputName, PolicyConfig
from beliefrl.nets.encoder import EncoderConfig

_ITERATION_FRAMES, _ITERATIONS, _BUFFER_BYTES = 4096, 400, 64e6
_MINIBATCH_FRAMES = 1024


def run_defaults(spec: Spec) -> RunConfig:
    trials = int(np.clip(2 ** round(np.log2(_ITERATION_FRAMES / spec.trial_steps)), 32, 512))
    # Longer trials and more actions need more frames, but far from in proportion.
    difficulty = max(1, spec.trial_steps / 64) * max(1, len(spec.action_categories) / 2)
    frames = _ITERATIONS * _ITERATION_FRAMES * difficulty**0.5
    return RunConfig(
        frames=int(round(frames, -5)), trials_per_iteration=trials, evaluation_trials=2 * trials
    )


def ppo_defaults(spec: Spec) -> PPOConfig:
    discrete = all(spec.action_categories)
    # Long trials make large batches. Those need more, and so smaller, steps: on the pendulum,
    # four large ones stall.
    batch = run_defaults(spec).trials_per_iteration * spec.trial_steps
    minibatches = int(np.clip(2 ** round(np.log2(batch / _MINIBATCH_FRAMES)), 4, 16))
    return PPOConfig(
        learning_rate=3e-3 if _is_small(spec) and minibatches == 4 else 1.5e-3,
        minibatches=minibatches,
        discount=round(float(np.clip(1 - 1 / spec.trial_steps, 0.97, 0.99)), 4),
        gae_lambda=0.8 if discrete else 0.9,
        entropy_weight=0.05 if discrete else 0.02,
        final_entropy=0.0,
        action_prior=0.3,
    )


def policy_defaults(spec: Spec, *inputs: InputName) -> PolicyConfig:
    return PolicyConfig(inputs=inputs, layers=(48, 48) if _is_small(spec) else (128, 128))


def encoder_defaults(spec: Spec) -> EncoderConfig:
    return EncoderConfig(hidden_size=32 if _is_small(spec) else 64)


def belief_defaults(spec: Spec) -> BeliefConfig:
    step_bytes = 4 * (2 * len(spec.observation_categories) + len(spec.action_categories) + 2)
    trials = int(np.clip(_BUFFER_BYTES / (step_bytes * spec.trial_steps), 1, 4096))
    return BeliefConfig(buffer_trials=trials, kl_weight=0.02, policy_gradient=True)


def _is_small(spec: Spec) -> bool:
    return len(spec.observation_categories) <= 12 and len(spec.action_categories) <= 3
