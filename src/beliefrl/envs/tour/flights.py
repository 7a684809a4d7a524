"""Whole tours: flying them, measuring them, and filling in between their steps."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from beliefrl.envs.tour.family import TourEnv
from beliefrl.envs.tour.rules import Pose, distance


class Flown(NamedTuple):
    poses: Pose
    """The start, and then one for each step."""
    scores: Float[np.ndarray, " step"]
    rewards: Float[np.ndarray, " step"]
    in_bounds: Bool[np.ndarray, " step"]

    @property
    def unwound(self) -> Pose:
        """Its yaw goes on past a half turn."""
        poses = self.poses.copy()
        poses[:, 3] = np.unwrap(poses[:, 3], period=2)
        return poses

    def smoothed(self, frames_per_step: int) -> Pose:
        """A cubic spline through its poses. Yaw and pitch are splined too, so nothing rolls."""
        from scipy.interpolate import CubicSpline

        steps = len(self.scores)
        times = np.linspace(0, steps, steps * frames_per_step + 1)
        poses = CubicSpline(np.arange(steps + 1), self.unwound)(times)
        poses[:, 4] = poses[:, 4].clip(-1, 1)
        return poses


def draw_start(rng: np.random.Generator) -> Pose:
    """Clear of the box's sides, and looking roughly level."""
    return rng.uniform(-1, 1, 5) * [0.8, 0.8, 0.8, 1, 0.3]


def fly(env: TourEnv, pilot: Any, count: int, options: dict[str, Any], seed: int) -> list[Flown]:
    """`pilot` is an agent, or a function that gives the next action."""
    is_agent, flown = not callable(pilot), []
    if is_agent:
        pilot.new_task()
    for number in range(count):
        observation = env.reset(seed=None if number else seed, options=options)[0]
        poses, steps, over = [env.flight.pose], [], False
        while not over:
            action = pilot.act(observation) if is_agent else pilot()
            observation, reward, over, _, info = env.step(action)
            if is_agent:
                pilot.observe(observation, reward, over)
            poses.append(env.flight.pose)
            steps.append((info["score"], reward, env.flight.in_bounds))
        flown.append(Flown(np.array(poses), *map(np.array, zip(*steps, strict=True))))
    return flown


def separation(flown: Sequence[Flown]) -> float | None:
    gaps = [distance(one.poses[-1], other.poses[-1]) for one, other in combinations(flown, 2)]
    return float(np.mean(gaps)) if gaps else None


def jerk(flown: Sequence[Flown]) -> float | None:
    changes = np.diff([x.unwound for x in flown], 3, axis=1)
    return float(np.linalg.norm(changes, axis=-1).mean()) if changes.size else None
