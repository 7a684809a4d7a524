"""What a policy reads."""

from dataclasses import dataclass
from typing import Literal

from beliefrl.settings.values import Rare

InputName = Literal[
    "state",
    "clock",
    "belief",
    "sample",
    "composition",
    "reward_map",
    "memory",
    "readout",
    "exact_belief",
    "task",
]
SITUATION = ("state", "clock")
"""The inputs that say nothing about the task. The others are the context."""
FROM_BELIEF = ("belief", "sample", "composition", "reward_map", "readout")
FROM_ENCODER = (*FROM_BELIEF, "memory")


@dataclass(frozen=True, kw_only=True)
class InputConfig:
    inputs: tuple[InputName, ...] = ("state", "clock", "belief")
    """What the policy reads. `task` and `exact_belief` come from the environment."""
    standardise: Rare[tuple[InputName, ...]] = ("belief", "sample", "task")
    """Context inputs to standardise by running moments. Real-valued states always are."""
    one_hot: Rare[bool] = True
    """Encode discrete observations as one-hot vectors, in place of standardised numbers."""
