"""Recurrent off-policy learning on whole trials (Ni et al., 2022)."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.agents.defaults import difficulty, step_bytes, trials_for, until_a_plateau
from beliefrl.agents.off_policy import OffPolicyState, OnlineLearner
from beliefrl.agents.off_policy_config import OffPolicyConfig, ReplayConfig
from beliefrl.agents.relabelling import sampled_transitions
from beliefrl.belief.encoder import EncoderConfig
from beliefrl.core.method import Method, Metrics, Phase, RunConfig
from beliefrl.core.trials import Trials
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.nets.values import ValuePolicyConfig
from beliefrl.rl.algorithm import TDConfig, polyak
from beliefrl.rl.bonus import BonusConfig
from beliefrl.rl.dqn import DQNConfig
from beliefrl.rl.optimiser import Adam, Params, Tracked, adam_state, annealed, descend_tracking
from beliefrl.rl.sac import SACConfig
from beliefrl.settings.values import Count, NonNegative, Positive

_BUFFER_BYTES = 256e6


@dataclass(frozen=True, kw_only=True)
class RecurrentTDConfig:
    memory_rate: Positive = 1.0
    """The memory's step size, as a share of td.learning_rate."""
    steps: Count = 3
    """Real rewards in each target, before it bootstraps."""
    orthogonal: NonNegative = 1.0
    """As ppo.orthogonal."""


@dataclass(frozen=True, kw_only=True)
class RecurrentOffPolicyConfig(OffPolicyConfig):
    recurrent: RecurrentTDConfig = field(default_factory=RecurrentTDConfig)

    def check(self, spec: Spec) -> None:
        super().check(spec)
        if self.bonus.kind not in ("none", "rare"):
            raise UsageError(f"rl2-off-policy cannot use bonus.kind = {self.bonus.kind}. Use rare.")


class RecurrentOffPolicy(OnlineLearner):
    """DQN or SAC on a memory that the critic's loss trains. For a slow simulator.

    Each gradient step reads a few stored trials from their start, so no memory is ever stale.
    """

    def update(
        self, state: OffPolicyState, trials: Trials, key: PRNGKeyArray
    ) -> tuple[OffPolicyState, Metrics]:
        (state, metrics), config = self.store(state, trials, key), self.config
        policy, td, progress = state.policy, config.td, self.progress(state)

        def loss(parts: Params, key: PRNGKeyArray, targets: Params) -> Any:
            trial_key, step_key, loss_key = jax.random.split(key, 3)
            # 1. Draw whole trials, and run the present memory along them.
            drawn = state.buffer.sample(trial_key, (config.replay.batch_trials,))
            paid = state.bonus and state.bonus.paid(policy.normaliser, drawn, progress)
            remembering = policy.with_params({"memory": parts["memory"]})
            batch = sampled_transitions(remembering, drawn, step_key, config.recurrent.steps, paid)
            # 2. DQN's or SAC's loss on some of their steps. Only the critic's reaches the memory.
            networks = {name: x for name, x in parts.items() if name != "memory"}
            return *policy.algorithm.loss(networks, targets, batch, loss_key), None

        def follow(targets: Params, parts: Params, _: Array) -> Params:
            return polyak(targets, {name: parts[name] for name in targets}, td.target_rate)

        parts = self._parts(state)
        rates = annealed(td.learning_rate, td.final_rate, progress) * self._shares(parts)
        adam = Adam(rates, td.max_grad_norm, orthogonal=config.recurrent.orthogonal)
        keys = jax.random.split(key, td.updates)
        parts, moments, losses, targets, _ = descend_tracking(
            loss, parts, state.adam, keys, adam, Tracked(state.targets, follow)
        )
        policy = policy.with_params({"memory": parts.pop("memory"), "network": parts.pop("policy")})
        learned = {"critics": parts, "targets": targets, "adam": moments}
        return state.replace(policy=policy.replace(progress=progress), **learned), metrics | losses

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
        return state.replace(adam=adam_state(self._parts(state)))

    def _parts(self, state: OffPolicyState) -> Params:
        policy: Any = state.policy
        return state.critics | {"policy": policy.network, "memory": policy.belief_model.encoder}

    def _shares(self, parts: Params) -> Float[Array, " weight"]:
        """Of the step size, for each weight in the optimiser's order."""
        shares = {"memory": self.config.recurrent.memory_rate}
        sizes = {name: sum(x.size for x in jax.tree.leaves(parts[name])) for name in sorted(parts)}
        return jnp.concatenate([jnp.full(n, shares.get(name, 1.0)) for name, n in sizes.items()])


def defaults(spec: Spec) -> RecurrentOffPolicyConfig:
    frames, trials = int(round(250_000 * difficulty(spec), -4)), max(8, trials_for(spec, 1000))
    return RecurrentOffPolicyConfig(
        run=RunConfig(frames=frames, trials_per_iteration=trials, evaluation_trials=64),
        policy=ValuePolicyConfig(
            inputs=("state", "clock", "memory"), layers=(64, 64), layer_norm=True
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
            discount=0.93,
            learning_rate=2e-3,
            target_rate=0.05,
            batch_steps=512,
            updates=trials * spec.trial_steps // 24,
        ),
        replay=ReplayConfig(
            buffer_trials=trials_for(spec, int(min(100_000, _BUFFER_BYTES / step_bytes(spec)))),
            batch_trials=max(8, trials_for(spec, 1000)),
            warmup_frames=frames // 50,
        ),
        dqn=DQNConfig(gap=0.5),
        sac=SACConfig(target_entropy=-min(1, 2 / len(spec.action_categories))),
        bonus=BonusConfig(kind="rare"),
    )


OFF_POLICY_RL2 = Method(
    summary="DQN or SAC on a memory, from a replay of whole trials: for a slow simulator",
    defaults=defaults,
    build=RecurrentOffPolicy,
    untuned=until_a_plateau,
    reads_masks=True,
)
