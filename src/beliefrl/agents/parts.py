"""Settings with room for a bonus and for a user's own parts, and building those parts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from beliefrl.belief.model import LossTerm
from beliefrl.core.method import MethodConfig
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.importing import describe_failure
from beliefrl.nets.gru import GRU
from beliefrl.nets.layers import parameter
from beliefrl.nets.linear_recurrence import LinearRecurrence
from beliefrl.nets.modular import ModularCell
from beliefrl.nets.observations import ObservationEncoder
from beliefrl.nets.parts import Part, Sizes
from beliefrl.nets.pooling import Pooling
from beliefrl.nets.sequences import Cells, MakeMemory, SequenceModel, SideBySide
from beliefrl.rl.bonus import BonusConfig
from beliefrl.settings.tree import NOT_A_SETTING

_MODULES, _ACTIVE = 4, 3
_UNROLL_TOLERANCE = 1e-2


@dataclass(frozen=True, kw_only=True)
class ComposedConfig(MethodConfig):
    bonus: BonusConfig = field(default_factory=BonusConfig)
    parts: tuple[tuple[str, Any], ...] = field(default=(), metadata=NOT_A_SETTING)
    """(name of its settings section, class) for each part that the user added."""

    def parts_of(self, role: type[Part]) -> dict[str, Any]:
        return {name: kind for name, kind in self.parts if issubclass(kind, role)}

    def refuse_parts(self, role: type[Part], reason: str) -> None:
        for kind in self.parts_of(role).values():
            raise UsageError(f"{kind.__name__} cannot be added: {reason}.")

    def built_parts(
        self, role: type[Part], rng: np.random.Generator, sizes: Sizes
    ) -> dict[str, Any]:
        kinds = self.parts_of(role).items()
        return {name: _built(kind, rng, getattr(self, name), sizes) for name, kind in kinds}

    def memory_maker(
        self, cell: Cells, horizon: int, sizes: Sizes, most_kept: float = 1
    ) -> MakeMemory:
        """The user's sequence model if there is one, and else the built-in `cell`."""
        if cell != "gru":
            self.refuse_parts(SequenceModel, f"the setting cell = {cell} asks for another memory")

        def make(rng: np.random.Generator, inputs: int) -> SequenceModel:
            for own in self.built_parts(SequenceModel, rng, replace(sizes, inputs=inputs)).values():
                return own
            models = [
                _built_in(x, rng, inputs, sizes.hidden, horizon, most_kept) for x in cell.split("+")
            ]
            return SideBySide(*models) if len(models) > 1 else models[0]

        return make


def _built_in(
    kind: str, rng: np.random.Generator, inputs: int, size: int, horizon: int, most_kept: float
) -> SequenceModel:
    if kind in ("pooled", "keyed"):
        # The keyed slots belong to the policy. A belief needs one summary, which is the pool.
        return Pooling(rng, inputs, size)
    if kind == "modular":
        return ModularCell(rng, inputs, 0, (_MODULES, math.ceil(size / _MODULES)), _ACTIVE, horizon)
    return (GRU if kind == "gru" else LinearRecurrence)(rng, inputs, size, horizon, most_kept)


def sizes_for(widths: Mapping[str, int], hidden: int, spec: Spec) -> Sizes:
    """`widths` are those of a normalised step."""
    state, action = widths["state"], widths["action"]
    return Sizes(inputs=state, hidden=hidden, state=state, action=action, spec=spec)


class _WithConstants(SequenceModel, ObservationEncoder, LossTerm):
    """A part whose leaves include functions or numbers, as Equinox's own layers have."""

    stored_as: ClassVar = {"weights": ""}
    weights: Any
    constants: Any = eqx.field(static=True)

    def start(self) -> PyTree:
        return self._whole().start()

    def step(self, carry: Any, x: Array) -> Any:
        return self._whole().step(carry, x)

    def unroll(self, x: Array, backprop_steps: int | None = None) -> Array:
        return self._whole().unroll(x, backprop_steps)

    def __call__(self, *inputs: Any) -> Any:
        return self._whole()(*inputs)

    def _whole(self) -> Any:
        return eqx.combine(self.weights, jax.tree.unflatten(*self.constants))


def _built(kind: Any, rng: np.random.Generator, settings: Any, sizes: Sizes) -> Part:
    """Builds a user's part and traces it once, so that mistakes show before training starts."""
    try:
        weights, rest = eqx.partition(part := kind(rng, settings, sizes), eqx.is_inexact_array)
        for path, leaf in jax.tree.leaves_with_path(rest):
            if eqx.is_array(leaf):
                raise TypeError(f"self{jax.tree_util.keystr(path)} must be floats, or a tuple")
        jax.eval_shape(lambda: _try_out(part, sizes))
        if isinstance(part, SequenceModel):
            _compare_unrolling(part, sizes.inputs)
    except Exception as error:
        raise UsageError(f"The part {kind.__name__} failed: {describe_failure(error)}") from error
    weights, (leaves, structure) = jax.tree.map(parameter, weights), jax.tree.flatten(rest)
    constants = (structure, tuple(leaves))
    return _WithConstants(getattr(part, "size", 0), weights, constants) if leaves else weights


def _try_out(part: Part, sizes: Sizes) -> None:
    if isinstance(part, SequenceModel):
        carry, output = part.step(start := part.start(), jnp.zeros(sizes.inputs))
        before, after = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", (start, carry))
        if before != after:
            raise TypeError(f"step must return a carry like start's, {before}, not {after}")
    elif isinstance(part, ObservationEncoder):
        output = part(jnp.zeros(len(sizes.spec.observation_categories)), jnp.zeros(sizes.inputs))
    else:
        return
    if output.shape != (part.size,):
        raise TypeError(f"its size is {part.size}, but its output has the shape {output.shape}")


def _compare_unrolling(memory: SequenceModel, inputs: int) -> None:
    """The agent acts by `step` and learns by `unroll`, so a difference would only learn badly."""
    x = np.random.default_rng(0).normal(size=(3, 7, inputs)).astype(np.float32)

    def unrolled(kind: type[SequenceModel], name: str) -> Array:
        starts = [jax.vmap(lambda _: memory.start())(x)] if name == "unroll_from" else []
        return jax.jit(lambda x: getattr(kind, name)(memory, *starts, x, None))(x)

    for name in ("unroll", "unroll_from"):
        if getattr(type(memory), name) is getattr(SequenceModel, name):
            continue
        with jax.ensure_compile_time_eval():
            own, stepped = (np.asarray(unrolled(k, name)) for k in (type(memory), SequenceModel))
        if own.shape != stepped.shape:
            raise TypeError(f"{name} must give the shape {stepped.shape}, not {own.shape}")
        if not (gap := np.abs(own - stepped).max()) <= _UNROLL_TOLERANCE * np.abs(stepped).max():
            raise TypeError(f"{name} must give what step gives, but differs by up to {gap:.3g}")
