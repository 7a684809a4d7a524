"""Hindsight: imitate the logged controller, and improve on it as far as its logs allow."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.agents.config import OnPolicyConfig
from beliefrl.agents.defaults import encoder_defaults, plant_encoder, policy_defaults, trials_for
from beliefrl.agents.imitation import distance, imitation_error
from beliefrl.agents.learner import AgentLearner
from beliefrl.agents.ppo_policy import PPOPolicy
from beliefrl.core.method import Method, Metrics, Phase, RunConfig, Traits
from beliefrl.core.trials import Trials, in_batches
from beliefrl.envs.spec import Spec, is_all_real
from beliefrl.errors import UsageError
from beliefrl.logs.control_law import LawConfig
from beliefrl.methods.hindsight.law import KeptLaw
from beliefrl.methods.hindsight.plant import Member, ModelConfig, Plant
from beliefrl.methods.hindsight.replay import Stretches, replay
from beliefrl.nets.layers import Module, parameter
from beliefrl.rl.bonus import BonusConfig
from beliefrl.rl.optimiser import (
    Adam,
    AdamState,
    Params,
    adam_state,
    annealed,
    descend,
    progress_between,
)
from beliefrl.rl.ppo import PPOConfig
from beliefrl.settings.tree import NOT_A_SETTING
from beliefrl.settings.values import Count, Fraction, Frames, NonNegative, Positive, Rare

_WINDOWS = 2
"""Windows of a continuing job in one trial, so that the agent learns to run past the first."""
_MOST_GUIDED = 8
_OVERSHOOT = 0.01


@dataclass(frozen=True, kw_only=True)
class ImitationConfig:
    frames: Frames[Count] = 500_000
    """Logged steps that it imitates before it learns in replays."""
    learning_rate: Positive = 4e-3
    """Adam's step size, which falls linearly to zero."""
    batch_trials: Rare[Count] = 16
    """Stretches of log in each gradient step."""


@dataclass(frozen=True, kw_only=True)
class ImprovementConfig:
    dither: tuple[Fraction, ...] = ()
    """How much the logged actions vary by chance, as a share of each one's range. With none, the
    replays only teach the agent to keep to the logs. Judged from the logs."""
    faithfulness: Rare[NonNegative] = 10.0
    """With no dither: the cost of straying by half an action's range, in the units of `caution`."""
    caution: NonNegative = 1e-3
    """The cost of straying from the logged action by one dither, in standard deviations of a step's
    reward. It grows with the square."""
    mismatch: NonNegative = 0.2
    """In replays, each unit's actuator is off by about this share in its gain, and by as many half
    ranges in its offset. It stands for the units that were not logged."""
    learning_rate: Positive = 2e-3
    """Adam's step size, which falls linearly to zero."""
    batch_trials: Rare[Count] = 16
    """Stretches of log in each gradient step."""


@dataclass(frozen=True, kw_only=True)
class HindsightConfig(OnPolicyConfig):
    model: ModelConfig = field(default_factory=ModelConfig)
    imitation: ImitationConfig = field(default_factory=ImitationConfig)
    improvement: ImprovementConfig = field(default_factory=ImprovementConfig)
    law: Rare[LawConfig] = field(default_factory=LawConfig)
    # It has the policy of the PPO methods, and neither PPO nor a bonus.
    ppo: PPOConfig = field(default_factory=lambda: PPOConfig(minibatches=1), metadata=NOT_A_SETTING)
    bonus: BonusConfig = field(default_factory=BonusConfig, metadata=NOT_A_SETTING)

    @property
    def phase_ends(self) -> tuple[int, int]:
        """The frames at which the model, and then imitation, are done."""
        if not self.model.frames:
            return 0, self.run.frames
        return self.model.frames, self.model.frames + self.imitation.frames

    def check(self, spec: Spec) -> None:
        super().check(spec)
        if self.is_keyed or self.policy_inputs & {"task", "exact_belief"}:
            raise UsageError("hindsight has no keyed memory, and cannot read the task.")
        if not self.model.frames:
            return
        dither = self.improvement.dither
        size, others = len(spec.observation_categories), self.model.replayed + self.model.derived
        if not is_all_real(spec):
            raise UsageError(
                "The model needs real actions and observations. Set model.frames to 0."
            )
        if len(dither) not in (0, 1, len(spec.action_categories)) or not all(dither):
            raise UsageError("improvement.dither takes a number above 0, or one for each action.")
        if len(set(others)) != len(others) or len(others) >= size or max(others, default=0) >= size:
            raise UsageError(
                f"model.replayed and model.derived must name different entries below {size}, and "
                "leave one to predict."
            )
        if self.phase_ends[1] >= self.run.frames:
            raise UsageError("model.frames and imitation.frames must leave some of run.frames.")
        if self.model.lags >= spec.trial_steps:
            raise UsageError(f"model.lags must be below a trial's {spec.trial_steps} steps.")


