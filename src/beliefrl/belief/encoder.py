"""From a history to a belief: the encoder of VariBAD's VAE (Zintgraf et al., 2020)."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from beliefrl.belief.subsampling import Subsample
from beliefrl.nets.gru import GRU
from beliefrl.nets.layers import Embedding, Linear, Module, relu
from beliefrl.nets.normaliser import Inputs
from beliefrl.nets.parts import Weighted
from beliefrl.nets.sequences import Cells, Hidden, MakeMemory, SequenceModel
from beliefrl.settings.values import Common, Count, OptionalWidth, Rare, Width

Latent = Float[Array, "*batch latent"]
Gaussians = tuple[Latent, Latent]
"""(mean, log standard deviation)"""
Flags = Bool[Array, "*batch"]
# One step moves a dense reward by a small part of its spread.
_PROGRESS_GAIN = 8.0
_MOST_LOG_STD = 7.0


@dataclass(frozen=True, kw_only=True)
class RecurrentConfig:
    hidden_size: Common[Width] = 64
    """Width of the memory, or of each of two."""
    cell: Cells = "gru"
    """The memory: a GRU, competing modules, a linear recurrence, order-free pooling, or pooling
    with a slot for each state and action. `+` joins two. Leave it at gru for a memory of your own,
    which then stands alone."""
    previous_embedding: Rare[OptionalWidth] = 0
    """Width given to the observation that was acted in, and so to an episode's first; 0 leaves it
    out."""
    state_embedding: OptionalWidth = 32
    """Width given to the next observation; 0 leaves it out."""
    action_embedding: Rare[OptionalWidth] = 16
    """Width given to the action; 0 leaves it out."""
    reward_embedding: Rare[OptionalWidth] = 16
    """Width given to the reward; 0 leaves it out."""
    change_embedding: Rare[OptionalWidth] = 16
    """Width given to the change in the observation, which shows dynamics; 0 leaves it out."""
    progress_embedding: Rare[OptionalWidth] = 0
    """Width given to the change in the reward, which shows whether a step helped where rewards
    are dense; 0 leaves it out."""
    long_memory: Rare[bool] = True
    """Chrono initialisation: gates start with time constants up to the trial's length."""
    time_constant: Rare[Count | None] = None
    """The longest that a GRU or a linear recurrence may have, in steps; none sets no limit."""
    backprop_steps: Count | None = None
    """Cut the gradient through time after this many steps; none never cuts it."""

    @property
    def widths(self) -> dict[str, int]:
        widths = {
            "previous": self.previous_embedding,
            "next_state": self.state_embedding,
            "action": self.action_embedding,
            "reward": self.reward_embedding,
            "change": self.change_embedding,
            "progress": self.progress_embedding,
        }
        return {name: width for name, width in widths.items() if width}


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(RecurrentConfig):
    latent_size: Common[Width] = 8
    """Dimensions of the task variable."""
    observation: Literal["flat", "grid", "convolutional"] = "flat"
    """How the memory, the decoders and the policy read an observation: as a vector, as a small
    grid of symbols, or as images."""


def reward_delta(
    reward: Float[Array, "*batch 1"],
    before: Float[Array, "*batch 1"],
    starts: Bool[Array, "*batch"],
) -> Float[Array, "*batch 1"]:
    """The change in the standardised reward; none in the step that starts an episode."""
    return jnp.where(starts[..., None], 0, jnp.tanh(_PROGRESS_GAIN * (reward - before)))


class Resumed(NamedTuple):
    """The memory's state at the start of each window of a continuing job."""

    carry: PyTree
    summary: Hidden
    starts: Flags
    """Whether the window is its unit's first."""
    reward: Any
    """The last reward, standardised, if the memory reads the change in reward."""


class HistoryEncoder(Module):
    """Embeds each step (action, reward, next state), and summarises them by a sequence model."""

    stored_as: ClassVar = {"sequence_model": "gru"}
    embedding: Embedding
    sequence_model: SequenceModel
    config: RecurrentConfig = eqx.field(static=True)

    def __init__(
        self,
        rng: np.random.Generator,
        config: RecurrentConfig,
        sizes: Mapping[str, int],
        memory: MakeMemory,
    ) -> None:
        known = {**sizes, "previous": 2 * sizes["next_state"], "progress": 1, "episode_end": 1}
        widths = config.widths | {"episode_end": 0}
        self.embedding = Embedding(rng, {name: known[name] for name in widths}, widths, relu)
        self.sequence_model, self.config = memory(rng, self.embedding.size), config

    @property
    def size(self) -> int:
        return self.sequence_model.size

    def start(self) -> tuple[PyTree, Hidden]:
        """(carry, summary). The carry is None for a GRU, whose carry equals its summary."""
        model = self.sequence_model
        return None if isinstance(model, GRU) else model.start(), jnp.zeros(self.size)

    def step(
        self, carry: PyTree, summary: Hidden, inputs: Inputs, starts: Flags, ends: Flags
    ) -> tuple[PyTree, Hidden]:
        """`starts` and `ends` say whether the step is its episode's first, and its last."""
        model, x = self.sequence_model, self._embed(inputs, starts, ends)
        return (None, model.step(summary, x)[1]) if isinstance(model, GRU) else model.step(carry, x)

    def unroll(
        self, inputs: Inputs, episode_end: Bool[Array, "trial time"], resumed: Resumed | None = None
    ) -> Float[Array, "trial time_plus_1 hidden"]:
        """Summary t has read the first t steps."""
        starts = jnp.pad(episode_end[:, :-1], ((0, 0), (1, 0)), constant_values=True)
        if resumed is not None:
            starts = starts.at[:, 0].set(resumed.starts)
        if self.config.progress_embedding:
            now, before = inputs["reward"], jnp.roll(inputs["reward"], 1, axis=1)
            before = before if resumed is None else before.at[:, 0].set(resumed.reward)
            inputs = inputs | {"progress": reward_delta(now, before, starts)}
        model, x = self.sequence_model, self._embed(inputs, starts, episode_end)
        if resumed is None:
            return jnp.pad(model.unroll(x, self.config.backprop_steps), ((0, 0), (1, 0), (0, 0)))
        carry = resumed.summary if isinstance(model, GRU) else resumed.carry
        summaries = model.unroll_from(carry, x, self.config.backprop_steps)
        return jnp.concatenate([resumed.summary[:, None], summaries], axis=1)

    def _embed(self, inputs: Inputs, starts: Flags, ends: Flags) -> Array:
        more = {"episode_end": ends[..., None].astype(jnp.float32)}
        if self.config.previous_embedding:
            # A reset's observation has weights of its own, since it often holds a cue.
            first = jnp.where(starts[..., None], inputs["state"], 0)
            more["previous"] = jnp.concatenate([inputs["state"], first], axis=-1)
        return self.embedding(inputs | more)


