"""The steps that the updates of the PPO methods are made of."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from beliefrl.agents.learner import AnnealingLearner, AnyBonus
from beliefrl.agents.policy import vae_update
from beliefrl.agents.ppo_policy import PPOPolicy
from beliefrl.core.method import Metrics, Phase, Traits
from beliefrl.core.trials import Trials, flattened, real_trials, with_length
from beliefrl.nets.inputs import FROM_ENCODER
from beliefrl.nets.layers import Module, parameter
from beliefrl.nets.normaliser import RunningMeanStd
from beliefrl.rl import ppo
from beliefrl.rl.buffer import Buffer
from beliefrl.rl.optimiser import AdamState, adam_state
from beliefrl.rl.risk import RiskCritic


class PPOState(NamedTuple):
    adam: AdamState
    return_moments: RunningMeanStd
    risk: RiskCritic | None = None


class BeliefState(Module):
    stored_as: ClassVar = {"buffer": "buffers.0"}
    adam: AdamState
    buffer: Buffer
    task_moments: RunningMeanStd


class OnPolicyState(Module):
    stored_as: ClassVar = {"ppo": "branches.0"}
    policy: Any
    ppo: PPOState
    belief: Any
    """A `BeliefState`, or None without a belief model."""
    frames: Float[Array, ""]
    bonus: AnyBonus | None


S = TypeVar("S", bound=OnPolicyState)


class OnPolicyLearner(AnnealingLearner, ABC):
    """A method that learns by PPO derives from this, and writes its `update` from these steps."""

    policy_class: ClassVar[type[PPOPolicy]] = PPOPolicy

    @property
    def traits(self) -> Traits:
        carries = self.policy_class.unrolled is PPOPolicy.unrolled
        return super().traits._replace(carries=carries)

    @abstractmethod
    def update(self, state: Any, trials: Trials, key: PRNGKeyArray) -> tuple[Any, Metrics]: ...

    def improve_policy(
        self, state: S, trials: Trials, key: PRNGKeyArray, real: Trials | None = None
    ) -> tuple[S, Metrics]:
        """PPO on one batch. `real` has the real rewards, if `trials` has imagined ones."""
        state, batch, bonus_metrics = self.estimate_advantages(state, trials, key, real or trials)
        state, ppo_metrics = self.ppo_update(state, trials, batch, key)
        return state, bonus_metrics | ppo_metrics

    def update_normalisers(
        self, state: S, trials: Trials, behaviour: PPOPolicy, ignored: tuple[str, ...] = ()
    ) -> S:
        """Update the running means and variances; after PPO, whose ratios must start at 1."""
        policy = state.policy.with_input_moments(
            behaviour.inputs_along(trials), trials.valid, ignored
        )
        return self.count(state, trials).replace(policy=policy.with_step_moments(trials))

    def store(self, state: S, trials: Trials) -> S:
        """Keep the real trials for the belief model."""
        buffer = state.belief.buffer.add(trials, real_trials(trials))
        task_moments = state.belief.task_moments.update(trials.task, trials.valid[:, 0])
        return state.replace(belief=state.belief.replace(buffer=buffer, task_moments=task_moments))

    def improve_belief(self, state: S, fresh: Trials, key: PRNGKeyArray) -> tuple[S, Metrics]:
        """A few gradient steps on the ELBO, on stored trials resized to the length of `fresh`."""
        (sample_key, loss_key), config = jax.random.split(key), self.config.belief
        drawn = self.sample(state, sample_key, (config.updates, config.batch_trials))
        drawn = drawn._replace(task=state.belief.task_moments.standardise(drawn.task))
        batches = with_length(drawn, fresh.valid.shape[1])
        policy, adam, metrics = vae_update(
            state.policy, state.belief.adam, batches, self.progress(state), loss_key
        )
        return state.replace(policy=policy, belief=state.belief.replace(adam=adam)), metrics

    def sample(self, state: Any, key: PRNGKeyArray, shape: tuple[int, int]) -> Trials:
        return state.belief.buffer.sample(key, shape)

    def estimate_advantages(
        self, state: S, trials: Trials, key: PRNGKeyArray, real: Trials
    ) -> tuple[S, ppo.Batch, Metrics]:
        policy, paid = state.policy, trials
        metrics: Metrics = {}
        if state.bonus is not None:
            surprise = policy.surprise(real.extras.memory, real.steps)
            key = jax.random.fold_in(key, 2)
            bonus, intrinsic, metrics = state.bonus.intrinsic_reward(
                policy.normaliser, real, self.progress(state), key, surprise
            )
            state, paid, real = state.replace(bonus=bonus), *map(intrinsic.added_to, (trials, real))
        returns = ppo.track_returns(self.config.ppo, state.ppo.return_moments, real)
        state = state.replace(ppo=state.ppo._replace(return_moments=returns))
        batch = self.targets(policy, trials, paid, returns, self.progress(state))
        advantage, risk = batch.advantage, state.ppo.risk
        if risk is not None:
            x = jnp.concatenate([batch.inputs[name] for name in policy.input_sizes()], axis=-1)
            risk, costs = risk.advantages(x, trials, self.config.ppo.discount, self.spec.continuing)
            state = state.replace(ppo=state.ppo._replace(risk=risk))
            advantage = ppo.standardised(advantage - costs, trials.valid)
        if self.spec.continuing:
            explores = policy.for_action(trials.extras.noise).any(axis=-1)
            advantage = ppo.against_twins(advantage, trials.valid, explores)
        batch = batch._replace(advantage=advantage)
        if self.config.run.overlap:
            batch = ppo.decoupled(batch._replace(log_prob=trials.extras.log_prob), batch.log_prob)
        return state, batch, metrics

    def targets(
        self,
        policy: PPOPolicy,
        trials: Trials,
        paid: Trials,
        returns: RunningMeanStd,
        progress: ArrayLike = 0.0,
    ) -> ppo.Batch:
        """The batch for PPO, with axes (trial, time). `paid` has the rewards to learn from."""
        config = self.config
        notes = trials.extras
        inputs = policy.scaled(policy.inputs_along(trials))
        if config.run.overlap and config.is_recurrent:
            distribution, value, _ = policy.evaluate_sequences(policy.ppo_params, trials)
        else:
            distribution, value = policy.decide(inputs, policy.slots_along(trials))
        final_value = None
        if config.bootstraps:
            percept = policy.percept(trials, after=True)
            final_inputs = policy.inputs(policy.after_each_step(trials), percept, notes.noise)
            slots = policy.slots_along(trials, after=True)
            _, final_value = policy.decide(policy.scaled(final_inputs), slots)
        steps_left = self.spec.max_episode_steps - 1 - notes.memory.clock[..., 0]
        advantage, target = ppo.estimate(
            config.ppo, paid, returns, value, final_value, steps_left, progress
        )
        action = notes.sampled_action
        log_prob = distribution.log_prob(action) if config.run.overlap else notes.log_prob
        return ppo.Batch(inputs, action, log_prob, value, advantage, target, trials.valid)

    def ppo_update(
        self, state: S, trials: Trials, batch: ppo.Batch, key: PRNGKeyArray
    ) -> tuple[S, Metrics]:
        """PPO's epochs. Minibatches are whole trials for a recurrent policy, and else steps."""
        policy, config, run = state.policy, self.config.ppo, self.config.run
        evaluate = policy.evaluate_sequences if self.config.is_recurrent else policy.evaluate_steps
        batch = batch._replace(inputs=trials) if self.config.is_recurrent else flattened(batch)
        if run.batch_steps and trials.valid.shape[1] < self.spec.trial_steps:
            config = ppo.for_short_trials(config, trials.valid.size, run.overlap)
        params, adam, metrics = ppo.improve(
            config, evaluate, policy.ppo_params, state.ppo.adam, batch, self.progress(state), key
        )
        policy = policy.with_params(params)
        if policy.sharpness is not None:
            policy = policy.replace(sharpness=ppo.sharpness(config, self.progress(state)))
        return state.replace(policy=policy, ppo=state.ppo._replace(adam=adam)), metrics

    @property
    def phases(self) -> tuple[Phase, ...]:
        belief, trims = self.config.belief, self.config.ppo.trim_padding
        shapes = {"trims": trims, "widens": trims and self.takes_wider_batches}
        shapes["widens"] &= not self.spec.continuing
        return (
            Phase("measure", self.measure, 1, **shapes),
            Phase("pretrain", self.pretrain, belief.pretrain_frames if belief else 0, **shapes),
            Phase("train", self.update, math.inf, **shapes),
        )

    @property
    def takes_wider_batches(self) -> bool:
        return True

    def measure(self, state: S, trials: Trials, key: PRNGKeyArray) -> tuple[S, Metrics]:
        """The first batch only fits the normalisers. The belief model read it unscaled, so its
        outputs depend on the user's units and are left out."""
        state = self.update_normalisers(state, trials, state.policy, ignored=FROM_ENCODER)
        return self.store(state, trials) if state.belief else state, {}

    def pretrain(self, state: S, trials: Trials, key: PRNGKeyArray) -> tuple[S, Metrics]:
        state = self.store(self.update_normalisers(state, trials, state.policy), trials)
        return self.improve_belief(state, trials, key)

    def init(self, rng: np.random.Generator) -> OnPolicyState:
        policy, belief = self.policy_class(rng, self.config, self.spec), None
        if self.config.belief is not None:
            (buffer,) = self.buffers(self.config.run.trials_per_iteration)
            tasks = self.spec.task_size
            belief = BeliefState(adam_state(policy.vae_params), buffer, RunningMeanStd.unit(tasks))
        ppo_state = PPOState(adam_state(policy.ppo_params), RunningMeanStd.unit(1))
        bonus = self.new_bonus(rng, policy.normaliser)
        return OnPolicyState(policy, ppo_state, belief, parameter(np.zeros(())), bonus)

    def under_limits(self, state: S, rng: np.random.Generator) -> S:
        risk = RiskCritic(rng, sum(state.policy.input_sizes().values()))
        return state.replace(ppo=state.ppo._replace(risk=risk))

    def lengthened(self, state: S, steps: int) -> S:
        belief = state.belief and state.belief.replace(buffer=state.belief.buffer.lengthened(steps))
        return state.replace(belief=belief)

    def buffers(self, *sizes: int) -> list[Buffer]:
        """One buffer for each behaviour policy, sized in proportion to its share of a batch."""
        length = 1 if self.config.ppo.trim_padding else None
        batches = math.ceil(self.config.belief.buffer_trials / sum(sizes))
        return [Buffer.of_trials(self.spec, size * batches, length) for size in sizes]

    def policy(self, state: OnPolicyState) -> PPOPolicy:
        return state.policy
