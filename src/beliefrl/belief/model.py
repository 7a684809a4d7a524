"""The belief model and its loss, the evidence lower bound (ELBO)."""

from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from beliefrl.belief.encoder import Gaussians, HistoryEncoder, Latent, Posterior, Resumed
from beliefrl.belief.subsampling import Subsample, subsample
from beliefrl.core.policy import Belief
from beliefrl.core.trials import Transition, Trials
from beliefrl.errors import UsageError
from beliefrl.nets.layers import Module
from beliefrl.nets.normaliser import Inputs, Normaliser
from beliefrl.nets.observations import FlatEncoder, ObservationEncoder
from beliefrl.nets.parts import Part, Weighted
from beliefrl.nets.sequences import Hidden
from beliefrl.settings.values import (
    Common,
    Count,
    Fraction,
    Frames,
    Natural,
    NonNegative,
    Positive,
    Rare,
)


@dataclass(frozen=True, kw_only=True)
class BeliefConfig:
    """A method changes some of these defaults for a family: see `agents/defaults.py`."""

    learning_rate: Positive = 2e-3
    """Adam's step size at the start."""
    final_rate: Rare[Fraction] = 0.0
    """The step size falls linearly to this fraction of its start; 1 keeps it constant."""
    updates: Count = 2
    """Gradient steps in each iteration."""
    batch_trials: Count = 16
    """Trials in each gradient step."""
    buffer_trials: Count = 2048
    """How many recent trials the buffer keeps."""
    max_grad_norm: Rare[Positive | None] = 1.0
    """Gradient-norm clipping threshold, for the encoder and for the decoders."""
    kl_weight: Common[NonNegative] = 0.1
    """Beta: the weight on the KL term."""
    prior: Literal["previous", "fixed"] = "previous"
    """Take each belief's KL to the belief before it, or to N(0, I). A mixture learns its prior."""
    latent: Rare[Literal["stochastic", "deterministic"]] = "stochastic"
    """`deterministic` decodes from the mean and log variance themselves, with no KL term."""
    decode: Rare[Literal["all", "past"]] = "all"
    """Whether a belief must predict the whole trial, or only the steps that it has seen."""
    beliefs: Rare[Count | None] = 12
    """Beliefs drawn from each trial for the loss; none takes all."""
    transitions: Rare[Count | None] = 24
    """Steps drawn from each trial for those beliefs to decode; none takes all."""
    reduction: Rare[Literal["mean", "sum"]] = "mean"
    """How the terms of a trial combine. With `mean`, kl_weight suits any trial length."""
    pretrain_frames: Frames[Natural] = 0
    """Frames during which only the belief model learns."""
    policy_gradient: bool = False
    """Let the policy's loss train the encoder too."""
    detached: Rare[bool] = False
    """Where the policy also reads the encoder's memory, its loss goes only that way, and leaves the
    belief to the ELBO."""


class Draw(NamedTuple):
    """The randomness of one evaluation of the loss."""

    beliefs: Subsample
    steps: Subsample
    noise: Float[Array, "trial belief latent"]
    key: PRNGKeyArray


class Internals(NamedTuple):
    model: "BeliefModel"
    normaliser: Normaliser
    draw: Draw
    summaries: Float[Array, "trial time_plus_1 hidden"]


@dataclass(frozen=True, kw_only=True)
class BeliefBatch:
    """What a loss term reads: a few beliefs from each trial, and a few of that trial's steps."""

    latent: Float[Array, "trial belief latent"]
    """A sample of each belief."""
    belief: Belief
    summary: Float[Array, "trial belief hidden"]
    """The memory's output, from which each belief was computed."""
    steps: Inputs
    """Normalised `state`, `action`, `reward`, `next_state`, `change`: (trial, step, width)."""
    weights: Float[Array, "trial #belief step"]
    """The weight of each step in each belief's loss; 0 for padding."""
    transitions: Transition
    """The same steps in the environment's units."""
    trials: Trials
    """The whole trials."""
    key: PRNGKeyArray
    internals: Internals
    """For the built-in terms. Its content may change in any release."""


class LossTerm(Part):
    """Something that a belief must predict or satisfy, such as a decoder. It may own weights.

    Subclass it to add a term to the ELBO. The report draws each as `loss/<name>`.
    """

    @abstractmethod
    def __call__(self, batch: BeliefBatch) -> Weighted:
        """{name: (weight, the loss of each belief, with the shape (trial, belief))}"""


