"""The `tour` family and its Gymnasium environment."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import gymnasium
import numpy as np
from gymnasium import spaces
from PIL import Image

from beliefrl.envs.host.family import Recipe, TaskFamily
from beliefrl.envs.opengl import find_backend
from beliefrl.envs.tour.camera import Camera
from beliefrl.envs.tour.rooms import Room, Style
from beliefrl.envs.tour.rules import SLOTS, Action, Flight, Rules
from beliefrl.envs.tour.scene import EXTRA, Picture, Scene
from beliefrl.envs.tour.scene_files import Up, read_scene
from beliefrl.envs.tour.scorers import Scorer, ScorerSettings
from beliefrl.errors import UsageError
from beliefrl.importing import absolute_reference
from beliefrl.settings.values import Count, Range

Task = Room | None
"""None is the user's own scene."""
Observation = dict[str, Any]


@dataclass(frozen=True)
class Tour(Rules, ScorerSettings, Recipe):
    """Fly a camera through a room along attractive, smooth and varied paths."""

    episodes_per_trial: Count = SLOTS + 1
    """Tours in each room."""
    starts: Literal["shared", "separate"] = "shared"
    """Whether the tours of a trial leave from one random pose, or each from its own."""
    view_size: Annotated[int, Range(16, 512)] = 28
    """Pixels a side of the view that the agent sees."""
    rooms: Style = "furnished"
    """Rooms with much furniture and a rug, or with two pieces that must be looked for."""
    scene: str | None = None
    """An MJCF, OBJ, STL or glTF file, in place of the furnished rooms."""
    up: Up = "auto"
    """That file's upward axis; `auto` is y for OBJ and glTF, and z for the others."""
    box: tuple[float, ...] | None = None
    """Two corners of the camera's box in that file, x y z x y z. By default, its middle part."""
    box_turn: float = 0.0
    """Degrees by which that box is turned about the upward axis."""

    extra: ClassVar[str] = EXTRA

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scene is None and (self.box is not None or self.box_turn or self.up != "auto"):
            raise UsageError("env.box, env.box_turn and env.up describe env.scene. Give that too.")
        if self.box is not None and len(self.box) != 6:
            raise UsageError(f"env.box must be six numbers, x y z x y z, got {len(self.box)}.")
        # A run must find its files from any working directory.
        files = ["scene", "photos"]
        if self.scorer.lower().endswith(".onnx"):
            files.append("scorer")
        if Path(self.model).expanduser().is_dir():
            files.append("model")
        for name in files:
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, str(Path(given).expanduser().resolve()))
        object.__setattr__(self, "scorer", absolute_reference(self.scorer))

    def family(self) -> TaskFamily:
        if self.scene is not None:
            return self.only(None)
        return self._family(
            sample_task=lambda rng: Room(int(rng.integers(2**31)), False, self.rooms),
            sample_test_task=lambda rng: Room(int(rng.integers(2**31)), True, self.rooms),
        )

    def only(self, task: Task) -> TaskFamily:
        return self._family(train_tasks=[task])

    def _family(self, **tasks: Any) -> TaskFamily:
        studio = self.studio()
        return TaskFamily(
            lambda task: TourEnv(studio, task),
            set_task=TourEnv.set_task,
            episodes_per_trial=self.episodes_per_trial,
            max_episode_steps=self.max_episode_steps,
            **tasks,
        )

    def studio(self) -> "Studio":
        """Refuses a bad scene or scorer, and a machine that cannot render."""
        studio = Studio(self)
        _ = studio.own_scene, studio.scorer, studio.backend
        return studio


@dataclass(frozen=True)
class SightedTour(Tour):
    """Camera tours in which good views must be looked for: sparse rooms, scored by subject."""

    rooms: Style = "sparse"
    """Rooms with much furniture and a rug, or with two pieces that must be looked for."""
    scorer: str = "subject"
    """As for `tour`."""
    clip_position: bool = True
    """Keep the camera in its box. A penalty for leaving it would drown the views' scores."""
    shows_offsets: bool = True
    """Observe the poses to keep away from relative to the camera's, which is easier to steer by."""


