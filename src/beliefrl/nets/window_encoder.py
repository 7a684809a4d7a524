"""The encoder that TD3's actor and critic share, in acting and in replay."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from beliefrl.envs.images import ObservationPart
from beliefrl.envs.spaces import Space, action_scaling
from beliefrl.nets.convolution import ConvNet, Images, PixelConfig, random_shift
from beliefrl.nets.layers import Module
from beliefrl.nets.normaliser import Normaliser
from beliefrl.nets.sequences import Cell
from beliefrl.nets.windows import Layout, Window
from beliefrl.settings.values import Count, Range, Width


@dataclass(frozen=True, kw_only=True)
class ContextConfig:
    steps: Annotated[int, Range(0, 256)] = 4
    """How many of the trial's latest steps a memory sums up as the context; 0 for no context."""
    hidden_size: Width = 16
    """Width of that memory."""
    cell: Cell = "gru"
    """The kind of memory: a GRU, or modules that compete for their input."""
    change: bool = True
    """Show it how each step changed the observation."""


@dataclass(frozen=True, kw_only=True)
class InputPartsConfig:
    """How the named parts of a Dict observation are read. The others are standardised."""

    ignored: tuple[str, ...] = ()
    """Parts that nothing reads."""
    embedded: tuple[str, ...] = ()
    """Parts that get a ReLU layer of their own, in their own units."""
    pooled: tuple[str, ...] = ()
    """Parts whose rows share such a layer and are summed, so that their order does not matter."""
    past_actions: str | None = None
    """A part whose rows are earlier actions. The critic adds each one's distance to the action."""
    action_groups: tuple[Count, ...] = ()
    """That distance is the mean over groups of these sizes; by default there is one group."""
    inertia: tuple[Annotated[float, Range(0, 0.99)], ...] = ()
    """For each group, the share of that part's last row in the action; noise gets the rest."""
    width: Width = 128
    """Width of the layers for embedded and pooled parts."""

    @property
    def special(self) -> set[str]:
        return {*self.embedded, *self.pooled, *filter(None, [self.past_actions])}

    def kept_share(self, actions: int) -> Float[np.ndarray, " action"]:
        """`inertia` for each number of an action."""
        return np.repeat(np.array(self.inertia, np.float32), self.action_groups or actions)


class EncodedWindow(NamedTuple):
    sight: Float[Array, "batch sight"] | None
    state: Float[Array, "batch state"] | None
    parts: dict[str, Float[Array, "batch row column"]]
    tokens: Float[Array, "batch step token"] | None = None
    present: Bool[Array, "batch step"] | None = None
    past_sight: Float[Array, "batch step sight"] | None = None


class WindowEncoder(Module):
    """Encodes the latest steps for TD3's actor and critic: images by DrQ-v2's convolutions, other
    numbers by the normaliser, and earlier steps as tokens for MQL's context."""

    stored_as: ClassVar = {"convolutions": "encoder", "normaliser": "features"}
    convolutions: ConvNet | None
    normaliser: Normaliser
    parts: InputPartsConfig = eqx.field(static=True)
    layout: Layout = eqx.field(static=True)
    pixels: PixelConfig | None = eqx.field(static=True)
    context: ContextConfig = eqx.field(static=True)
    special: tuple[ObservationPart, ...] = eqx.field(static=True)
    """The parts that `inputs.*` name, with their places in a row."""
    action_units: tuple[tuple[float, ...], ...] = eqx.field(static=True)
    """The centre and the half-width of each action entry's range."""

    def __init__(
        self,
        rng: np.random.Generator,
        layout: Layout,
        pixels: PixelConfig | None,
        context: ContextConfig,
        parts: InputPartsConfig,
        action_space: Space,
    ) -> None:
        self.layout, self.pixels, self.context, self.parts = layout, pixels, context, parts
        self.action_units = tuple(tuple(x.tolist()) for x in action_scaling(action_space)[:2])
        self.convolutions = None
        if pixels and layout.images:
            height, width, channels = layout.picture_shape
            shape = (height, width, channels * pixels.stack)
            self.convolutions = ConvNet(rng, shape, pixels.channels)
        starts = np.cumsum([0, *(len(part.categories) for part in layout.vectors)]).tolist()
        placed = [x._replace(start=at) for x, at in zip(layout.vectors, starts, strict=False)]
        self.special = tuple(part for part in placed if part.name in parts.special)
        plain = [count for x in placed if x not in self.special for count in x.categories]
        self.normaliser = Normaliser.create(tuple(plain), (0,) * layout.actions)

    @property
    def token_size(self) -> int:
        sizes = self.normaliser.sizes
        return sizes["state"] + sizes["action"] + 2 + self.context.change * sizes["change"]

    def plain(self, vector: Float[Array, "*batch vector"]) -> Float[Array, "*batch plain"]:
        return vector[..., : len(self.normaliser.observation_categories)]

    def __call__(self, window: Window, shift_key: PRNGKeyArray | None = None) -> EncodedWindow:
        now, sight, state = window.vector[:, -1], None, None
        if self.convolutions is not None and self.pixels is not None:
            images = self._stacked(window, self.layout.lookback)
            if shift_key is not None and self.pixels.shift:
                images = random_shift(images, self.pixels.shift, shift_key)
            sight = self.convolutions(images)
        if self.normaliser.observation_categories:
            state = self.normaliser.state(self.plain(now))
        parts = {x.name: x.of(now).reshape(len(now), -1, x.columns) for x in self.special}
        seen = EncodedWindow(sight, state, parts)
        return self._with_history(seen, window) if self.context.steps else seen

    def _with_history(self, seen: EncodedWindow, window: Window) -> EncodedWindow:
        first = self.layout.lookback - self.context.steps
        vectors, past = self.plain(window.vector[:, first:]), slice(first, -1)
        reward, final = (x[:, past, None] for x in (window.reward, window.final))
        moved = [self.normaliser.reward_moments.standardise(reward / self.layout.repeat)]
        tokens = [window.action[:, past], final]
        if self.normaliser.observation_categories:
            tokens.append(self.normaliser.state(vectors[:, :-1]))
            if self.context.change:
                change = (vectors[:, 1:] - vectors[:, :-1]) / self.layout.repeat
                moved.append(self.normaliser.change_moments.standardise(change))
        tokens += [x * (1 - final) for x in moved]
        seen = seen._replace(
            tokens=jnp.concatenate(tokens, -1), present=window.present[:, past] > 0
        )
        if self.convolutions is None:
            return seen
        stacks = [self._stacked(window, row) for row in range(first, self.layout.lookback)]
        images = jnp.concatenate([x[:, None] for x in stacks], axis=1)
        sight = jax.lax.stop_gradient(self.convolutions)(images.reshape(-1, *images.shape[2:]))
        return seen._replace(past_sight=sight.reshape(*images.shape[:2], -1))

    def _stacked(self, window: Window, row: int) -> Images:
        """The frame stack at `row`. An episode's first image is repeated to fill it."""
        assert self.pixels is not None
        images = [window.image[:, row]]
        for back in range(1, self.pixels.stack):
            reaches = (window.age[:, row] >= back)[:, None, None, None]
            images.append(jnp.where(reaches, window.image[:, row - back], images[-1]))
        return jnp.concatenate(images[::-1], axis=-1)
