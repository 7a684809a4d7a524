"""Meta-World's meta-learning benchmarks (Yu et al., 2019), with the goal hidden."""

from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, ClassVar

import gymnasium
import numpy as np
from jaxtyping import Float

from beliefrl.envs.host.family import Recipe, TaskFamily
from beliefrl.errors import UsageError, unknown_name, warn
from beliefrl.importing import import_extra
from beliefrl.settings.tree import NOT_A_SETTING
from beliefrl.settings.values import Count, Range

PREFIX = "metaworld:"
_MOST_VARIANTS, _MOST_SPARES = 10_000, 16
# Metres. Nothing on a table gets this far unless the simulation has diverged.
_OUT_OF_THE_ROOM = 100.0
Vector = Float[np.ndarray, " size"]


@dataclass(frozen=True)
class MetaWorld(Recipe):
    """Meta-World's robot arm: ML10, ML45, or ML1/<task> such as ML1/reach."""

    benchmark: str = field(metadata=NOT_A_SETTING)
    episodes_per_trial: Count = 2
    """Episodes played on each task; the published trials have 10."""
    max_episode_steps: Annotated[int, Range(1, 500)] = 500
    """Steps in an episode."""
    variants: Annotated[int, Range(1, _MOST_VARIANTS)] = 50
    """Placings of goal and objects in each class, for training and again for testing."""

    extra: ClassVar[str] = "metaworld"

    def family(self) -> TaskFamily:
        train, test = self._classes()
        names = tuple(train)

        def variants(classes: list[str], first: int) -> list[Variant]:
            return [Variant(x, first + i, names) for x in classes for i in range(self.variants)]

        return TaskFamily(
            Arm,
            train_tasks=variants(train, 0),
            test_tasks=variants(test, _MOST_VARIANTS),
            set_task=Arm.set_task,
            task_class=lambda task: task.name,
            reward_range=(0.0, 10.0),
            episodes_per_trial=self.episodes_per_trial,
            max_episode_steps=self.max_episode_steps,
        )

    def _classes(self) -> tuple[list[str], list[str]]:
        suite, _, task = self.benchmark.partition("/")
        if suite not in ("ML1", "ML10", "ML45") or (task and suite != "ML1"):
            known = ("ML10", "ML45", "ML1/<task>")
            raise unknown_name("Meta-World benchmark", self.benchmark, known)
        if suite != "ML1":
            splits = getattr(_catalogue(), f"{suite}_V3")
            return _short(splits["train"]), _short(splits["test"])
        names = _short(_catalogue().ALL_V3_ENVIRONMENTS)
        if not task:
            raise UsageError(
                f"Add a task, as in {PREFIX}ML1/reach. Choose from: {', '.join(names)}."
            )
        if task.removesuffix("-v3") not in names:
            raise unknown_name("Meta-World task", task, names, list_all=True)
        return _short([task]), _short([task])


@dataclass(frozen=True)
class Variant:
    """One placing of a class's goal and objects: the one that Meta-World draws from `seed`."""

    name: str
    seed: int
    classes: tuple[str, ...]

    def __repr__(self) -> str:
        return f"{self.name} (variant {self.seed})"

    def __array__(self, dtype: Any = None, copy: Any = None) -> Vector:
        """What an oracle is told: the training class, one-hot, and the goal."""
        which = [name == self.name for name in self.classes]
        return np.array([*which, *_placing(self.name, self.seed)[1]], dtype)


class Arm(gymnasium.Env):
    """Any class behind one environment. Simulators are slow to build, so they are passed on."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (39,), np.float64)
    action_space = gymnasium.spaces.Box(-1, 1, (4,))

    def __init__(self, task: Variant) -> None:
        self._held: tuple[str, Any] | None = None
        self.set_task(task)

    def set_task(self, task: Variant) -> None:
        self.close()
        self._variant, placing = task, _placing(task.name, task.seed)[0]
        self._held = task.name, _borrow(task.name)
        self.simulator._last_rand_vec = placing.copy()

    @property
    def simulator(self) -> Any:
        assert self._held is not None
        return self._held[1]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Vector, dict]:
        super().reset(seed=seed)
        self._observation = self.simulator.reset()[0]
        self._warnings = self.simulator.data.warning[_bad_acceleration()]
        return self._observation, {}

    def step(self, action: Vector) -> tuple[Vector, float, bool, bool, dict]:
        observation, reward, _, truncated, info = self.simulator.step(action)
        if self._warnings.number or np.abs(observation).max() > _OUT_OF_THE_ROOM:
            # MuJoCo would go on from its initial state. An error would recur on every resume.
            warn(
                f"The simulation of {self._variant} blew up at step "
                f"{self.simulator.curr_path_length} of an episode, which ends there."
            )
            return self._observation.copy(), 0.0, False, True, {"success": False}
        self._observation = observation
        return observation, float(reward), False, truncated, info

    def close(self) -> None:
        if self._held is not None:
            _give_back(*self._held)
            self._held = None


_spares: list[tuple[str, Any]] = []


def _borrow(name: str) -> Any:
    for index, (kind, _) in enumerate(_spares):
        if kind == name:
            return _spares.pop(index)[1]
    simulator = _catalogue().ALL_V3_ENVIRONMENTS[f"{name}-v3"]()
    simulator._set_task_called = True
    return simulator


def _give_back(name: str, simulator: Any) -> None:
    _spares.append((name, simulator))
    del _spares[:-_MOST_SPARES]


@cache
def _placing(name: str, seed: int) -> tuple[Vector, Vector]:
    """(Meta-World's random vector, the goal). Its own lists take a second a class to draw."""
    simulator, state = _borrow(name), np.random.get_state()
    np.random.seed(seed)
    simulator._freeze_rand_vec = False
    simulator.reset()
    simulator._freeze_rand_vec = True
    np.random.set_state(state)
    _give_back(name, simulator)
    return simulator._last_rand_vec.copy(), simulator._target_pos.copy()


def _catalogue() -> Any:
    return import_extra("metaworld.env_dict", MetaWorld.extra)


def _bad_acceleration() -> Any:
    return import_extra("mujoco", MetaWorld.extra).mjtWarning.mjWARN_BADQACC


def _short(names: Any) -> list[str]:
    return [name.removesuffix("-v3") for name in names]