class HindsightState(Module):
    policy: PPOPolicy
    imitation_adam: AdamState
    improvement_adam: AdamState
    plant: Any
    """A `Plant`, or None where it only imitates."""
    plant_adam: AdamState | None
    frames: Float[Array, ""]


class Hindsight(AgentLearner):
    """Offline RL from one controller's logs: fit a model, imitate, then improve in replays."""

    @property
    def traits(self) -> Traits:
        return super().traits._replace(windows=_WINDOWS)

    @property
    def phases(self) -> tuple[Phase, ...]:
        model, imitation = self.config.phase_ends
        if not model:
            return Phase("measure", self.measure, 1), Phase("imitate", self.imitate)
        return (
            Phase("measure", self.measure, 1),
            Phase("model", self.learn_model, model),
            Phase("imitate", self.imitate, imitation),
            Phase("improve", self.improve),
        )

    def measure(
        self, state: HindsightState, trials: Trials, key: PRNGKeyArray
    ) -> tuple[HindsightState, Metrics]:
        plant = state.plant and state.plant.measured(*self._stretches(state, trials))
        policy = state.policy.with_step_moments(trials)
        return self.count(state, trials).replace(policy=policy, plant=plant), {}

    def learn_model(
        self, state: HindsightState, trials: Trials, key: PRNGKeyArray
    ) -> tuple[HindsightState, Metrics]:
        """1. Fit the ensemble to the logs."""
        config, plant = self.config.model, state.plant

        def loss(params: Params, batch: Trials) -> tuple[Array, Metrics]:
            losses = self._model_losses(state, Member(**params), batch)
            return losses["loss/dynamics"] + losses["loss/reward"], losses

        progress = progress_between(state.frames, 0, config.frames)
        options = Adam(annealed(config.learning_rate, 0, progress), max_grad_norm=1.0)
        batches = _in_batches(trials, config.batch_trials)
        assert state.plant_adam is not None
        params, adam, metrics = descend(
            loss, plant.members._asdict(), state.plant_adam, batches, options
        )
        plant = plant.replace(members=Member(**params))
        return self.count(state, trials).replace(plant=plant, plant_adam=adam), metrics

    def imitate(
        self, state: HindsightState, trials: Trials, key: PRNGKeyArray
    ) -> tuple[HindsightState, Metrics]:
        """2. Act as the logged controller did."""
        config = self.config.imitation

        def loss(params: Params, batch: Trials) -> tuple[Array, Metrics]:
            error = self._imitation_error(state.policy.with_params(params), batch)
            return error, {"loss/imitation": error}

        progress = progress_between(state.frames, *self.config.phase_ends)
        options = Adam(annealed(config.learning_rate, 0, progress), 1.0, orthogonal=1.0)
        batches = _in_batches(trials, config.batch_trials)
        params, adam, metrics = descend(
            loss, state.policy.ppo_params, state.imitation_adam, batches, options
        )
        policy = state.policy.with_params(params)
        return self.count(state, trials).replace(policy=policy, imitation_adam=adam), metrics

    def improve(
        self, state: HindsightState, trials: Trials, key: PRNGKeyArray
    ) -> tuple[HindsightState, Metrics]:
        """3. Follow the gradient of the replayed return, less a cost for straying from the logs."""
        config, plant = self.config.improvement, state.plant
        scale = state.policy.normaliser.reward_moments.std[0]

        def loss(params: Params, drawn: tuple[Trials, PRNGKeyArray]) -> tuple[Array, Metrics]:
            logged, (which, noise) = self._stretches(state, drawn[0]), jax.random.split(drawn[1])
            number = jax.random.randint(which, (), 0, self._trainers)
            member = jax.tree.map(lambda leaf: leaf[number], plant.members)
            policy = state.policy.with_params(params)
            own, excess = replay(plant, member, policy, logged, noise, config.mismatch)
            lead = logged.mean(own.reward - logged.steps.reward)
            stray = logged.mean(distance(policy, own.action + excess, logged.steps.action))
            cost = config.faithfulness * stray
            if config.dither:
                dithers = (own.action - logged.steps.action) / jnp.array([[config.dither]]) / 2
                # Beyond a limit, nothing else has a gradient.
                costs = config.caution * dithers**2 + _OVERSHOOT * excess**2
                cost = logged.mean(costs.mean(axis=-1))
            returns = {
                "replay/lead": lead,
                "replay/logged": logged.mean(logged.steps.reward),
            }
            metrics = {name: x * self.spec.trial_steps for name, x in returns.items()}
            return cost - lead / scale, metrics | {"replay/stray": stray}

        progress = progress_between(state.frames, self.config.phase_ends[1], self.config.run.frames)
        options = Adam(annealed(config.learning_rate, 0, progress), 1.0, orthogonal=1.0)
        batches = _in_batches(trials, config.batch_trials)
        drawn = batches, jax.random.split(key, len(batches.valid))
        params, adam, metrics = descend(
            loss, state.policy.ppo_params, state.improvement_adam, drawn, options
        )
        policy = state.policy.with_params(params)
        return self.count(state, trials).replace(policy=policy, improvement_adam=adam), metrics

    def assess(self, state: HindsightState, trials: Trials, key: PRNGKeyArray) -> Metrics:
        losses = self._model_losses(state, state.plant.members, trials) if state.plant else {}
        return losses | {"loss/imitation": self._imitation_error(state.policy, trials)}

    @property
    def replays_from(self) -> int | None:
        config = self.config
        return config.phase_ends[1] if config.improvement.dither and config.model.frames else None

    def replayed(self, state: HindsightState, trials: Trials) -> tuple[Trials, Trials]:
        logged = self._stretches(state, trials)

        def by(member: Member) -> Trials:
            steps = replay(state.plant, member, state.policy, logged, None).steps
            return trials._replace(steps=steps, valid=logged.valid, info={})

        judges = jax.tree.map(lambda leaf: leaf[self._trainers :], state.plant.members)
        real = trials._replace(steps=logged.steps, valid=logged.valid, info={})
        return real, jax.lax.map(by, judges)

    def init(self, rng: np.random.Generator) -> HindsightState:
        policy = PPOPolicy(rng, self.config, self.spec)
        plant = Plant(rng, self.config.model, self.spec) if self.config.model.frames else None
        imitation, improvement = (adam_state(policy.ppo_params) for _ in range(2))
        model = adam_state(plant.members) if plant else None
        return HindsightState(policy, imitation, improvement, plant, model, parameter(np.zeros(())))

    def policy(self, state: HindsightState) -> PPOPolicy:
        return state.policy

    @property
    def _trainers(self) -> int:
        return self.config.model.members // 2

    def _stretches(self, state: HindsightState, trials: Trials) -> Stretches:
        return Stretches.of(state.plant, trials, self.spec.continuing)

    def _model_losses(self, state: HindsightState, members: Member, trials: Trials) -> Metrics:
        logged = self._stretches(state, trials)
        fits = jax.vmap(lambda member: state.plant.fits(member, *logged))(members)
        dynamics, reward = (x.loss.mean(axis=0).sum() / logged.size for x in fits)
        return {"loss/dynamics": dynamics, "loss/reward": reward}

    def _imitation_error(self, policy: PPOPolicy, trials: Trials) -> Array:
        """A stretch from the middle of a run hides the controller's state, such as its integral,
        until some of its actions are seen."""
        rows, time = np.indices(trials.valid.shape)
        guided = time < (1 + rows % _MOST_GUIDED) * self.spec.continuing
        return imitation_error(policy, trials, jnp.asarray(guided)).mean(where=trials.valid)


