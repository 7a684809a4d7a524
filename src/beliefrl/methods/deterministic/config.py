"""Which parts such an agent has, and whether they fit the family."""

from dataclasses import dataclass, field
from typing import Literal

from beliefrl.envs.images import Part, find_parts
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError, unknown_name
from beliefrl.learners.td3 import TD3, DrQ, StepConfig
from beliefrl.methods.base import MethodConfig
from beliefrl.nets.pixels import LEAST_SIDE, PixelConfig
from beliefrl.nets.senses import ContextConfig, PartsConfig
from beliefrl.nets.values import LayersConfig
from beliefrl.nets.windows import Layout
from beliefrl.settings.values import Count, Fraction, Natural, NonNegative, Positive


@dataclass(frozen=True, kw_only=True)
class ActingConfig:
    repeat: Count = 1
    """Frames for which each action is held."""
    noise: NonNegative = 1.0
    """Standard deviation of the noise on actions in training, whose bounds are -1 and 1 here."""
    final_noise: NonNegative = 0.1
    """It falls linearly to this."""
    noise_frames: Count = 50_000
    """Frames over which it falls."""
    noisy_share: Fraction = 1.0
    """The share of steps that get any noise. Lower it where reward needs precise actions."""
    random_frames: Natural = 2000
    """Frames at the start whose noise is uniform over all actions."""


@dataclass(frozen=True, kw_only=True)
class ReplayConfig:
    rows: Count = 1_000_000
    """How many of the latest decisions are kept; an episode's final observation counts as one."""
    warmup_frames: Count = 2000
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
    """It reads the actor's context, or also its state and its image features."""
    inverse_penalty: Positive = 0.1
    """C: the weight of the classifier's data against its L2 penalty."""
    clip: NonNegative = 1.0
    """No weight is above e to this power."""
    normalise: bool = False
    """Map the weights onto the range of the classifier's chances."""
    proximal: NonNegative | None = 0.01
    """Weight on the squared distance from the original weights; none is 1 - ESS."""
    noise: NonNegative = 0.0
    """Noise on actions in the trial that `evaluate --adapt` learns from, and in DrQ's losses."""


@dataclass(frozen=True, kw_only=True)
class DeterministicConfig(MethodConfig):
    policy: LayersConfig = field(default_factory=LayersConfig)
    inputs: PartsConfig = field(default_factory=PartsConfig)
    context: ContextConfig = field(default_factory=ContextConfig)
    acting: ActingConfig = field(default_factory=ActingConfig)
    replay: ReplayConfig = field(default_factory=ReplayConfig)
    td: StepConfig = field(default_factory=StepConfig)
    adapt: AdaptConfig = field(default_factory=AdaptConfig)


@dataclass(frozen=True)
class Assembly:
    config: DeterministicConfig
    style: TD3 | DrQ
    pixels: PixelConfig | None = None
    """Without these, images are read as any other numbers."""

    def layout(self, spec: Spec) -> Layout:
        """Raises UsageError where the parts do not fit."""
        config, parts = self.config, find_parts(spec.observation_space)
        self._check_actions(spec)
        self._check_names(parts, len(spec.action_categories))
        if self.pixels and not any(part.shades for part in parts):
            raise UsageError(
                "DrQ-v2 needs images: arrays of uint8, or with the same finite bounds "
                "throughout. Add --env.pixels to a gym:ID environment, or use sac or mql."
            )
        read = [part for part in parts if part.name not in config.inputs.ignored]
        images = tuple(part for part in read if self.pixels and part.shades)
        vectors = [part for part in read if part not in images]
        vectors.sort(key=lambda part: part.name in config.inputs.special)
        if not read:
            raise UsageError("inputs.ignored leaves the agent nothing to read.")
        if named := config.inputs.special & {part.name for part in images}:
            raise UsageError(f"{min(named)} is an image, so only inputs.ignored can name it.")
        lookback = config.context.steps + (self.pixels.stack - 1 if self.pixels and images else 0)
        actions, repeat = len(spec.action_categories), config.acting.repeat
        layout = Layout(images, tuple(vectors), actions, repeat, lookback)
        if images and min(layout.picture_shape[:2]) < LEAST_SIDE:
            raise UsageError(
                f"The convolutions need images of at least {LEAST_SIDE} pixels a side. Use larger "
                "ones, or raise run.image_size."
            )
        if config.replay.rows < (least := 2 * (lookback + config.td.steps + 1)):
            raise UsageError(f"replay.rows must be at least {least}, to hold a whole window.")
        if config.replay.warmup_frames >= config.run.frames:
            raise UsageError("replay.warmup_frames leaves nothing of run.frames. Lower it.")
        return layout

    def _check_actions(self, spec: Spec) -> None:
        space, name = spec.action_space, "DrQ-v2" if self.pixels else "MQL"
        if all(spec.action_categories):
            raise UsageError(
                f"{name} needs continuous actions, and these are discrete. Use varibad or dqn."
            )
        if None in space["low"] + space["high"]:
            raise UsageError(f"{name} needs bounded actions. Give the action space finite bounds.")

    def _check_names(self, parts: list[Part], actions: int) -> None:
        inputs, by_name = self.config.inputs, {part.name: part for part in parts}
        for name in sorted({*inputs.ignored, *inputs.special} - by_name.keys()):
            raise unknown_name("part of the observation", name, by_name, list_all=True)
        if both := set(inputs.embedded) & set(inputs.pooled):
            raise UsageError(f"{min(both)} is in inputs.embedded and in inputs.pooled. Choose one.")
        if inputs.past_actions and by_name[inputs.past_actions].columns != actions:
            raise UsageError(f"Each row of {inputs.past_actions} must be {actions} numbers.")
        if inputs.action_groups and sum(inputs.action_groups) != actions:
            raise UsageError(f"inputs.action_groups must add up to {actions}, an action's size.")
