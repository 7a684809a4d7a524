"""The five single tasks on which distillation is measured (Delgrange, Nowé and Pérez, 2022)."""

from dataclasses import dataclass
from typing import ClassVar

from beliefrl.envs.host.family import Recipe, TaskFamily
from beliefrl.envs.host.vary import Varied
from beliefrl.importing import import_extra
from beliefrl.settings.values import Count


@dataclass(frozen=True)
class _Classic(Recipe):
    env_id: ClassVar[str]
    max_episode_steps: Count = 200
    """The time limit of an episode."""

    def family(self) -> TaskFamily:
        limit = self.max_episode_steps
        return Varied(self.env_id, episodes_per_trial=1, max_episode_steps=limit).family()


class CartPole(_Classic):
    """One task: balance a pole for 200 steps."""

    env_id = "CartPole-v1"


class MountainCar(_Classic):
    """One task: rock a weak car up a hill."""

    env_id = "MountainCar-v0"


class Pendulum(_Classic):
    """One task: swing a pendulum up and hold it."""

    env_id = "Pendulum-v1"


@dataclass(frozen=True)
class Acrobot(_Classic):
    """One task: swing a two-link arm above a line."""

    env_id = "Acrobot-v1"
    max_episode_steps: Count = 500
    """The time limit of an episode."""


@dataclass(frozen=True)
class LunarLander(_Classic):
    """One task: land between two flags, with continuous thrust."""

    env_id = "LunarLanderContinuous-v3"
    extra = "box2d"
    max_episode_steps: Count = 1000
    """The time limit of an episode."""

    def family(self) -> TaskFamily:
        import_extra("Box2D", self.extra)
        return super().family()