def _in_batches(trials: Trials, size: int) -> Trials:
    return in_batches(trials, max(1, len(trials.valid) // size), size)


def defaults(spec: Spec) -> HindsightConfig:
    steps = spec.trial_steps * (_WINDOWS if spec.continuing else 1)
    batch = int(np.clip(3200 // steps, 8, 64))
    trials = batch * max(2, trials_for(spec, 25_600 * spec.trial_steps // steps) // batch)
    frames = max(batch * steps, 3200) // 3200 * 1_000_000
    inputs: Any = ("state", "memory") if spec.continuing else ("state", "clock", "memory")
    encoder = replace(encoder_defaults(spec), previous_embedding=16, **plant_encoder(spec))
    return HindsightConfig(
        run=RunConfig(frames=10 * frames, trials_per_iteration=trials, evaluation_trials=128),
        policy=policy_defaults(spec, *inputs),
        encoder=encoder,
        model=ModelConfig(frames=4 * frames * is_all_real(spec), batch_trials=batch // 2),
        imitation=ImitationConfig(frames=frames // 2, batch_trials=batch),
        improvement=ImprovementConfig(batch_trials=batch),
    )


HINDSIGHT = Method(
    summary="imitates one logged controller, and improves on it in replays [needs --data]",
    defaults=defaults,
    build=lambda config, spec: (
        KeptLaw(config.law, spec) if config.law.gains else Hindsight(config, spec)
    ),
    from_logs=True,
)
