"""What the parts that a user can add to a method have in common."""

from dataclasses import dataclass
from typing import Any

import equinox as eqx
from jaxtyping import Array, Float

from beliefrl.envs.spec import Spec

Weighted = dict[str, tuple[float, Float[Array, "..."]]]
"""Loss terms by name, each as (weight, value)."""


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """The widths that a part is built for."""

    inputs: int
    """Width of what it reads: an embedded step, a normalised observation, or the latent."""
    hidden: int
    """The width that the settings ask of a memory."""
    state: int
    """Width of a normalised observation."""
    action: int
    """Width of an action, with discrete entries one-hot."""
    spec: Spec


class Part(eqx.Module):
    """Built as `Part(rng, settings, sizes)`. Its arrays are its weights, and all are trained."""

    @dataclass(frozen=True)
    class Settings:
        """A part may define its own, whose fields become flags."""

    settings: Any = eqx.field(static=True, default=None, kw_only=True)
