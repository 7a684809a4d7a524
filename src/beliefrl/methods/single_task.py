"""DQN and SAC on the observation alone, for a family of one task."""

from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from beliefrl.agents.defaults import (
    buffer_trials,
    difficulty,
    layers_for,
    td_discount,
    trials_for,
    until_a_plateau,
)
from beliefrl.agents.off_policy import OffPolicyState, OnlineLearner
from beliefrl.agents.off_policy_config import OffPolicyConfig, ReplayConfig
from beliefrl.core.method import Method, Metrics, Phase, RunConfig
from beliefrl.core.trials import Trials
from beliefrl.envs.spec import Spec
from beliefrl.methods.presets import read_presets
from beliefrl.nets.values import ValuePolicyConfig
from beliefrl.rl.algorithm import TDConfig
from beliefrl.rl.dqn import DQNConfig
from beliefrl.rl.sac import SACConfig


class SingleTask(OnlineLearner):
    """The usual off-policy loop. `rl/dqn.py` and `rl/sac.py` have the losses."""

    def update(
        self, state: OffPolicyState, trials: Trials, key: PRNGKeyArray
    ) -> tuple[OffPolicyState, Metrics]:
        state, _ = self.store(state, trials, key)
        _, sample_key, policy_key = jax.random.split(key, 3)
        drawn = state.buffer.sample(sample_key, (self.config.replay.batch_trials,))
        return self.improve_policy(state, drawn, self.progress(state), policy_key)

    @property
    def phases(self) -> tuple[Phase, ...]:
        warm_up = Phase("warm up", self.store, self.config.replay.warmup_frames, trims=True)
        return warm_up, Phase("train", self.update, trims=True)


def _defaults(spec: Spec, **algorithm: Any) -> OffPolicyConfig:
    frames = int(round(60_000 * difficulty(spec), -4))
    return OffPolicyConfig(
        run=RunConfig(
            frames=frames, trials_per_iteration=trials_for(spec, 800), evaluation_trials=16
        ),
        # Without layer norm, DQN's values can grow without bound under a long horizon.
        policy=ValuePolicyConfig(
            inputs=("state",), layers=layers_for(spec), layer_norm=all(spec.action_categories)
        ),
        td=TDConfig(discount=td_discount(spec), target_rate=0.01, updates=128, batch_steps=128),
        replay=ReplayConfig(
            buffer_trials=buffer_trials(spec),
            batch_trials=trials_for(spec, 16_000),
            warmup_frames=frames // 50,
        ),
        **algorithm,
    )


DQN_METHOD = Method(
    summary="Q-learning for one task [needs discrete actions]",
    defaults=lambda spec: _defaults(spec, dqn=DQNConfig(gap=0.5)),
    build=SingleTask,
    untuned=until_a_plateau,
    reads_masks=True,
    presets=read_presets("dqn"),
)
SAC_METHOD = Method(
    summary="soft actor-critic for one task [needs continuous actions]",
    defaults=lambda spec: _defaults(spec, sac=SACConfig()),
    build=SingleTask,
    untuned=until_a_plateau,
    reads_masks=True,
)
