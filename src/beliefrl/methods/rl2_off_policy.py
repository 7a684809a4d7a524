"""Recurrent off-policy learning on whole trials (Ni et al., 2022)."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from beliefrl.agents.defaults import (
    difficulty,
    is_small,
    layers_for,
    search_discount,
    step_bytes,
    trials_for,
    until_a_plateau,
)
from beliefrl.agents.off_policy import OffPolicyState, OnlineLearner
from beliefrl.agents.off_policy_config import OffPolicyConfig, ReplayConfig
from beliefrl.agents.relabelling import drawn_steps, transitions_from
from beliefrl.belief.encoder import EncoderConfig
from beliefrl.core.method import Method, Metrics, Phase, RunConfig
from beliefrl.core.trials import Trials
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.nets.values import ValuePolicyConfig
from beliefrl.rl.algorithm import Batch, TDConfig, polyak
from beliefrl.rl.bonus import BonusConfig
from beliefrl.rl.dqn import DQNConfig
from beliefrl.rl.optimiser import (
    Adam,
    AdamState,
    Params,
    Tracked,
    adam_state,
    annealed,
    by_weight,
    descend_tracking,
)
from beliefrl.rl.sac import SACConfig
from beliefrl.settings.values import Count, NonNegative, Positive

_BUFFER_BYTES = 256e6


@dataclass(frozen=True, kw_only=True)
class RecurrentTDConfig:
    updates: Count = 16
    """Gradient steps of the memory in each iteration. td.updates more leave it as it is."""
    batch_trials: Count = 8
    """Trials that each of them reads."""
    memory_rate: Positive = 1.0
    """The memory's step size, as a share of td.learning_rate."""
    steps: Count = 2
    """Real rewards in each target, before it bootstraps."""
    orthogonal: NonNegative = 1.0
    """As ppo.orthogonal, in the memory's steps."""


@dataclass(frozen=True, kw_only=True)
class RecurrentOffPolicyConfig(OffPolicyConfig):
    recurrent: RecurrentTDConfig = field(default_factory=RecurrentTDConfig)

    def check(self, spec: Spec) -> None:
        super().check(spec)
        if self.bonus.kind not in ("none", "rare"):
            raise UsageError(f"rl2-off-policy cannot use bonus.kind = {self.bonus.kind}. Use rare.")


