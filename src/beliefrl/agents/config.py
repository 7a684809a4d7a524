"""Which parts an agent has, whether they fit together, and the belief model that they make."""

import math
from collections import OrderedDict
from dataclasses import dataclass, field, replace

import numpy as np

from beliefrl.agents.parts import ComposedConfig, sizes_for
from beliefrl.belief.decoders import DecoderConfig, make_decoders
from beliefrl.belief.encoder import (
    EncoderConfig,
    GaussianPosterior,
    HistoryEncoder,
    Posterior,
    RecurrentConfig,
)
from beliefrl.belief.model import BeliefConfig, BeliefModel, LossTerm
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.nets.actor_critic import PolicyConfig
from beliefrl.nets.inputs import FROM_ENCODER, InputConfig
from beliefrl.nets.keyed import MOST_SLOTS, slot_count
from beliefrl.nets.observations import (
    FlatEncoder,
    GridEncoder,
    ImageEncoder,
    ObservationEncoder,
    require_grid,
    require_images,
)
from beliefrl.nets.parts import Part, Sizes
from beliefrl.rl.ppo import PPOConfig
from beliefrl.settings.tree import SECTION


@dataclass(frozen=True, kw_only=True)
class AgentConfig(ComposedConfig):
    """A part that a method lacks is None, and has no settings."""

    policy: InputConfig
    encoder: EncoderConfig | None = field(default=None, metadata=SECTION)
    decoder: DecoderConfig | None = field(default=None, metadata=SECTION)
    belief: BeliefConfig | None = field(default=None, metadata=SECTION)
    memory: RecurrentConfig | None = field(default=None, metadata=SECTION)
    """A memory of the policy's own, beside the belief model's."""

    @property
    def decoded(self) -> set[str]:
        """The targets that the decoders predict."""
        return {
            x for x in ("reward", "state", "task") if getattr(self.decoder, x, "none") != "none"
        }

    @property
    def subtasks(self) -> int:
        """The number of mixture components in its belief; 0 for a single Gaussian."""
        return 0

    def belief_model(
        self, rng: np.random.Generator, widths: dict[str, int], spec: Spec
    ) -> BeliefModel:
        """`widths` are those of a normalised step."""
        assert self.encoder is not None
        sizes = sizes_for(widths, self.encoder.hidden_size, spec)
        observations = self._observation_encoder(rng, sizes)
        history = self.history_encoder(rng, self.encoder, widths, observations.size, spec)
        posterior = self.posterior(rng, history.size, self.encoder.latent_size)
        terms = OrderedDict()
        if self.belief is not None and self.decoder is not None:
            latent = posterior.size * (2 if self.belief.latent == "deterministic" else 1)
            sizes = replace(sizes, inputs=latent, hidden=history.size)
            target = self.decoder.state_target
            encoded = replace(sizes, state=observations.size)
            terms = make_decoders(rng, self.decoder, encoded, widths[target])
            terms |= {
                f"custom_{x}": term for x, term in self.built_parts(LossTerm, rng, sizes).items()
            }
        return BeliefModel(observations, history, posterior, terms, self.belief)

    def history_encoder(
        self,
        rng: np.random.Generator,
        config: RecurrentConfig,
        widths: dict[str, int],
        encoded: int,
        spec: Spec,
    ) -> HistoryEncoder:
        sizes = sizes_for(widths, config.hidden_size, spec)
        if not spec.shows_reward:
            config = replace(config, reward_embedding=0, progress_embedding=0)
        horizon = spec.trial_steps if config.long_memory else 1
        most_kept = 1 - 1 / (config.time_constant or math.inf)
        memory = self.memory_maker(config.cell, horizon, sizes, most_kept)
        return HistoryEncoder(rng, config, widths | {"next_state": encoded}, memory)

    def posterior(self, rng: np.random.Generator, hidden: int, latent: int) -> Posterior:
        return GaussianPosterior(rng, hidden, latent, self.belief and self.belief.prior)

    def _observation_encoder(self, rng: np.random.Generator, sizes: Sizes) -> ObservationEncoder:
        for own in self.built_parts(ObservationEncoder, rng, sizes).values():
            return own
        kind = self.encoder and self.encoder.observation
        if kind == "grid" and sizes.spec.grid:
            return GridEncoder(rng, sizes.spec.grid, sizes.inputs)
        if kind == "convolutional":
            return ImageEncoder(rng, sizes.spec, self.policy.one_hot)
        return FlatEncoder(sizes.inputs)

    def check(self, spec: Spec) -> None:
        if self.decoder is not None:
            if not self.decoded and not self.parts_of(LossTerm):
                raise UsageError(
                    "Turn on decoder.reward, decoder.state or decoder.task, or use rl2."
                )
            self.decoder.check(spec)
        if self.belief is not None and self.belief.pretrain_frames >= self.run.frames:
            raise UsageError(
                "belief.pretrain_frames leaves the policy none of run.frames. Lower it."
            )
        self.bonus.check(self.decoded)
        self._check_encoder(spec)
        self._check_inputs(spec)
        self._check_plant(spec)

    def _check_plant(self, spec: Spec) -> None:
        cells = "+".join(x.cell for x in (self.encoder, self.memory) if x)
        if spec.continuing and ("pooled" in cells or "keyed" in cells):
            raise UsageError(
                "A pooled or keyed memory never forgets, so in a continuing job it would never "
                "settle. Use the cell gru or linear."
            )
        if spec.continuing and "clock" in self.policy.inputs:
            raise UsageError("A continuing job has no clock. Remove it from policy.inputs.")
        if "task" in self.policy.inputs or "task" in self.decoded:
            spec.require_one_task("an agent that reads or decodes its task")

    def _check_encoder(self, spec: Spec) -> None:
        if self.belief is None:
            self.refuse_parts(LossTerm, "this method learns no belief. Use varibad")
        if self.encoder is None:
            self.refuse_parts(Part, "this method has no memory or encoder. Use rl2 or varibad")
        elif (kind := self.encoder.observation) != "flat":
            self.refuse_parts(ObservationEncoder, f"encoder.observation = {kind} is asked for too")
            require = require_grid if kind == "grid" else require_images
            require(f"encoder.observation = {kind}", spec)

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
        if not self.subtasks and "composition" in inputs:
            raise UsageError(
                "This method has no subtasks. Remove composition from policy.inputs, or use sdvt."
            )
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


