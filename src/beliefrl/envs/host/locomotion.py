"""The MuJoCo families of VariBAD and BOReL, on the robot models that Gymnasium ships."""

import re
from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from importlib import resources
from typing import Any, ClassVar

import gymnasium
import numpy as np
from jaxtyping import Float

from beliefrl.envs.host.family import Recipe, TaskFamily
from beliefrl.importing import import_extra
from beliefrl.settings.values import Count, read_range

Vector = Float[np.ndarray, " size"]
# Each entry is multiplied by base^u, for its own u in [-3, 3].
_PHYSICS = {"body_mass": 1.5, "body_inertia": 1.5, "dof_damping": 1.3, "geom_friction": 1.5}


@dataclass(frozen=True)
class Locomotion(Recipe):
    episodes_per_trial: Count = 2
    """Episodes played on each task."""
    max_episode_steps: Count = 200
    """Steps in an episode."""

    extra: ClassVar[str] = "mujoco"
    model_file: ClassVar[str]
    substeps: ClassVar[int] = 5
    timestep: ClassVar[float] = 0.01

    def family(self) -> TaskFamily:
        import_extra("mujoco", self.extra)
        return TaskFamily(
            lambda task: Robot(self, task),
            self.sample_task,
            set_task=Robot.set_task,
            episodes_per_trial=self.episodes_per_trial,
            max_episode_steps=self.max_episode_steps,
        )

    def load_model(self) -> Any:
        file = resources.files("gymnasium") / "envs" / "mujoco" / "assets" / self.model_file
        mujoco, text = import_extra("mujoco", self.extra), file.read_text(encoding="utf-8")
        # MuJoCo 4 warns about this attribute at every load, so its work is done below.
        mass = re.search(r'settotalmass="(.*?)"', text)
        model = mujoco.MjModel.from_xml_string(text.replace(mass[0], "") if mass else text)
        if mass:
            mujoco.mj_setTotalmass(model, float(mass[1]))
            mujoco.mj_setConst(model, mujoco.MjData(model))
        model.opt.timestep = self.timestep
        return model

    def disturb(self, data: Any, rng: np.random.Generator) -> None:
        data.qpos += rng.uniform(-0.1, 0.1, data.qpos.shape)
        data.qvel += rng.normal(0, 0.1, data.qvel.shape)

    def apply(self, robot: "Robot") -> None:
        """Make the model that of `robot.task`."""

    def fallen(self, data: Any) -> bool:
        return False

    @abstractmethod
    def sample_task(self, rng: np.random.Generator) -> Vector: ...

    @abstractmethod
    def observe(self, data: Any) -> Vector: ...

    @abstractmethod
    def reward(self, robot: "Robot", velocity: Vector, effort: float) -> float:
        """`velocity` is that of the first two coordinates; `effort` is |action|^2."""


class Robot(gymnasium.Env):
    def __init__(self, rules: Locomotion, task: Vector) -> None:
        self.mujoco, self.rules = import_extra("mujoco", rules.extra), rules
        self.model = rules.load_model()
        self.data = self.mujoco.MjData(self.model)
        self.nominal = {name: getattr(self.model, name).copy() for name in _PHYSICS}
        size = rules.observe(self.data).size
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (size,), np.float64)
        self.action_space = gymnasium.spaces.Box(-1, 1, (self.model.nu,))
        self._place, self._controls = self.data.qpos[:2], self.data.ctrl
        self.set_task(task)

    def set_task(self, task: Vector) -> None:
        self.task = task
        self.rules.apply(self)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Vector, dict]:
        super().reset(seed=seed)
        self.mujoco.mj_resetData(self.model, self.data)
        self.rules.disturb(self.data, self.np_random)
        self.mujoco.mj_forward(self.model, self.data)
        return self.rules.observe(self.data), {}

    def step(self, action: Vector) -> tuple[Vector, float, bool, bool, dict]:
        rules, before = self.rules, self._place.copy()
        self._controls[:] = action
        self.mujoco.mj_step(self.model, self.data, rules.substeps)
        velocity = (self._place - before) / (rules.substeps * rules.timestep)
        reward = rules.reward(self, velocity, float(action @ action))
        return rules.observe(self.data), reward, rules.fallen(self.data), False, {}

    def contact_cost(self) -> float:
        # MuJoCo leaves contact forces at zero unless it is asked for them.
        self.mujoco.mj_rnePostConstraint(self.model, self.data)
        return 5e-4 * float(np.square(self.data.cfrc_ext.clip(-1, 1)).sum())


class _Cheetah(Locomotion):
    model_file = "half_cheetah.xml"

    def observe(self, data: Any) -> Vector:
        return np.concatenate([data.qpos[1:], data.qvel, data.xpos[1]])


class CheetahDir(_Cheetah):
    """Run forwards or backwards."""

    def sample_task(self, rng: np.random.Generator) -> Vector:
        return rng.choice([-1.0, 1.0], 1)

    def reward(self, robot: Robot, velocity: Vector, effort: float) -> float:
        return robot.task[0] * velocity[0] - 0.05 * effort