class RecurrentOffPolicy(OnlineLearner):
    """DQN or SAC on a memory that the critic's loss trains. For a slow simulator.

    The memory is always run afresh from the start of stored trials, so it is never stale.
    """

    def update(
        self, state: OffPolicyState, trials: Trials, key: PRNGKeyArray
    ) -> tuple[OffPolicyState, Metrics]:
        state, metrics = self.store(state, trials, key)
        memory_key, policy_key = jax.random.split(key)
        state = state.replace(policy=state.policy.replace(progress=self.progress(state)))
        state, remembered = self._improve_memory(state, memory_key)
        state, learned = self._improve_networks(state, policy_key)
        return state, metrics | remembered | learned

    def _improve_memory(self, state: Any, key: PRNGKeyArray) -> tuple[Any, Metrics]:
        """Gradient steps that unroll the memory on a few trials, and train it by the TD loss."""
        policy, config = state.policy, self.config.recurrent

        def loss(parts: Params, key: PRNGKeyArray, targets: Params) -> Any:
            draw_key, loss_key = jax.random.split(key)
            remembering = policy.with_params({"memory": parts["memory"]})
            batch = self._draw(state.replace(policy=remembering), draw_key, config.batch_trials, ())
            return *policy.algorithm.loss(parts, targets, batch, loss_key), None

        parts, keys = self._parts(state), jax.random.split(key, config.updates)
        state, moments, metrics = self._descend(state, loss, parts, state.belief_adam, keys)
        return state.replace(belief_adam=moments), metrics

    def _improve_networks(self, state: Any, key: PRNGKeyArray) -> tuple[Any, Metrics]:
        """Many cheap gradient steps with the memory frozen, after one unroll on many trials."""
        (draw_key, loss_key), updates = jax.random.split(key), self.config.td.updates
        batches = self._draw(state, draw_key, self.config.replay.batch_trials, (updates,))

        def loss(parts: Params, drawn: tuple[Batch, PRNGKeyArray], targets: Params) -> Any:
            return *state.policy.algorithm.loss(parts, targets, *drawn), None

        parts = state.critics | {"policy": state.policy.network}
        drawn = batches, jax.random.split(loss_key, updates)
        state, moments, metrics = self._descend(state, loss, parts, state.adam, drawn)
        return state.replace(adam=moments), metrics

    def _draw(self, state: Any, key: PRNGKeyArray, trials: int, shape: tuple[int, ...]) -> Batch:
        (trial_key, step_key), policy = jax.random.split(key), state.policy
        drawn = state.buffer.sample(trial_key, (trials,))
        paid = state.bonus and state.bonus.paid(policy.normaliser, drawn, policy.progress)
        first = drawn_steps(drawn, step_key, (*shape, self.config.td.batch_steps))
        return transitions_from(policy, drawn, first, self.config.recurrent.steps, paid)

    def _descend(
        self, state: Any, loss: Any, parts: Params, moments: AdamState, batches: Any
    ) -> tuple[Any, AdamState, Metrics]:
        td, policy, config = self.config.td, state.policy, self.config.recurrent

        def follow(targets: Params, parts: Params, _: Array) -> Params:
            return polyak(targets, {name: parts[name] for name in targets}, td.target_rate)

        rate = annealed(td.learning_rate, td.final_rate, policy.progress)
        rates = rate * by_weight(parts, {"memory": config.memory_rate})
        adam = Adam(rates, td.max_grad_norm, orthogonal=config.orthogonal * ("memory" in parts))
        parts, moments, metrics, targets, _ = descend_tracking(
            loss, parts, moments, batches, adam, Tracked(state.targets, follow)
        )
        memory = {"memory": parts.pop("memory")} if "memory" in parts else {}
        policy = policy.with_params(memory | {"network": parts.pop("policy")})
        return state.replace(policy=policy, critics=parts, targets=targets), moments, metrics

    def store(self, state: Any, trials: Trials, key: PRNGKeyArray) -> tuple[Any, Metrics]:
        state, _ = super().store(state, trials, key)
        if state.bonus is None:
            return state, {}
        bonus = state.bonus.after(state.policy.normaliser, trials)
        return state.replace(bonus=bonus), {"bonus/need": bonus.need}

    @property
    def phases(self) -> tuple[Phase, ...]:
        return (
            Phase("warm up", self.store, self.config.replay.warmup_frames, trims=True),
            Phase("train", self.update, trims=True),
        )

    def init(self, rng: np.random.Generator) -> OffPolicyState:
        state = super().init(rng)
        return state.replace(belief_adam=adam_state(self._parts(state)))

    def _parts(self, state: OffPolicyState) -> Params:
        policy: Any = state.policy
        return state.critics | {"policy": policy.network, "memory": policy.belief_model.encoder}


def defaults(spec: Spec) -> RecurrentOffPolicyConfig:
    frames, trials = int(round(250_000 * difficulty(spec), -4)), max(8, trials_for(spec, 1000))
    return RecurrentOffPolicyConfig(
        run=RunConfig(frames=frames, trials_per_iteration=trials, evaluation_trials=64),
        policy=ValuePolicyConfig(
            inputs=("state", "clock", "memory"), layers=layers_for(spec), layer_norm=True
        ),
        encoder=EncoderConfig(
            hidden_size=16,
            cell="linear+pooled",
            previous_embedding=16,
            state_embedding=16,
            action_embedding=8,
            reward_embedding=8,
            change_embedding=8,
            progress_embedding=8,
        ),
        td=TDConfig(
            discount=search_discount(spec),
            learning_rate=2e-3 if is_small(spec) else 1e-3,
            updates=trials * spec.trial_steps // 6,
        ),
        replay=ReplayConfig(
            buffer_trials=trials_for(spec, int(min(100_000, _BUFFER_BYTES / step_bytes(spec)))),
            batch_trials=trials_for(spec, 25_000),
            warmup_frames=frames // 50,
        ),
        recurrent=RecurrentTDConfig(
            updates=trials * spec.trial_steps // 100, batch_trials=max(8, trials_for(spec, 1000))
        ),
        dqn=DQNConfig(gap=0.5),
        sac=SACConfig(),
        bonus=BonusConfig(kind="rare"),
    )


OFF_POLICY_RL2 = Method(
    summary="DQN or SAC on a memory, from a replay of whole trials: for a slow simulator",
    defaults=defaults,
    build=RecurrentOffPolicy,
    untuned=until_a_plateau,
    reads_masks=True,
)
