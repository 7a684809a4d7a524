"""The settings for a family that nobody has tuned, from its spaces and its trial length."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from beliefrl.agents.config import OnPolicyConfig
from beliefrl.belief.decoders import DecoderConfig
from beliefrl.belief.encoder import EncoderConfig
from beliefrl.belief.model import BeliefConfig
from beliefrl.core.method import RunConfig, Settings
from beliefrl.envs.spec import Spec
from beliefrl.nets.actor_critic import PolicyConfig
from beliefrl.nets.inputs import InputName
from beliefrl.nets.keyed import slot_count
from beliefrl.nets.observations import WINDOW
from beliefrl.rl.ppo import PPOConfig, lagged_momentum

_BUFFER_BYTES, _ITERATION_FRAMES, _ITERATIONS = 64e6, 4096, 400
_MINIBATCH_FRAMES, _MAZE_ITERATION_FRAMES = 1024, 10_000
_SHORT_TRIAL, _LONG_TRIAL, _FEW_ACTIONS = 50, 256, 3
_LONGEST_FOR_A_GRU = 1000
_FINE_FRAMES, _MOST_FRAMES = 3_200_000, 10_000_000
"""Frame budgets, for short and for long trials, where the return converges slowly."""
_PLANT_FRAMES = 4_000_000


def is_small(spec: Spec) -> bool:
    return len(spec.observation_categories) <= 12 and len(spec.action_categories) <= _FEW_ACTIONS


def is_maze(spec: Spec) -> bool:
    """Whether it shows a grid of symbols, as MiniGrid does. Such rewards are mostly sparse."""
    return min(spec.grid or [0]) >= WINDOW and all(spec.observation_categories)


def difficulty(spec: Spec) -> float:
    """Longer trials and more actions need more frames, but far from in proportion."""
    return (max(1, spec.trial_steps / 64) * max(1, len(spec.action_categories) / 2)) ** 0.5


def until_a_plateau(spec: Spec) -> Settings:
    return {"run.stop": "plateau"}


def step_bytes(spec: Spec) -> int:
    return 4 * (2 * len(spec.observation_categories) + len(spec.action_categories) + 2)


def buffer_trials(spec: Spec) -> int:
    return int(np.clip(_BUFFER_BYTES / (step_bytes(spec) * spec.trial_steps), 1, 4096))


def encoder_defaults(spec: Spec) -> EncoderConfig:
    if is_maze(spec):
        return EncoderConfig(change_embedding=0)
    return EncoderConfig(hidden_size=32 if is_small(spec) else 64)


def td_discount(spec: Spec) -> float:
    return round(float(np.clip(1 - 1 / spec.max_episode_steps, 0.9, 0.99)), 4)


def search_discount(spec: Spec) -> float:
    """A search needs a shorter horizon than the episode's, and errors grow with it."""
    return round(float(np.clip(1 - 4 / spec.max_episode_steps, 0.9, 0.97)), 3)


def trials_for(spec: Spec, frames: int) -> int:
    return math.ceil(frames / spec.trial_steps)


def layers_for(spec: Spec) -> tuple[int, ...]:
    return (64, 64) if is_small(spec) else (128, 128)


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


def for_memory(spec: Spec) -> Settings:
    """Untuned settings for agents whose policy loss trains the memory: VariBAD and RL²."""
    if is_maze(spec):
        return {**for_speed(spec), **_for_plants(spec)}
    # A GRU learns more from order, but is slow over a minibatch of a few long trials.
    recurrence = "linear" if spec.trial_steps > _LONG_TRIAL else "gru"
    # The pool alone keeps two or three options apart, at less cost.
    keyed = slot_count(spec) > (0 if all(spec.state_categories) else _FEW_ACTIONS)
    settings = {
        **for_speed(spec),
        "encoder.cell": f"{recurrence}+{'keyed' if keyed and spec.shows_reward else 'pooled'}",
        "encoder.previous_embedding": 16,
        "bonus.kind": "rare",
        **_for_tables(spec),
        **_for_real_actions(spec),
    }
    return {**settings, **_for_plants(spec)}


def for_belief(spec: Spec) -> Settings:
    """For VariBAD, whose encoder has two losses."""
    settings = for_memory(spec)
    if is_maze(spec) or spec.continuing or any(spec.action_categories):
        return settings
    if _has_many_joints(spec):
        # The policy's gradient unsettles the memory on some seeds.
        own = {"belief.policy_gradient": False, "belief.updates": 4, "belief.batch_trials": 8}
        return {**settings, **own}
    # In long trials PPO bends the belief to its own use, the ELBO pulls it back outside the trust
    # region, and the return swings. In short ones that gradient helps a little.
    return {**settings, "belief.detached": True} if spec.trial_steps > _SHORT_TRIAL else settings


def plant_encoder(spec: Spec) -> dict[str, Any]:
    """Changes to `encoder_defaults` for a regulator."""
    # Narrow enough for a microcontroller's flash, and no worse for it.
    narrow = {"state_embedding": 16, "action_embedding": 8} if is_small(spec) else {}
    return narrow | ({"time_constant": _time_constant(spec)} if spec.continuing else {})