class BeliefModel(Module):
    """Infers the hidden task from the history: VariBAD's sequential VAE (Zintgraf et al., 2020).

    observation encoder -> sequence model -> posterior -> a sample of the latent -> loss terms

    With no `config` it has no terms, and is RL²'s memory, which only the policy's loss trains.
    """

    stored_as: ClassVar = {"history": "encoder", "posterior": "encoder.heads", "terms": "decoders"}
    observation_encoder: ObservationEncoder
    history: HistoryEncoder
    posterior: Posterior
    terms: OrderedDict[str, Any]
    config: BeliefConfig | None = eqx.field(static=True)

    def read(self, normaliser: Normaliser, steps: Transition) -> Inputs:
        """Normalised steps, with their observations encoded."""
        return normaliser.of_steps(steps) | {
            "state": self.encode(normaliser, steps.observation),
            "next_state": self.encode(normaliser, normaliser.next_observation(steps)),
        }

    def encode(self, normaliser: Normaliser, observation: Array) -> Float[Array, "*batch size"]:
        both = (observation, normaliser.state(observation))
        if observation.ndim == 1 or isinstance(self.observation_encoder, FlatEncoder):
            return self.observation_encoder(*both)
        rows = jax.vmap(self.observation_encoder)(*(x.reshape(-1, x.shape[-1]) for x in both))
        return rows.reshape(*observation.shape[:-1], -1)

    def summaries(
        self, normaliser: Normaliser, steps: Transition, resumed: Resumed | None = None
    ) -> Hidden:
        """The memory's output after each trial's first t steps, for t = 0..T."""
        return self.history.unroll(self.read(normaliser, steps), steps.episode_end, resumed)

    def latent(self, belief: Gaussians, noise: ArrayLike = 0.0) -> Latent:
        """What the decoders read: a sample of the belief, or a deterministic belief itself."""
        if self.config is not None and self.config.latent == "deterministic":
            return as_vector(belief)
        return belief[0] + jnp.exp(belief[1]) * noise

    def draw(self, trials: Trials, key: PRNGKeyArray) -> Draw:
        assert self.config is not None
        keys, lengths, time = jax.random.split(key, 3), trials.valid.sum(1), trials.valid.shape[1]
        beliefs = subsample(keys[0], lengths + 1, time + 1, self.config.beliefs)
        steps = subsample(keys[1], lengths, time, self.config.transitions)
        noise = jax.random.normal(keys[2], (*beliefs.position.shape, self.posterior.size))
        return Draw(beliefs, steps, noise, jax.random.fold_in(keys[2], 1))

    def losses(
        self, normaliser: Normaliser, trials: Trials, draw: Draw, extra: Iterable[LossTerm] = ()
    ) -> Weighted:
        """The terms of the negative ELBO, plus any `extra` ones:

        mean over trials of  sum_t [ sum_j loss(step j | z_t) + beta KL_t ],  z_t ~ q_t,

        for t = 0..T and j = 1..T. Under `reduction = mean`, both sums are means.
        """
        config, summaries = self.config, self.summaries(normaliser, trials.steps)
        assert config is not None
        belief, costs = self.posterior.beliefs_and_kl(
            summaries, trials.valid, draw.beliefs, draw.key
        )
        weights = draw.steps.weights(config.reduction)[:, None]
        if config.decode == "past":
            weights = weights * (draw.steps.position[:, None] < draw.beliefs.position[..., None])
        transitions = jax.tree.map(draw.steps.take, trials.steps)
        batch = BeliefBatch(
            latent=self.latent(belief, draw.noise),
            belief=Belief(belief[0], jnp.exp(belief[1])),
            summary=draw.beliefs.take(summaries),
            steps=normaliser.of_steps(transitions),
            weights=weights,
            transitions=transitions,
            trials=trials,
            key=draw.key,
            internals=Internals(self, normaliser, draw, summaries),
        )
        terms = {name: (config.kl_weight * weight, x) for name, (weight, x) in costs.items()}
        terms = terms if config.latent == "stochastic" else {}
        for term in (*self.terms.values(), *extra):
            terms |= _checked(term, batch, terms.keys())
        share = draw.beliefs.weights(config.reduction)
        return {
            f"loss/{name}": (
                weight,
                (share.sum(1) * x if x.ndim == 1 else (share * x).sum(1)).mean(),
            )
            for name, (weight, x) in terms.items()
        }

    @property
    def encoder(self) -> tuple[ObservationEncoder, HistoryEncoder, Posterior]:
        """The parts that acting needs: everything except the loss terms."""
        return self.observation_encoder, self.history, self.posterior

    def with_encoder(self, encoder: tuple[ObservationEncoder, HistoryEncoder, Posterior]) -> Self:
        return self.replace(
            observation_encoder=encoder[0], history=encoder[1], posterior=encoder[2]
        )


def as_vector(belief: Gaussians) -> Float[Array, "*batch twice_latent"]:
    """The mean and the log variance, as a policy reads them."""
    return jnp.concatenate([belief[0], 2 * belief[1]], axis=-1)


def _checked(term: LossTerm, batch: BeliefBatch, taken: Iterable[str]) -> Weighted:
    found, shape = term(batch), batch.latent.shape[:2]
    for name, (_, values) in found.items():
        if name in taken:
            raise UsageError(f"The belief model already has a loss named {name}. Use another name.")
        if values.shape != shape:
            raise UsageError(
                f"The loss {name} must have one value for each trial and belief, so the shape "
                f"{shape}, and has {values.shape}."
            )
    return found
