"""The settings of the agents that learn by TD3 from windows of steps, and whether they fit."""

from dataclasses import dataclass, field
from typing import Literal

from beliefrl.agents.parts import ComposedConfig
from beliefrl.belief.model import LossTerm
from beliefrl.envs.images import ObservationPart, find_parts
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError, unknown_name
from beliefrl.nets.convolution import PixelConfig, require_convolvable
from beliefrl.nets.observations import ObservationEncoder, require_images
from beliefrl.nets.sequences import SequenceModel
from beliefrl.nets.values import LayersConfig
from beliefrl.nets.window_encoder import ContextConfig, InputPartsConfig
from beliefrl.nets.windows import Layout
from beliefrl.rl.td3 import StepConfig
from beliefrl.settings.tree import SECTION
from beliefrl.settings.values import Count, Fraction, Frames, Natural, NonNegative, Positive


@dataclass(frozen=True, kw_only=True)
class ActingConfig:
    repeat: Count = 1
    """Frames for which each action is held."""
    noise: NonNegative = 1.0
    """Standard deviation of the noise on actions in training, whose bounds are -1 and 1 here."""
    final_noise: NonNegative = 0.1
    """The noise falls linearly to this."""
    noise_frames: Frames[Count] = 50_000
    """Frames over which it falls."""
    noisy_share: Fraction = 1.0
    """The share of steps that get any noise. Lower it where reward needs precise actions."""
    random_frames: Frames[Natural] = 2000
    """Frames at the start whose noise is uniform over all actions."""


@dataclass(frozen=True, kw_only=True)
class RowReplayConfig:
    rows: Count = 1_000_000
    """How many of the latest decisions are kept; an episode's final observation counts as one."""
    warmup_frames: Frames[Count] = 2000
    """Frames collected before the first update."""


@dataclass(frozen=True, kw_only=True)
class AdaptConfig:
    learning_rate: Positive = 3e-4
    """Adam's step size in adaptation."""
    new_updates: Natural = 100
    """Updates on the new task's own transitions."""
    old_updates: Natural = 25
    """Updates that follow on the replay, weighted by its likeness to the new task."""
    old_batch_steps: Count = 512
    """Transitions in each of those."""
    recent_rows: Count = 50_000
    """The classifier tells new transitions from as many among this many latest ones."""
    features: Literal["context", "all"] = "context"
    """The classifier reads the actor's context, or also its state and its image features."""
    inverse_penalty: Positive = 0.1
    """C: the weight of the classifier's data against its L2 penalty."""
    clip: NonNegative = 1.0
    """No weight is above e to this power."""
    normalise: bool = False
    """Map the weights onto the range of the classifier's chances."""
    proximal: NonNegative | None = 0.01
    """Weight on the squared distance from the original weights; none is 1 - ESS."""
    noise: NonNegative = 0.0
    """Noise on actions in the trials that `--adapt` learns from, and in DrQ's losses."""
    trials: Count = 1
    """How many trials `--adapt` plays on a task to learn from."""
    validation_trials: Natural = 0
    """It then plays so many more with each agent, and keeps the original unless that loses."""


@dataclass(frozen=True, kw_only=True)
class WindowedConfig(ComposedConfig):
    policy: LayersConfig
    acting: ActingConfig
    replay: RowReplayConfig
    td: StepConfig
    inputs: InputPartsConfig = field(default_factory=InputPartsConfig)
    context: ContextConfig = field(default_factory=ContextConfig)
    adapt: AdaptConfig = field(default_factory=AdaptConfig)
    pixels: PixelConfig | None = field(default=None, metadata=SECTION)
    """Without these, images are read as any other numbers."""

    def check(self, spec: Spec) -> None:
        self.bonus.check(set())
        if self.bonus.kind == "rare":
            raise UsageError("This method cannot use bonus.kind = rare. Use bebold.")
        self.refuse_parts(LossTerm, "this method learns no belief. Use varibad")
        self.refuse_parts(ObservationEncoder, "this method's encoder reads whole windows of steps")
        if not self.context.steps:
            self.refuse_parts(SequenceModel, "there is no context. Set context.steps above 0")

    def layout(self, spec: Spec) -> Layout:
        """Raises UsageError where the parts do not fit."""
        parts = find_parts(spec.observation_space)
        self._check_actions(spec)
        self._check_names(parts, len(spec.action_categories))
        if self.inputs.inertia:
            self._check_inertia(spec)
        if self.pixels:
            require_images("DrQ-v2", spec)
        read = [part for part in parts if part.name not in self.inputs.ignored]
        images = tuple(part for part in read if self.pixels and part.shades)
        vectors = [part for part in read if part not in images]
        vectors.sort(key=lambda part: part.name in self.inputs.special)
        if not read:
            raise UsageError("inputs.ignored leaves the agent nothing to read.")
        if named := self.inputs.special & {part.name for part in images}:
            raise UsageError(f"{min(named)} is an image, so only inputs.ignored can name it.")
        lookback = self.context.steps + (self.pixels.stack - 1 if self.pixels and images else 0)
        actions, repeat = len(spec.action_categories), self.acting.repeat
        layout = Layout(images, tuple(vectors), actions, repeat, lookback)
        if images:
            require_convolvable(layout.picture_shape)
        if self.replay.rows < (least := 2 * (lookback + self.td.steps + 1)):
            raise UsageError(f"replay.rows must be at least {least}, to hold a whole window.")
        if self.replay.warmup_frames >= self.run.frames:
            raise UsageError("replay.warmup_frames leaves nothing of run.frames. Lower it.")
        return layout

    def _check_actions(self, spec: Spec) -> None:
        name = "DrQ-v2" if self.pixels else "MQL"
        if any(spec.action_categories):
            raise UsageError(
                f"{name} needs continuous actions, and these are discrete. Use varibad or dqn."
            )
        if not spec.has_bounded_reals:
            raise UsageError(f"{name} needs bounded actions. Give the action space finite bounds.")

    def _check_names(self, parts: list[ObservationPart], actions: int) -> None:
        inputs, by_name = self.inputs, {part.name: part for part in parts}
        for name in sorted({*inputs.ignored, *inputs.special} - by_name.keys()):
            raise unknown_name("part of the observation", name, by_name, list_all=True)
        if both := set(inputs.embedded) & set(inputs.pooled):
            raise UsageError(f"{min(both)} is in inputs.embedded and in inputs.pooled. Choose one.")
        if inputs.past_actions and by_name[inputs.past_actions].columns != actions:
            raise UsageError(f"Each row of {inputs.past_actions} must be {actions} numbers.")
        if inputs.action_groups and sum(inputs.action_groups) != actions:
            raise UsageError(f"inputs.action_groups must add up to {actions}, an action's size.")

    def _check_inertia(self, spec: Spec) -> None:
        inputs, space = self.inputs, spec.action_space
        if inputs.past_actions in (None, *inputs.ignored):
            raise UsageError(
                "inputs.inertia needs inputs.past_actions, a part that is not ignored."
            )
        if set(space["low"]) != {-1} or set(space["high"]) != {1}:
            raise UsageError(
                "inputs.inertia needs actions, and rows of past ones, from -1 to 1. Rescale them."
            )
        if len(inputs.inertia) != (groups := len(inputs.action_groups) or 1):
            raise UsageError(f"inputs.inertia must have one share for each action group: {groups}.")
