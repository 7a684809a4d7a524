"""Which parts an on-policy agent has, and whether they fit together."""

from dataclasses import dataclass, field

from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.learners.belief import BeliefConfig
from beliefrl.learners.decoding import DecoderConfig
from beliefrl.learners.ppo import PPOConfig
from beliefrl.methods.base import MethodConfig, RunConfig
from beliefrl.nets.actor_critic import SITUATION, PolicyConfig
from beliefrl.nets.encoder import EncoderConfig

FROM_ENCODER = ("belief", "sample", "reward_map", "memory", "readout")


@dataclass(frozen=True, kw_only=True)
class OnPolicyConfig(MethodConfig):
    policy: PolicyConfig = field(default_factory=PolicyConfig)
    ppo: PPOConfig = field(default_factory=PPOConfig)


@dataclass(frozen=True, kw_only=True)
class Assembly:
    """The parts of one agent. An encoder with no belief model learns from the policy's loss."""

    run: RunConfig
    policy: PolicyConfig
    ppo: PPOConfig
    encoder: EncoderConfig | None = None
    decoder: DecoderConfig | None = None
    belief: BeliefConfig | None = None

    @property
    def policy_trains_encoder(self) -> bool:
        return self.encoder is not None and (self.belief is None or self.belief.policy_gradient)

    @property
    def bootstraps(self) -> bool:
        if self.ppo.time_limit == "auto":
            return "clock" not in self.policy.inputs
        return self.ppo.time_limit == "bootstrap"

    def check(self, spec: Spec) -> None:
        if self.decoder is not None:
            self.decoder.check(spec)
        self._check_inputs(spec)
        trials, minibatches = self.run.trials_per_iteration, self.ppo.minibatches
        rows, unit = trials * spec.trial_steps, "steps"
        if self.policy_trains_encoder:
            rows, unit = trials, "trials"
        if rows % minibatches:
            raise UsageError(
                f"ppo.minibatches = {minibatches} must divide the {rows} {unit} of an iteration. "
                "Change it, or run.trials_per_iteration."
            )
        if self.belief is not None and self.belief.pretrain_frames >= self.run.frames:
            raise UsageError(
                "belief.pretrain_frames leaves the policy none of run.frames. Lower it."
            )

    def _check_inputs(self, spec: Spec) -> None:
        inputs = set(self.policy.inputs)
        if not inputs:
            raise UsageError("policy.inputs needs at least one entry, such as state.")
        if self.encoder is None and (unmet := inputs & set(FROM_ENCODER)):
            raise UsageError(
                f"This method has no memory, so it cannot read {min(unmet)}. "
                "Remove it from policy.inputs, or use varibad."
            )
        if self.belief is None and (unmet := inputs & {"belief", "sample"}):
            raise UsageError(
                f"This method learns no belief, so it cannot read {min(unmet)}. "
                "Use memory or readout in policy.inputs, or use varibad."
            )
        if "sample" in inputs and self.belief and self.belief.latent == "deterministic":
            raise UsageError("A deterministic latent has no sample. Use belief in policy.inputs.")
        decoder = self.decoder
        has_map = decoder is not None and "none" not in (decoder.reward, decoder.reward_heads)
        if "reward_map" in inputs and not has_map:
            raise UsageError(
                "The input reward_map needs a reward decoder with decoder.reward_heads. "
                "Set that, or remove reward_map from policy.inputs."
            )
        if "exact_belief" in inputs and not spec.exact_belief_size:
            raise UsageError(
                "This environment has no exact belief (no prior and posterior). "
                "Remove exact_belief from policy.inputs."
            )
        if "task" in inputs and not spec.task_size:
            raise UsageError(
                "This environment's tasks are not numbers, so no policy can read them."
            )
        situation, context = inputs & set(SITUATION), inputs - set(SITUATION)
        if self.policy.network == "hyper" and not (situation and context):
            raise UsageError(
                "policy.network = hyper needs state or clock in policy.inputs, and an input about "
                "the task, such as belief or memory, to generate weights from."
            )