@dataclass(frozen=True)
class CheetahVel(_Cheetah):
    """Run at a hidden speed between 0 and 3."""

    speeds: tuple[float, ...] = (0.0, 3.0)
    """The lowest and the highest speed."""

    def __post_init__(self) -> None:
        read_range("env.speeds", self.speeds)

    def sample_task(self, rng: np.random.Generator) -> Vector:
        return rng.uniform(self.speeds[0], self.speeds[1], 1)

    def reward(self, robot: Robot, velocity: Vector, effort: float) -> float:
        return -abs(velocity[0] - robot.task[0]) - 0.05 * effort


@dataclass(frozen=True)
class AntDir(Locomotion):
    """Walk in one of two hidden directions."""

    angles: tuple[float, ...] = (0.0, np.pi)
    """The directions, in radians. VariBAD's release used -1 and 1."""

    model_file = "ant.xml"

    def sample_task(self, rng: np.random.Generator) -> Vector:
        return rng.choice(self.angles, 1)

    def observe(self, data: Any) -> Vector:
        return np.concatenate([data.qpos[2:], data.qvel])

    def reward(self, robot: Robot, velocity: Vector, effort: float) -> float:
        return velocity @ _direction(robot.task[0]) + 1 - 0.5 * effort - robot.contact_cost()

    def fallen(self, data: Any) -> bool:
        return not 0.2 <= data.qpos[2] <= 1


class AntGoal(Locomotion):
    """Walk to a hidden goal within 3 of the start."""

    model_file = "ant.xml"

    def sample_task(self, rng: np.random.Generator) -> Vector:
        return 3 * np.sqrt(rng.uniform()) * _direction(rng.uniform(0, 2 * np.pi))

    def observe(self, data: Any) -> Vector:
        return np.concatenate([data.qpos, data.qvel, data.cfrc_ext.clip(-1, 1).ravel()])

    def reward(self, robot: Robot, velocity: Vector, effort: float) -> float:
        return -np.abs(robot.data.qpos[:2] - robot.task).sum() - 0.1 * effort - robot.contact_cost()


@dataclass(frozen=True)
class AntSemicircle(Locomotion):
    """Find a goal on the unit semicircle, on four legs; only being within 0.2 of it pays."""

    varied_starts: bool = False
    """Start anywhere in [-1.5, 1.5] x [-0.5, 1.5] but on the arc, as `collect` does."""

    model_file = "ant.xml"

    def sample_task(self, rng: np.random.Generator) -> Vector:
        return _direction(rng.uniform(0, np.pi))

    def disturb(self, data: Any, rng: np.random.Generator) -> None:
        while self.varied_starts:
            data.qpos[:2] = rng.uniform([-1.5, -0.5], [1.5, 1.5])
            if abs(np.linalg.norm(data.qpos[:2]) - 1) > 0.2:
                break

    def observe(self, data: Any) -> Vector:
        return np.concatenate([data.qpos, data.qvel])

    def reward(self, robot: Robot, velocity: Vector, effort: float) -> float:
        return float(self.logged_reward(robot.task, None, robot.data.ctrl, robot.data.qpos))

    def logged_reward(self, task: Vector, state: Any, action: Any, following: Any) -> Any:
        found = np.linalg.norm(following[..., :2] - task, axis=-1) <= 0.2
        return found - 0.1 * np.square(action).sum(axis=-1)


class _RandomPhysics(Locomotion):
    substeps, timestep = 4, 0.004

    @cached_property
    def _task_size(self) -> int:
        model = self.load_model()
        return sum(getattr(model, name).size for name in _PHYSICS)

    def sample_task(self, rng: np.random.Generator) -> Vector:
        return rng.uniform(-3, 3, self._task_size)

    def apply(self, robot: Robot) -> None:
        start = 0
        for name, base in _PHYSICS.items():
            nominal = robot.nominal[name]
            exponents = robot.task[start : start + nominal.size].reshape(nominal.shape)
            getattr(robot.model, name)[:] = nominal * base**exponents
            start += nominal.size
        robot.mujoco.mj_setConst(robot.model, robot.data)

    def disturb(self, data: Any, rng: np.random.Generator) -> None:
        data.qpos += rng.uniform(-0.005, 0.005, data.qpos.shape)
        data.qvel += rng.uniform(-0.005, 0.005, data.qvel.shape)

    def observe(self, data: Any) -> Vector:
        return np.concatenate([data.qpos[1:], data.qvel.clip(-10, 10)])

    def reward(self, robot: Robot, velocity: Vector, effort: float) -> float:
        return velocity[0] + 1 - 0.001 * effort


class Walker(_RandomPhysics):
    """Walk with hidden masses, inertias, damping and friction."""

    model_file = "walker2d.xml"

    def fallen(self, data: Any) -> bool:
        return not (0.8 < data.qpos[1] < 2 and abs(data.qpos[2]) < 1)


class Hopper(_RandomPhysics):
    """Hop with hidden masses, inertias, damping and friction."""

    model_file = "hopper.xml"

    def fallen(self, data: Any) -> bool:
        calm = (np.abs(data.qpos[2:]) < 100).all() and (np.abs(data.qvel) < 100).all()
        return not (calm and data.qpos[1] > 0.7 and abs(data.qpos[2]) < 0.2)


def _direction(angle: float) -> Vector:
    return np.array([np.cos(angle), np.sin(angle)])
