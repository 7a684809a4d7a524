"""The parts that on-policy and off-policy agents share, and whether they fit together."""

from dataclasses import dataclass

from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.learners.belief import BeliefConfig
from beliefrl.learners.decoding import DecoderConfig
from beliefrl.methods.base import RunConfig
from beliefrl.nets.encoder import EncoderConfig, RecurrentConfig
from beliefrl.nets.inputs import FROM_ENCODER, InputConfig
from beliefrl.nets.subtasks import SubtaskConfig


@dataclass(frozen=True, kw_only=True)
class ContextParts:
    run: RunConfig
    policy: InputConfig
    encoder: EncoderConfig | None = None
    decoder: DecoderConfig | None = None
    belief: BeliefConfig | None = None
    mixture: SubtaskConfig | None = None
    memory: RecurrentConfig | None = None
    """A memory of the policy's own, beside the belief model's encoder."""

    @property
    def decoded(self) -> set[str]:
        """What the belief is trained to predict."""
        return {
            x for x in ("reward", "state", "task") if getattr(self.decoder, x, "none") != "none"
        }

    def check(self, spec: Spec) -> None:
        if self.decoder is not None:
            if not self.decoded:
                raise UsageError(
                    "Turn on decoder.reward, decoder.state or decoder.task, or use rl2."
                )
            self.decoder.check(spec)
        if self.belief is not None and self.belief.pretrain_frames >= self.run.frames:
            raise UsageError(
                "belief.pretrain_frames leaves the policy none of run.frames. Lower it."
            )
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
        if self.mixture is None and "composition" in inputs:
            raise UsageError(
                "This method has no subtasks. Remove composition from policy.inputs, or use sdvt."
            )
        if self.mixture and self.belief and self.belief.latent == "deterministic":
            raise UsageError("A mixture is of Gaussians. Set belief.latent to stochastic.")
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
