"""The levels of a recurrent core, each with its own job and loss (Rohani et al., 2022)."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float

from beliefrl.errors import UsageError
from beliefrl.nets.gru import GRU
from beliefrl.nets.layers import Embedding, Linear, relu
from beliefrl.nets.modular import ModularCell
from beliefrl.nets.sequences import Cell, Hidden, SequenceModel
from beliefrl.settings.values import OptionalWidth, Rare, Width

LevelName = Literal["control", "value", "world"]
"""From the bottom up."""


class Shape(NamedTuple):
    modules: int
    active: int
    module_size: int

    @property
    def hidden_size(self) -> int:
        return self.modules * self.module_size


@dataclass(frozen=True, kw_only=True)
class LevelConfig:
    modules: Width | None = None
    """Modules in this level; none is core.modules."""
    active: Width | None = None
    """How many of them change at each step; none is core.active."""
    module_size: Width | None = None
    """Width of each; none is core.module_size."""


@dataclass(frozen=True, kw_only=True)
class CoreConfig:
    levels: tuple[LevelName, ...] = ()
    """Recurrent levels, from the bottom up. The policy reads and trains `control`; `value` learns
    to predict returns; `world` learns with the lookahead decoders."""
    top_down: tuple[LevelName, ...] | None = None
    """The levels that read the next one above them; none links all that can."""
    cell: Cell = "modular"
    """A level is made of modules that compete for its input, or is one GRU as large as they."""
    modules: Width = 4
    """Modules in each level."""
    active: Width = 3
    """How many of them change at each step."""
    module_size: Width = 8
    """Width of each module."""
    competes: Rare[bool] = True
    """Choose the modules by their attention to the input. Otherwise their states alone decide."""
    value: Rare[LevelConfig] = field(default_factory=LevelConfig)
    world: Rare[LevelConfig] = field(default_factory=LevelConfig)
    embedding_size: Width = 32
    """Width that each level gives to the observation."""
    previous_embedding: OptionalWidth = 0
    """Width that it gives to the observation that a step was taken in; 0 leaves that out."""
    output_size: Width = 16
    """Width of a level's output."""

    def shape(self, name: LevelName) -> Shape:
        own = getattr(self, name, LevelConfig())
        return Shape(*(getattr(own, x) or getattr(self, x) for x in Shape._fields))

    @property
    def ordered(self) -> list[LevelName]:
        return [name for name in get_args(LevelName) if name in self.levels]

    def above(self, name: LevelName) -> LevelName | None:
        """The level that `name` reads."""
        linked = self.top_down is None or name in self.top_down
        return dict(zip(self.ordered, self.ordered[1:], strict=False)).get(name) if linked else None

    def check(self) -> None:
        for name in self.ordered or ["control"]:
            modules, active, _ = self.shape(name)
            if self.cell == "modular" and active > modules:
                prefix = "core" if name == "control" else f"core.{name}"
                raise UsageError(
                    f"{prefix}.active = {active} is more than the {modules} of {prefix}.modules. "
                    "Lower it, or add modules."
                )
        for name in self.top_down or ():
            if self.above(name) is None:
                lack = "no level above it" if name in self.levels else "no such level"
                raise UsageError(
                    f"core.top_down links {name}, but core.levels has {lack}. Add the level, or "
                    "remove the link."
                )
        if "value" in self.levels and ("control" not in self.levels or not self.above("control")):
            raise UsageError(
                "The value level reaches the policy only through control. Add control to "
                "core.levels and to core.top_down, or remove value."
            )


class Level(eqx.Module):
    """One of BIMRL's recurrent levels. It reads each step, the belief, and the level above."""

    embedding: Embedding
    cell: SequenceModel
    to_output: Linear

    def __init__(
        self,
        rng: np.random.Generator,
        config: CoreConfig,
        name: LevelName,
        sizes: Mapping[str, int],
        horizon: int,
    ) -> None:
        """`sizes` are those of a step's features, the `belief`, and what is `recalled`."""
        widths = {"next_state": config.embedding_size, "action": 8, "reward": 8, "belief": 0}
        widths |= {"state": config.previous_embedding} if config.previous_embedding else {}
        widths = {key: width for key, width in widths.items() if key in sizes}
        read = {key: sizes[key] for key in widths} | {"episode_end": 1}
        self.embedding = Embedding(rng, read, widths | {"episode_end": 0}, relu)
        inputs = self.embedding.size + sizes.get("recalled", 0)
        shape, upper = config.shape(name), config.above(name)
        above = config.shape(upper).hidden_size if upper else 0
        if config.cell == "gru":
            self.cell = GRU(rng, inputs + above, shape.hidden_size, horizon)
        else:
            grid = (shape.modules, shape.module_size)
            self.cell = ModularCell(
                rng, inputs, above, grid, shape.active, horizon, config.competes
            )
        self.to_output = Linear(rng, shape.hidden_size, config.output_size, 2.0)

    def embed(
        self,
        step: Mapping[str, Float[Array, "*batch _"]],
        episode_end: Bool[Array, "*batch"],
        belief: Float[Array, "*batch belief"],
    ) -> Float[Array, "*batch embedded"]:
        ended = episode_end[..., None].astype(jnp.float32)
        return self.embedding(
            {**step, "episode_end": ended, "belief": jax.lax.stop_gradient(belief)}
        )

    def step(self, hidden: Hidden, x: Float[Array, " inputs"], above: Hidden | None) -> Hidden:
        return self.cell.step(hidden, _joined(x, above))[1]

    def unroll(
        self, x: Float[Array, "trial time inputs"], above: Float[Array, "trial time hidden"] | None
    ) -> Float[Array, "trial time_plus_1 hidden"]:
        """State t has read the first t steps."""
        return jnp.pad(self.cell.unroll(_joined(x, above)), ((0, 0), (1, 0), (0, 0)))

    def output(self, hidden: Float[Array, "*batch hidden"]) -> Float[Array, "*batch output"]:
        return jnp.tanh(self.to_output(hidden))


def _joined(x: Array, above: Array | None) -> Array:
    return x if above is None else jnp.concatenate([x, stop_gradient(above)], axis=-1)
