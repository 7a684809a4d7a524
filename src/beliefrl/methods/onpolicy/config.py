"""Which parts an on-policy agent has, and whether they fit together."""

from dataclasses import dataclass, field

from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.learners.belief import BeliefConfig
from beliefrl.learners.bonus import BonusConfig
from beliefrl.learners.decoding import DecoderConfig
from beliefrl.learners.lookahead import LookaheadConfig
from beliefrl.learners.ppo import PPOConfig
from beliefrl.methods.base import MethodConfig
from beliefrl.methods.onpolicy.branches import BranchConfig
from beliefrl.methods.parts import ContextParts
from beliefrl.methods.virtual.base import VirtualConfig
from beliefrl.nets.actor_critic import PolicyConfig
from beliefrl.nets.encoder import EncoderConfig
from beliefrl.nets.inputs import SITUATION
from beliefrl.nets.levels import CoreConfig
from beliefrl.nets.recall import RecallConfig
from beliefrl.settings.values import read_range


@dataclass(frozen=True, kw_only=True)
class OnPolicyConfig(MethodConfig):
    policy: PolicyConfig = field(default_factory=PolicyConfig)
    ppo: PPOConfig = field(default_factory=PPOConfig)


@dataclass(frozen=True, kw_only=True)
class RecurrentAgentConfig(OnPolicyConfig):
    """All but the encoder are off by default."""

    encoder: EncoderConfig = field(default_factory=EncoderConfig)
    core: CoreConfig = field(default_factory=CoreConfig)
    recall: RecallConfig = field(default_factory=RecallConfig)
    lookahead: LookaheadConfig = field(default_factory=LookaheadConfig)
    bonus: BonusConfig = field(default_factory=BonusConfig)
    branches: BranchConfig = field(default_factory=BranchConfig)


@dataclass(frozen=True, kw_only=True)
class BeliefAgentConfig(RecurrentAgentConfig):
    decoder: DecoderConfig = field(default_factory=DecoderConfig)
    belief: BeliefConfig = field(default_factory=BeliefConfig)


@dataclass(frozen=True, kw_only=True)
class Assembly(ContextParts):
    """The parts of one agent. An encoder with no belief model learns from the policy's loss."""

    policy: PolicyConfig
    ppo: PPOConfig
    virtual: VirtualConfig | None = None
    core: CoreConfig = field(default_factory=CoreConfig)
    recall: RecallConfig = field(default_factory=RecallConfig)
    lookahead: LookaheadConfig = field(default_factory=LookaheadConfig)
    bonus: BonusConfig = field(default_factory=BonusConfig)
    branches: BranchConfig = field(default_factory=BranchConfig)

    @property
    def decoded(self) -> set[str]:
        return super().decoded | set(self.lookahead.targets)

    @property
    def imagines(self) -> bool:
        return self.virtual is not None and self.virtual.active

    @property
    def policy_trains_encoder(self) -> bool:
        return self.encoder is not None and (self.belief is None or self.belief.policy_gradient)

    @property
    def is_recurrent(self) -> bool:
        """Whether the policy's loss reaches back through time."""
        return self.policy_trains_encoder or bool(self.memory) or "control" in self.core.levels

    @property
    def bootstraps(self) -> bool:
        if self.ppo.time_limit == "auto":
            return "clock" not in self.policy.inputs
        return self.ppo.time_limit == "bootstrap"

    def check(self, spec: Spec) -> None:
        super().check(spec)
        read_range("policy.std_range", self.policy.std_range)
        if self.virtual is not None:
            self.virtual.check(self)
        if self.imagines and self.decoder and self.decoder.reward == "none":
            raise UsageError("Virtual trials need a decoder.reward to imagine rewards with.")
        if self.imagines and self.belief and self.belief.latent == "deterministic":
            raise UsageError("Virtual trials sample the latent. Set belief.latent to stochastic.")
        self._check_layers()
        self._check_batches(spec)
        inputs = {*self.policy.inputs, *({"control"} & set(self.core.levels))}
        self.policy.check_vision(spec.grid, inputs)
        situation, context = inputs & set(SITUATION), inputs - set(SITUATION)
        if self.policy.network == "hyper" and not (situation and context):
            raise UsageError(
                "policy.network = hyper needs state or clock in policy.inputs, and an input about "
                "the task, such as belief or memory, to generate weights from."
            )

    def _check_layers(self) -> None:
        self.core.check()
        self.recall.check("control" in self.core.levels)
        wants_belief = {
            "The world level": "world" in self.core.levels,
            "lookahead.targets": bool(self.lookahead.targets),
            "Curiosity": self.bonus.kind == "curiosity",
        }
        for name, wanted in wants_belief.items():
            if wanted and self.belief is None:
                raise UsageError(f"{name} needs a belief model. Leave it out, or use bimrl.")
        self.lookahead.check(self.core)
        if not self.bonus.layers:
            raise UsageError("bonus.layers needs at least one entry.")
        if self.bonus.kind == "curiosity" and not self.bonus.error_weights:
            raise UsageError("Curiosity has no error to pay for. Set bonus.state_error above 0.")
        if unmet := self.bonus.error_weights.keys() - self.decoded:
            raise UsageError(
                f"Curiosity pays for errors in the {min(unmet)}, which no decoder predicts. Add it "
                f"to lookahead.targets, or set bonus.{min(unmet)}_error to 0."
            )

    def _check_batches(self, spec: Spec) -> None:
        self.branches.check(self.run.trials_per_iteration)
        sizes, minibatches = (
            self.branches.sizes(self.run.trials_per_iteration),
            self.ppo.minibatches,
        )
        by_trial = self.is_recurrent
        for rows in sizes if by_trial else [size * spec.trial_steps for size in sizes]:
            if rows % minibatches:
                raise UsageError(
                    f"ppo.minibatches = {minibatches} must divide the {rows} "
                    f"{'trials' if by_trial else 'steps'} of {'a branch in ' * (len(sizes) > 1)}an "
                    "iteration. Change it, or run.trials_per_iteration."
                )
