"""SDVT (Lee, Cho and Sung, 2023): a belief made of subtasks, and training on new mixes of them."""

from dataclasses import dataclass, replace

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from beliefrl.agents.defaults import (
    belief_defaults,
    encoder_defaults,
    for_speed,
    ppo_agent_defaults,
)
from beliefrl.agents.virtual import (
    VirtualAgentConfig,
    VirtualLearner,
    VirtualState,
    with_imagined_rewards,
)
from beliefrl.belief.decoders import DecoderConfig
from beliefrl.belief.encoder import Posterior
from beliefrl.core.method import Method, Metrics, Settings
from beliefrl.core.trials import Trials
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.methods.presets import read_presets
from beliefrl.methods.sdvt.compositions import CompositionConfig
from beliefrl.methods.sdvt.posterior import MixturePosterior, SubtaskConfig
from beliefrl.settings.tree import override, section


class SubtaskDecomposition(VirtualLearner):
    """VariBAD with a mixture belief and virtual tasks, for tasks of kinds that share subtasks."""

    def update(
        self, state: VirtualState, trials: Trials, key: PRNGKeyArray
    ) -> tuple[VirtualState, Metrics]:
        """Virtual `trials` have decoded rewards, for sampled compositions of subtasks."""
        (policy_key, belief_key), behaviour = jax.random.split(key), state.policy
        # 1. Improve the policy by PPO on belief and composition, in real and virtual trials.
        imagined = with_imagined_rewards(trials)
        state, policy_metrics = self.improve_policy(state, imagined, policy_key, real=trials)
        state = self.update_normalisers(state, trials, behaviour)
        # 2. Follow the real compositions, around which the next virtual ones are drawn.
        state, virtual_metrics = self.plan_virtual_trials(state, trials, behaviour, policy_key)
        # 3. Improve the mixture's ELBO, with occupancy and dispersion, on real trials alone.
        state, vae_metrics = self.improve_belief(self.store(state, trials), trials, belief_key)
        return state, policy_metrics | virtual_metrics | vae_metrics


@dataclass(frozen=True, kw_only=True)
class SDVTConfig(VirtualAgentConfig):
    mixture: SubtaskConfig

    @property
    def subtasks(self) -> int:
        return self.mixture.subtasks

    def posterior(self, rng: np.random.Generator, hidden: int, latent: int) -> Posterior:
        return MixturePosterior(rng, self.mixture, hidden, latent)

    def check(self, spec: Spec) -> None:
        if self.belief and self.belief.latent == "deterministic":
            raise UsageError("A mixture is of Gaussians. Set belief.latent to stochastic.")
        super().check(spec)


def mixture_defaults(classes: int) -> SubtaskConfig:
    """A subtask for each class of training tasks, and five at least."""
    return SubtaskConfig(subtasks=min(max(classes, 5), 64))


def defaults(spec: Spec) -> SDVTConfig:
    return SDVTConfig(
        **ppo_agent_defaults(spec, "state", "clock", "belief", "composition"),
        encoder=encoder_defaults(spec),
        mixture=mixture_defaults(spec.class_count("train")),
        decoder=DecoderConfig(dropout=0.3, dispersion_weight=0.1),
        belief=replace(belief_defaults(spec), policy_gradient=False),
        virtual=CompositionConfig(),
    )


def check_early(settings: Settings, classes: int) -> None:
    mixture = override(mixture_defaults(classes), section(settings, "mixture."), "mixture.")
    virtual = override(CompositionConfig(), section(settings, "virtual."), "virtual.")
    virtual.check_mixed(mixture.subtasks)


SDVT = Method(
    summary="a belief made of subtasks, with practice on imagined mixtures of them",
    defaults=defaults,
    build=SubtaskDecomposition,
    untuned=for_speed,
    reads_masks=True,
    presets=read_presets("sdvt"),
    check_early=check_early,
)
