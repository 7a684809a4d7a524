"""The recurrent encoder that turns a history into a belief (Zintgraf et al., 2020)."""

from collections.abc import Mapping
from dataclasses import dataclass

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from beliefrl.nets.gru import GRU, Hidden
from beliefrl.nets.layers import Embedding, Linear, relu
from beliefrl.nets.subtasks import Composition, Latent, MixtureHeads, SubtaskConfig
from beliefrl.settings.values import Count, OptionalWidth, Width

Inputs = Mapping[str, Float[Array, "*batch _"]]
# One step moves a dense reward by a small part of its spread.
_PROGRESS_GAIN = 8.0


@dataclass(frozen=True, kw_only=True)
class RecurrentConfig:
    hidden_size: Width = 64
    """Width of the GRU."""
    state_embedding: OptionalWidth = 32
    """Width given to the next observation; 0 leaves it out."""
    action_embedding: OptionalWidth = 16
    """Width given to the action; 0 leaves it out."""
    reward_embedding: OptionalWidth = 16
    """Width given to the reward; 0 leaves it out."""
    change_embedding: OptionalWidth = 16
    """Width given to the change in the observation, which shows dynamics; 0 leaves it out."""
    progress_embedding: OptionalWidth = 0
    """Width given to the change in the reward, which shows whether a step helped where rewards
    are dense; 0 leaves it out."""
    long_memory: bool = True
    """Start the GRU with time constants up to the trial's length, in place of zero biases."""
    backprop_steps: Count | None = None
    """Cut the gradient through time after this many steps; none never cuts it."""

    @property
    def widths(self) -> dict[str, int]:
        widths = {
            "next_state": self.state_embedding,
            "action": self.action_embedding,
            "reward": self.reward_embedding,
            "change": self.change_embedding,
            "progress": self.progress_embedding,
        }
        return {name: width for name, width in widths.items() if width}


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(RecurrentConfig):
    latent_size: Width = 8
    """Dimensions of the task variable."""


def progress(
    reward: Float[Array, "*batch 1"],
    before: Float[Array, "*batch 1"],
    starts: Bool[Array, "*batch"],
) -> Float[Array, "*batch 1"]:
    """The change in the standardised reward; none in the step that starts an episode."""
    return jnp.where(starts[..., None], 0, jnp.tanh(_PROGRESS_GAIN * (reward - before)))


class Recurrent(eqx.Module):
    """A summary of the history."""

    embedding: Embedding
    gru: GRU
    backprop_steps: int | None = eqx.field(static=True)

    def __init__(
        self,
        rng: np.random.Generator,
        config: RecurrentConfig,
        sizes: Mapping[str, int],
        steps: int,
    ) -> None:
        known = {**sizes, "progress": 1}
        sizes = {name: known[name] for name in config.widths} | {"episode_end": 1}
        self.embedding = Embedding(rng, sizes, config.widths | {"episode_end": 0}, relu)
        horizon = steps if config.long_memory else 1
        self.gru = GRU(rng, self.embedding.size, config.hidden_size, horizon)
        self.backprop_steps = config.backprop_steps

    @property
    def reads_progress(self) -> bool:
        return "progress" in self.embedding.layers

    def step(self, hidden: Hidden, inputs: Inputs, episode_end: Bool[Array, "*batch"]) -> Hidden:
        """If it reads progress, `inputs` has that too."""
        return self.gru.step(hidden, self._embed(inputs, episode_end))

    def unroll(
        self, inputs: Inputs, episode_end: Bool[Array, "trial time"]
    ) -> Float[Array, "trial time_plus_1 hidden"]:
        """State t has read the first t transitions."""
        if self.reads_progress:
            starts = jnp.pad(episode_end[:, :-1], ((0, 0), (1, 0)), constant_values=True)
            reward = inputs["reward"]
            inputs = {**inputs, "progress": progress(reward, jnp.roll(reward, 1, axis=1), starts)}
        return self.gru.unroll(self._embed(inputs, episode_end), self.backprop_steps)

    def _embed(self, inputs: Inputs, episode_end: Bool[Array, "*batch"]) -> Array:
        return self.embedding({**inputs, "episode_end": episode_end[..., None].astype(jnp.float32)})


class Encoder(Recurrent):
    heads: Linear | MixtureHeads
    latent_size: int = eqx.field(static=True)

    def __init__(
        self,
        rng: np.random.Generator,
        config: EncoderConfig,
        sizes: Mapping[str, int],
        steps: int,
        mixture: SubtaskConfig | None = None,
    ) -> None:
        super().__init__(rng, config, sizes, steps)
        self.latent_size = config.latent_size
        if mixture is None:
            self.heads = Linear(rng, config.hidden_size, 2 * config.latent_size, 0.5)
        else:
            self.heads = MixtureHeads(rng, mixture, config.hidden_size, config.latent_size)

    def belief(self, hidden: Hidden, gumbel: Composition | None = None) -> tuple[Latent, Latent]:
        """(mean, log standard deviation). With `gumbel`, a mixture samples its composition."""
        heads = self.heads
        if isinstance(heads, MixtureHeads):
            shares = heads.composition(hidden) if gumbel is None else heads.sample(hidden, gumbel)
            return heads.posterior(hidden, shares)
        mean, log_variance = jnp.split(heads(hidden), 2, axis=-1)
        return mean, log_variance / 2