class Posterior(Module):
    """Turns the summary of a history into a belief over the latent task, and regularises it."""

    size: int = eqx.field(static=True)
    """Dimensions of the latent."""

    @abstractmethod
    def __call__(self, summary: Hidden, noise: Array | None = None) -> Gaussians:
        """A mixture draws its component with `noise`."""

    @abstractmethod
    def beliefs_and_kl(
        self, summaries: Hidden, valid: Array, drawn: Subsample, key: PRNGKeyArray
    ) -> tuple[Gaussians, Weighted]:
        """The `drawn` beliefs, and regularisers of shape (trial,) or (trial, belief), whose
        weights multiply `kl_weight`."""

    def composition(self, summary: Hidden) -> Array | None:
        """The weight of each component, if it is a mixture."""
        return None


class GaussianPosterior(Posterior):
    """VariBAD's belief: a diagonal Gaussian, whose prior at each step is the belief before it."""

    stored_as: ClassVar = {"head": ""}
    head: Linear
    prior: Literal["previous", "fixed"] = eqx.field(static=True)

    def __init__(self, rng: np.random.Generator, hidden: int, size: int, prior: Any) -> None:
        self.size, self.head, self.prior = size, Linear(rng, hidden, 2 * size, 0.5), prior

    def __call__(self, summary: Hidden, noise: Array | None = None) -> Gaussians:
        mean, log_variance = jnp.split(self.head(summary), 2, axis=-1)
        return mean, log_variance / 2

    def beliefs_and_kl(
        self, summaries: Hidden, valid: Array, drawn: Subsample, key: PRNGKeyArray
    ) -> tuple[Gaussians, Weighted]:
        mean, log_std = self(summaries)
        belief = drawn.take(mean), drawn.take(log_std)
        # A few steps carry most of the KL, and it is cheap. So each drawn belief is charged the
        # mean over all of its trial's steps.
        reached = jnp.pad(valid, ((0, 0), (1, 0)), constant_values=True)
        # One step of an unbounded memory could otherwise make the KL overflow.
        log_std = jnp.clip(log_std, -_MOST_LOG_STD, _MOST_LOG_STD)
        return belief, {"kl": (1.0, belief_kl(mean, log_std, self.prior).mean(1, where=reached))}


# Compiled on its own, which fixes the order in which its gradient is summed: seeded runs repeat
# to the last bit only while that stays.
@partial(jax.jit, static_argnames="prior")
def belief_kl(
    mean: Float[Array, "trial time latent"],
    log_std: Float[Array, "trial time latent"],
    prior: Literal["previous", "fixed"] = "previous",
) -> Float[Array, "trial time"]:
    """Cost of each belief update: KL(q_t || q_{t-1}) with q_{-1} = N(0, I), or KL to N(0, I)."""
    if prior == "previous":
        old_mean, old_log_std = (
            jnp.pad(x[:, :-1], ((0, 0), (1, 0), (0, 0))) for x in (mean, log_std)
        )
    else:
        old_mean = old_log_std = jnp.zeros_like(mean)
    return gaussian_kl(mean, log_std, old_mean, old_log_std)


def gaussian_kl(
    mean: Float[Array, "*batch latent"],
    log_std: Float[Array, "*batch latent"],
    prior_mean: Float[Array, "*batch latent"],
    prior_log_std: Float[Array, "*batch latent"],
) -> Float[Array, "*batch"]:
    """KL(q || p) = sum_i log(s'/s) + (s^2 + (m - m')^2) / (2 s'^2) - 1/2

    for q = N(m, diag s^2) and p = N(m', diag s'^2).
    """
    log_ratio = log_std - prior_log_std
    shift = (mean - prior_mean) * jnp.exp(-prior_log_std)
    return jnp.sum((jnp.expm1(2 * log_ratio) + shift**2) / 2 - log_ratio, axis=-1)
