"""The settings that all objectives share."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from beliefrl.core.method import MethodConfig
from beliefrl.distillation.mixture import MixtureConfig
from beliefrl.errors import UsageError
from beliefrl.settings.values import Common, Count, Fraction, Frames, Positive, Range, Width


@dataclass(frozen=True, kw_only=True)
class LatentConfig:
    bits: Common[Annotated[int, Range(1, 24)]] = 6
    """Learned bits in a code, beside the labels."""
    actions: Annotated[int, Range(2, 64)] = 3
    """Latent actions that stand for continuous ones. Discrete actions stay as they are."""
    quantised: bool = False
    """For bounded continuous actions and `imitation`: the bits are the binary digits of the action,
    dealt out among its entries. It follows a regulator far more finely."""
    stack: Annotated[int, Range(1, 64)] = 1
    """How many of the latest observations make up the state."""
    encoder_layers: tuple[Width, ...] = (128, 128)
    """Hidden layers of the network from states to bits."""
    layers: tuple[Width, ...] = (64, 64)
    """Hidden layers of every other network."""
    form: Literal["mdp", "chain"] = "mdp"
    """In a chain, the transition and reward models do not see the action."""
    stochastic_embedding: bool = False
    """Sample the bits too wherever actions are sampled. Deterministic acting never does."""
    clips_rewards: bool = False
    """Clip the reward model's output softly to the declared range of rewards."""
    reset_stay: Annotated[float, Range(0, 0.9)] = 0.75
    """In training, the chance that the reset state leads to itself."""

    def __post_init__(self) -> None:
        if not self.layers:
            raise UsageError("latent.layers needs at least one layer, such as 64.")


@dataclass(frozen=True, kw_only=True)
class MimicConfig:
    share: Fraction = 1.0
    """Epsilon: the chance that the controller acts in a step of training, and not the teacher."""
    decay: Fraction = 0.0
    """The fraction by which that falls with each update."""
    warmup_frames: Frames[Count] = 10_000
    """Frames that the teacher plays alone before anything learns."""


@dataclass(frozen=True, kw_only=True)
class PriorityConfig:
    capacity: Count = 262_144
    """Recent moves that are kept."""
    priorities: Literal["none", "bucket", "loss"] = "none"
    """Favour moves from rare codes, or moves with a high loss."""
    exponent: Fraction = 0.33
    """A move is drawn in proportion to its priority to this power."""
    correction: Fraction = 0.4
    """The power of the importance weights at the start; 1 removes all bias."""
    correction_growth: Fraction = 7e-5
    """The share of its way to 1 that it goes with each update."""


@dataclass(frozen=True, kw_only=True)
class StepsConfig:
    learning_rate: Positive = 2e-3
    """Adam's step size at the start."""
    final_rate: Fraction = 0.0
    """The step size falls linearly to this fraction of its start; 1 keeps it constant."""
    momentum: Annotated[float, Range(0, 0.999)] = 0.9
    """Adam's first beta."""
    updates: Count = 256
    """Gradient steps in each iteration."""
    batch_moves: Annotated[int, Range(2)] = 128
    """Moves in each step."""
    max_grad_norm: Positive | None = 10.0
    """Gradient-norm clipping threshold for each part; none turns it off."""
    annealing_delay: Annotated[int, Range(0)] = 0
    """Updates before any schedule starts to move."""
    policy_only_frames: Frames[Count | None] = None
    """From this frame on, the bits and their decoder are frozen."""


@dataclass(frozen=True, kw_only=True)
class DistillConfig(MethodConfig):
    latent: LatentConfig = field(default_factory=LatentConfig)
    mimic: MimicConfig = field(default_factory=MimicConfig)
    replay: PriorityConfig = field(default_factory=PriorityConfig)
    steps: StepsConfig = field(default_factory=StepsConfig)
    action_decoder: MixtureConfig = field(default_factory=MixtureConfig)
