"""What a part or a method outside the package is built from."""

import dataclasses
from collections.abc import Hashable
from dataclasses import replace

from beliefrl.agents.parts import ComposedConfig
from beliefrl.belief.model import BeliefBatch, LossTerm
from beliefrl.core.method import Learner, Method, MethodConfig, Phase, RunConfig, Settings
from beliefrl.core.policy import Belief, Percept, Policy
from beliefrl.core.trials import Transition, Trials
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError
from beliefrl.methods.registry import find_method
from beliefrl.nets.gru import GRU
from beliefrl.nets.layers import MLP, Linear
from beliefrl.nets.observations import ObservationEncoder
from beliefrl.nets.parts import Part, Sizes
from beliefrl.nets.sequences import SequenceModel
from beliefrl.settings.tree import with_sections

__all__ = [
    "GRU",
    "MLP",
    "Belief",
    "BeliefBatch",
    "Learner",
    "Linear",
    "LossTerm",
    "Method",
    "MethodConfig",
    "ObservationEncoder",
    "Percept",
    "Phase",
    "Policy",
    "RunConfig",
    "SequenceModel",
    "Sizes",
    "Spec",
    "Transition",
    "Trials",
    "with_parts",
]


def with_parts(method: str | Method, /, **parts: type[Part]) -> Method:
    """`method` with a memory or an observation encoder in place of its own, or more loss terms.

    Args:
        method: A name from `beliefrl list`, or the result of an earlier call.
        parts: Subclasses of `SequenceModel`, `ObservationEncoder` or `LossTerm`. Each keyword
            names the section of flags for that part's `Settings`.
    """
    base = find_method(method)
    for name, kind in parts.items():
        if not (
            isinstance(kind, type)
            and issubclass(kind, (SequenceModel, ObservationEncoder, LossTerm))
        ):
            raise UsageError(
                f"{name} must be a subclass of SequenceModel, ObservationEncoder or LossTerm."
            )
        if not (dataclasses.is_dataclass(kind.Settings) and issubclass(kind.Settings, Hashable)):
            raise UsageError(f"{kind.__name__}.Settings needs @dataclass(frozen=True).")

    def defaults(spec: Spec) -> MethodConfig:
        if not isinstance(config := base.defaults(spec), ComposedConfig):
            raise UsageError("Parts can be added only to the built-in methods.")
        config = replace(config, parts=(*config.parts, *parts.items()))
        for role in (SequenceModel, ObservationEncoder):
            if len(rivals := config.parts_of(role)) > 1:
                raise UsageError(f"A method has one {role.__name__}. Choose {' or '.join(rivals)}.")
        return with_sections(config, **{name: kind.Settings() for name, kind in parts.items()})

    def untuned(spec: Spec) -> Settings:
        """A memory of the user's stands alone, so that a comparison is of that memory."""
        replaces = any(issubclass(kind, SequenceModel) for kind in parts.values())
        settings = base.untuned(spec) if base.untuned else {}
        return {k: x for k, x in settings.items() if not (replaces and k == "encoder.cell")}

    return replace(base, defaults=defaults, untuned=untuned)
