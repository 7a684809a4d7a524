"""Environments seen through pictures."""

import os
from dataclasses import dataclass
from typing import Annotated, Any

import gymnasium
import numpy as np
from gymnasium import spaces
from jaxtyping import UInt8
from PIL import Image, ImageDraw

from beliefrl.envs.host.family import Recipe, TaskFamily
from beliefrl.envs.opengl import find_backend
from beliefrl.settings.values import Count, Range

Picture = UInt8[np.ndarray, "height width 3"]
_RENDERED_SIDE, _OVERSAMPLING = 84, 4


def render_without_screen() -> None:
    """For pygame, on which Gymnasium's classic environments draw."""
    for name, value in (("SDL_VIDEODRIVER", "dummy"), ("SDL_AUDIODRIVER", "dummy")):
        os.environ.setdefault(name, value)
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")


class Rendered(gymnasium.ObservationWrapper):
    """Shows what the environment renders, in place of its observation."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        if hasattr(env.unwrapped, "mujoco_renderer") and not os.environ.get("MUJOCO_GL"):
            os.environ["MUJOCO_GL"] = find_backend()
        self.observation_space = spaces.Box(0, 255, (_RENDERED_SIDE, _RENDERED_SIDE, 3), np.uint8)

    def observation(self, observation: Any) -> Picture:
        self._own_viewer()
        image = Image.fromarray(np.asarray(self.env.render(), np.uint8)).convert("RGB")
        return np.asarray(image.resize((_RENDERED_SIDE, _RENDERED_SIDE), Image.Resampling.BOX))

    def close(self) -> None:
        if viewer := self._own_viewer():
            viewer.con.free()
        super().close()

    def _own_viewer(self) -> Any:
        """Gymnasium's MuJoCo viewers draw, and free buffers, in whichever context is current."""
        viewer = getattr(getattr(self.unwrapped, "mujoco_renderer", None), "viewer", None)
        if viewer is not None:
            viewer.make_context_current()
        return viewer


@dataclass(frozen=True)
class PixelPendulum(Recipe):
    """One task: swing a pendulum up and hold it, seeing only a small picture."""

    size: Annotated[int, Range(16, 512)] = 32
    """Pixels a side."""
    max_episode_steps: Count = 200
    """The time limit of an episode."""

    def family(self) -> TaskFamily:
        return TaskFamily(
            lambda task: _DrawnPendulum(self),
            train_tasks=[()],
            episodes_per_trial=1,
            max_episode_steps=self.max_episode_steps,
        )


class _DrawnPendulum(gymnasium.ObservationWrapper):
    """Gymnasium's own picture is slow to draw, shows the torque, and is mostly empty."""

    def __init__(self, rules: PixelPendulum) -> None:
        limit, self._size = rules.max_episode_steps, rules.size
        super().__init__(gymnasium.make("Pendulum-v1", limit, disable_env_checker=True))
        self.observation_space = spaces.Box(0, 255, (self._size, self._size, 3), np.uint8)

    def observation(self, observation: Any) -> Picture:
        side = self._size * _OVERSAMPLING
        image, pivot = Image.new("RGB", (side, side), "white"), np.full(2, side / 2)
        pen, bob = ImageDraw.Draw(image), pivot - 0.36 * side * observation[[1, 0]]
        pen.line([*pivot.tolist(), *bob.tolist()], "#cc4d4d", side // 12)
        for centre, radius, colour in ((bob, side / 11, "#cc4d4d"), (pivot, side / 24, "black")):
            pen.ellipse([*(centre - radius).tolist(), *(centre + radius).tolist()], colour)
        return np.asarray(image.reduce(_OVERSAMPLING))