@dataclass(frozen=True, kw_only=True)
class OnPolicyConfig(AgentConfig):
    policy: PolicyConfig
    ppo: PPOConfig

    @property
    def policy_trains_encoder(self) -> bool:
        return self.encoder is not None and (self.belief is None or self.belief.policy_gradient)

    @property
    def detaches_belief(self) -> bool:
        reads_encoder = "memory" in self.policy.inputs and self.memory is None
        return reads_encoder and self.belief is not None and self.belief.detached

    @property
    def is_recurrent(self) -> bool:
        """Whether the policy's loss is backpropagated through time."""
        return self.policy_trains_encoder or self.memory is not None

    @property
    def is_keyed(self) -> bool:
        """Keyed slots are a part of the input `memory`, and only the policy's loss trains them."""
        read = self.memory or self.encoder
        is_read = read is not None and "keyed" in read.cell and "memory" in self.policy.inputs
        return is_read and self.is_recurrent

    @property
    def bootstraps(self) -> bool:
        if self.ppo.time_limit == "auto":
            return "clock" not in self.policy.inputs
        return self.ppo.time_limit == "bootstrap"

    @property
    def policy_inputs(self) -> set[str]:
        return set(self.policy.inputs)

    @property
    def batch_sizes(self) -> tuple[int, ...]:
        """The trials that each of its policies plays in an iteration."""
        return (self.run.trials_per_iteration,)

    def check(self, spec: Spec) -> None:
        super().check(spec)
        self.policy.check(spec, self.policy_inputs)
        if self.is_keyed and not slot_count(spec):
            raise UsageError(
                f"A keyed memory needs discrete actions, with at most {MOST_SLOTS} combinations. "
                "Use pooled in place of keyed."
            )
        encodes = self.parts_of(ObservationEncoder) or (
            self.encoder and self.encoder.observation != "flat"
        )
        if encodes and self.policy.vision != "flat":
            raise UsageError(
                "The policy reads the observation encoder's output, which is no grid. Set "
                "policy.vision to flat."
            )
        sizes, by_trial = self.batch_sizes, self.is_recurrent
        for rows in sizes if by_trial else [size * spec.trial_steps for size in sizes]:
            if rows % self.ppo.minibatches:
                raise UsageError(
                    f"ppo.minibatches = {self.ppo.minibatches} must divide the {rows} "
                    f"{'trials' if by_trial else 'steps'} of {'a branch in ' * (len(sizes) > 1)}an "
                    "iteration. Change it, or run.trials_per_iteration."
                )