class Studio:
    """What the environments of one process share, as it is slow to load."""

    def __init__(self, tour: Tour) -> None:
        self.tour = tour

    def __getstate__(self) -> dict[str, Any]:
        return {"tour": self.tour, "backend": self.backend}

    @cached_property
    def backend(self) -> str:
        return find_backend()

    @cached_property
    def scorer(self) -> Scorer:
        return self.tour.open_scorer()

    @cached_property
    def own_scene(self) -> Scene | None:
        tour = self.tour
        return (
            read_scene(Path(tour.scene), tour.up, tour.box, tour.box_turn) if tour.scene else None
        )

    def scene_of(self, task: Task) -> Scene:
        scene = self.own_scene if task is None else task.scene()
        assert scene is not None
        return scene


class TourEnv(gymnasium.Env):
    """A seed or `set_task` starts a new set of tours. `reset` has the options `start`, `radius`."""

    action_space = spaces.Box(-1, 1, (5,))

    def __init__(self, studio: Studio, task: Task) -> None:
        self.rules, self._studio, self._task = studio.tour, studio, task
        self._side = max(self.rules.view_size, studio.scorer.side)
        self.camera = Camera(studio.scene_of(task), studio.backend, self._side)
        self._ends: list[np.ndarray] = []
        self._start, self._new_task = np.zeros(5), True
        self.flight = Flight(np.zeros(5), np.zeros((1, 5)), np.zeros((0, 5)), np.ones(SLOTS))
        shown = self._observation(np.zeros((self._side, self._side, 3), np.uint8))
        parts: Any = {name: spaces.Box(-np.inf, np.inf, x.shape) for name, x in shown.items()}
        parts["image"] = spaces.Box(0, 255, shown["image"].shape, np.uint8)
        self.observation_space = spaces.Dict(parts)

    def set_task(self, task: Task) -> None:
        self._new_task = True
        if task != self._task:
            self.close()
            self._task = task
            self.camera = Camera(self._studio.scene_of(task), self._studio.backend, self._side)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict]:
        super().reset(seed=seed)
        rng, options = self.np_random, options or {}
        begins, self._new_task = seed is not None or self._new_task, False
        self._ends = [] if begins or len(self._ends) == SLOTS else [*self._ends, self.flight.pose]
        start = rng.uniform(-1, 1, 5)
        radii = rng.uniform(min(self.rules.radii), max(self.rules.radii), SLOTS)
        if begins or self.rules.starts == "separate":
            self._start = start
        excluded = np.reshape(self._ends, (-1, 5))
        if self.rules.exclusions == "uniform":
            excluded = rng.uniform(-1, 1, (SLOTS, 5))
        radii[:] = options.get("radius", radii)
        self.flight = Flight(
            np.array(options.get("start", self._start), float), np.zeros((1, 5)), excluded, radii
        )
        return self._observation(self._view(self.flight)), {}

    def step(self, action: Action) -> tuple[Observation, float, bool, bool, dict]:
        self.flight = flight = self.rules.moved(self.flight, np.clip(action, -1, 1))
        view = self._view(flight)
        score, over = self._score(view), flight.steps >= self.rules.max_episode_steps
        return (
            self._observation(view),
            self.rules.reward(flight, score),
            over,
            False,
            {"score": score},
        )

    def tried(self, flight: Flight, action: Action) -> tuple[Flight, float]:
        """Where an action would lead and what it would earn, at the cost of one render."""
        flight = self.rules.moved(flight, action)
        return flight, self.rules.reward(flight, self._score(self._view(flight)))

    def close(self) -> None:
        self.camera.close()

    def _view(self, flight: Flight) -> Picture:
        return self.camera.look(self.camera.scene.box.view(flight.pose), self._side)

    def _score(self, view: Picture) -> float:
        scorer = self._studio.scorer
        return float(scorer(resized(view, scorer.side)[None])[0])

    def _observation(self, view: Picture) -> Observation:
        flight, rules = self.flight, self.rules
        numbers = {
            "pose": flight.pose,
            "time": [flight.steps / rules.max_episode_steps],
            "offsets" if rules.shows_offsets else "exclusions": rules.exclusion_rows(flight),
            "actions": rules.action_rows(flight),
        }
        shown = {name: np.array(values, np.float32) for name, values in numbers.items()}
        return shown | {"image": resized(view, rules.view_size)}


def resized(picture: Picture, side: int) -> Picture:
    if len(picture) == side:
        return picture
    return np.asarray(Image.fromarray(picture).resize((side, side), Image.Resampling.BOX))
