"""A loop whose set point never moves, so that only its disturbances excite it."""

from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from benchmarks.families.loops import Loop, Task


class Exchanger(Loop):
    """The outlet temperature of a heat exchanger, set by a steam valve through a lag and a dead
    time. The inlet's temperature is measured, as a fourth signal, and the flow is not."""

    ranges: ClassVar = {"gain": (0.25, 0.6), "lag": (6.0, 20.0)}
    delays, actions, set_points, noise, scale = (2, 4), (0, 100), (55, 65), 0.05, 3.0

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.observation_space = spaces.Box(-np.inf, np.inf, (4,))

    def start(self) -> list[float]:
        self.inlet, self.load, self.wall = 40.0, 0.0, 20.0
        return [self.np_random.uniform(58, 62)]

    def advance(self, valve: list[float]) -> list[float]:
        (outlet,), normal = self.values, self.np_random.standard_normal
        self.wall += (self.task["gain"] * valve[0] - self.wall) / 3
        outlet += (self.inlet + self.wall + self.load - outlet) / self.task["lag"]
        self.inlet += 0.02 * (40 - self.inlet) + 0.6 * normal()
        self.load += -0.02 * self.load + 0.3 * normal()
        return [outlet]

    def _new_set_points(self) -> list[float]:
        return [60.0]

    def _seen(self) -> Any:
        return np.append(super()._seen(), np.float32(self.inlet))


exchanger = Exchanger.family()