def _time_constant(spec: Spec) -> int:
    """Short enough to settle within a window. A slower memory keeps drifting through a long calm,
    and on a motor it then raises its gain until the loop oscillates."""
    return max(8, spec.trial_steps // 6)


def _for_plants(spec: Spec) -> Settings:
    """Settings for a continuing job or a changing task. Pooling never forgets, so it is off."""
    if not spec.continuing:
        return {"encoder.cell": "gru"} if spec.change_every else {}
    if any(spec.action_categories) or _has_many_joints(spec):
        return {"encoder.cell": "gru", "encoder.time_constant": _time_constant(spec)}
    window = spec.trial_steps
    return {
        "encoder.cell": "gru",
        **{f"encoder.{name}": x for name, x in plant_encoder(spec).items()},
        # Holding a set point finely is learned last, and looks like a plateau beside early gains.
        "run.stop": "frames",
        "run.frames": _PLANT_FRAMES,
        "policy.initial_log_std": -1.0,
        "ppo.entropy_weight": 0.005,
        "ppo.learning_rate": 2e-3,
        "ppo.least_exploring": 0.1,
        "ppo.discount": round(float(np.clip(1 - 5 / window, 0.9, 0.998)), 4),
        "ppo.gae_lambda": round(float(np.clip(1 - 20 / window, 0.8, 0.98)), 3),
    }


def _has_many_joints(spec: Spec) -> bool:
    return not any(spec.action_categories) and len(spec.action_categories) > _FEW_ACTIONS


def _for_tables(spec: Spec) -> Settings:
    """For discrete states and actions, and for bandits that show a placeholder."""
    is_bandit = spec.max_episode_steps == 1 or spec.state_categories == (0,)
    states = math.prod(spec.state_categories) or is_bandit
    steps, slots = spec.trial_steps, states * slot_count(spec)
    if steps <= _SHORT_TRIAL or not slots:
        return {}
    # The last hundredth of the return comes slowly, and is what published tables compare.
    settings: dict[str, Any] = {"run.plateau_rise": 0.005}
    if steps < 2 * max(slots, _SHORT_TRIAL):
        if steps > _LONG_TRIAL:
            return settings | {"run.frames": min(_MOST_FRAMES, 12_000 * steps)}
        return settings | ({"run.frames": _FINE_FRAMES} if steps >= 2 * slots else {})
    # Each choice comes up again and again, so trying one pays over the whole rest of the trial.
    # With nearer credit a policy explores only by its noise, and does badly without it. Elsewhere
    # far credit only adds noise: it halves the return on key-door.
    return settings | {
        "run.frames": _MOST_FRAMES if steps > _LONG_TRIAL else _FINE_FRAMES,
        "ppo.discount": round(min(1 - 1 / steps, 0.999), 4),
        "ppo.gae_lambda": round(float(np.clip(1 - 40 / steps, 0.8, 0.96)), 3),
        "ppo.final_lambda": round(min(1 - 5 / steps, 0.995), 3),
        "ppo.entropy_weight": 0.02 if steps > _LONG_TRIAL else 0.05,
        "ppo.sharpening": float(min(steps // 50, 6)),
    }


def _for_real_actions(spec: Spec) -> Settings:
    if any(spec.action_categories):
        return {}
    if not _has_many_joints(spec):
        # Later episodes pay for a good search in the first, which is learned last.
        frames = max(run_defaults(spec).frames, _FINE_FRAMES * min(spec.episodes_per_trial, 2))
        # In short trials the coarse part is learned at once, and makes the rest look flat.
        is_short = spec.trial_steps <= _SHORT_TRIAL
        return {"run.plateau_rise": 0.005} if is_short else {"run.frames": frames}
    # The entropy bonus is a sum over joints, and with many it would keep all of them noisy.
    # A gait is learned less surely with a pool in the memory, or with data one update behind.
    return {
        "run.overlap": False,
        "ppo.momentum": 0.9,
        "ppo.minibatches": 8,
        "ppo.learning_rate": 2e-3,
        "ppo.orthogonal": 1.0,
        "ppo.entropy_weight": 0.004,
        "ppo.discount": 0.97,
        "ppo.epochs": 4,
        "policy.layers": (64, 64),
        "policy.initial_log_std": -0.5,
        "encoder.cell": "gru" if spec.trial_steps <= _LONGEST_FOR_A_GRU else "linear",
        "encoder.hidden_size": 32,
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


def ppo_agent_defaults(spec: Spec, *inputs: InputName) -> dict[str, Any]:
    """The sections that every PPO method has."""
    policy = policy_defaults(spec, *inputs)
    return {"run": run_defaults(spec), "policy": policy, "ppo": ppo_defaults(spec)}


def belief_agent_defaults(spec: Spec) -> OnPolicyConfig:
    return OnPolicyConfig(
        **ppo_agent_defaults(spec, "state", "clock", "belief", "memory"),
        encoder=encoder_defaults(spec),
        decoder=DecoderConfig(state_target="next_state" if is_maze(spec) else "change"),
        belief=belief_defaults(spec),
    )
