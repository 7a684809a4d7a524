"""VariBAD with DQN or SAC in place of PPO (Dorfman et al., 2021)."""

import jax
from jaxtyping import PRNGKeyArray

from beliefrl.agents.defaults import buffer_trials, difficulty, trials_for, until_a_plateau
from beliefrl.agents.off_policy import OffPolicyState, OnlineLearner
from beliefrl.agents.off_policy_config import OffPolicyConfig, ReplayConfig, on_beliefs_defaults
from beliefrl.belief.model import BeliefConfig
from beliefrl.core.method import Method, Metrics, Phase, RunConfig
from beliefrl.core.trials import Trials
from beliefrl.envs.spec import Spec
from beliefrl.methods.presets import read_presets


class OffPolicyVariBAD(OnlineLearner):
    """VariBAD from a replay buffer. For a slow simulator: fewer frames, more work for each."""

    def update(
        self, state: OffPolicyState, trials: Trials, key: PRNGKeyArray
    ) -> tuple[OffPolicyState, Metrics]:
        belief_key, sample_key, policy_key = jax.random.split(key, 3)
        # 1. Store the trials, and improve the ELBO on stored ones.
        state, vae_metrics = self.pretrain(state, trials, belief_key)
        # 2. Give stored trials their present beliefs, and learn values over (state, belief).
        drawn = state.buffer.sample(sample_key, (self.config.replay.batch_trials,))
        state, policy_metrics = self.improve_policy(state, drawn, self.progress(state), policy_key)
        return state, policy_metrics | vae_metrics

    def pretrain(
        self, state: OffPolicyState, trials: Trials, key: PRNGKeyArray
    ) -> tuple[OffPolicyState, Metrics]:
        (state, _), config = self.store(state, trials, key), self.config.belief
        sample_key, loss_key = jax.random.split(key)
        batches = state.buffer.sample(sample_key, (config.updates, config.batch_trials))
        return self.improve_belief(state, batches, self.progress(state), loss_key)

    @property
    def phases(self) -> tuple[Phase, ...]:
        return (
            Phase("warm up", self.store, self.config.replay.warmup_frames, trims=True),
            Phase("pretrain", self.pretrain, self.config.belief.pretrain_frames, trims=True),
            Phase("train", self.update, trims=True),
        )


def defaults(spec: Spec) -> OffPolicyConfig:
    frames = int(round(400_000 * difficulty(spec), -4))
    return OffPolicyConfig(
        run=RunConfig(
            frames=frames, trials_per_iteration=max(4, trials_for(spec, 1000)), evaluation_trials=64
        ),
        belief=BeliefConfig(learning_rate=3e-3, updates=6, kl_weight=0.02),
        replay=ReplayConfig(
            buffer_trials=buffer_trials(spec),
            batch_trials=trials_for(spec, 12_000),
            warmup_frames=frames // 50,
        ),
        **on_beliefs_defaults(spec),
    )


OFF_POLICY_VARIBAD = Method(
    summary="DQN or SAC on a learned belief, online",
    defaults=defaults,
    build=OffPolicyVariBAD,
    untuned=until_a_plateau,
    reads_masks=True,
    presets=read_presets("varibad_off_policy"),
)
