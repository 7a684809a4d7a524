"""Which parts an on-policy agent has, and whether they fit together."""

from dataclasses import dataclass, field

from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.learners.ppo import PPOConfig
from beliefrl.methods.base import MethodConfig
from beliefrl.methods.parts import ContextParts
from beliefrl.methods.virtual.base import VirtualConfig
from beliefrl.nets.actor_critic import PolicyConfig
from beliefrl.nets.inputs import SITUATION
from beliefrl.settings.values import read_range


@dataclass(frozen=True, kw_only=True)
class OnPolicyConfig(MethodConfig):
    policy: PolicyConfig = field(default_factory=PolicyConfig)
    ppo: PPOConfig = field(default_factory=PPOConfig)


@dataclass(frozen=True, kw_only=True)
class Assembly(ContextParts):
    """The parts of one agent. An encoder with no belief model learns from the policy's loss."""

    policy: PolicyConfig
    ppo: PPOConfig
    virtual: VirtualConfig | None = None

    @property
    def imagines(self) -> bool:
        return self.virtual is not None and self.virtual.active

    @property
    def policy_trains_encoder(self) -> bool:
        return self.encoder is not None and (self.belief is None or self.belief.policy_gradient)

    @property
    def is_recurrent(self) -> bool:
        """Whether the policy's loss reaches back through time."""
        return self.policy_trains_encoder or self.memory is not None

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
        trials, minibatches = self.run.trials_per_iteration, self.ppo.minibatches
        rows, unit = trials * spec.trial_steps, "steps"
        if self.is_recurrent:
            rows, unit = trials, "trials"
        if rows % minibatches:
            raise UsageError(
                f"ppo.minibatches = {minibatches} must divide the {rows} {unit} of an iteration. "
                "Change it, or run.trials_per_iteration."
            )
        inputs = set(self.policy.inputs)
        situation, context = inputs & set(SITUATION), inputs - set(SITUATION)
        if self.policy.network == "hyper" and not (situation and context):
            raise UsageError(
                "policy.network = hyper needs state or clock in policy.inputs, and an input about "
                "the task, such as belief or memory, to generate weights from."
            )
