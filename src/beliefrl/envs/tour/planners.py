"""Baselines for tours. The searching ones try their actions on the true reward."""

import math
import warnings
from collections.abc import Callable
from typing import Literal

import numpy as np

from beliefrl.envs.tour.family import TourEnv
from beliefrl.envs.tour.rules import Action, Flight
from beliefrl.envs.tour.scene import EXTRA
from beliefrl.importing import import_extra

PlannerName = Literal["agent", "cma", "mpc", "random", "still"]
Planner = Callable[[TourEnv, int, np.random.Generator], Action]
"""(environment, renders for this step, randomness)"""
LEAST_RENDERS = 6
_FIRST_SPREAD, _GENERATIONS, _DEEPEST = 0.25, 20, 5


def greedy_cma(env: TourEnv, renders: int, rng: np.random.Generator) -> Action:
    """The best next action that CMA-ES finds, starting from the last one."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cma = import_extra("cma", EXTRA)
    size = max(LEAST_RENDERS, renders // _GENERATIONS)
    options = {"bounds": [-1, 1], "popsize": size, "verbose": -9, "seed": np.nan}
    options["randn"] = lambda *shape: rng.standard_normal(shape)
    search = cma.CMAEvolutionStrategy(env.flight.actions[-1], _FIRST_SPREAD, options)

    def cost(action: Action) -> float:
        flight, reward = env.tried(env.flight, action)
        # Outside the box every reward is the same, so the way back must be shown.
        return (np.abs(flight.pose[:3]) - 1).clip(0).sum() - reward

    for _ in range(renders // size):
        actions = search.ask()
        search.tell(actions, [cost(action) for action in actions])
    return np.array(search.result.xbest)


def tree_search(env: TourEnv, renders: int, rng: np.random.Generator) -> Action:
    """Model-predictive control: the first action of the best path in a tree of uniform ones."""
    left = env.rules.max_episode_steps - env.flight.steps
    depth = min(left, _DEEPEST, int(math.log(renders + 0.5, LEAST_RENDERS)))
    branches = 1
    while sum((branches + 1) ** level for level in range(1, depth + 1)) <= renders:
        branches += 1

    def best(flight: Flight, levels: int) -> tuple[float, Action]:
        options = []
        for action in rng.uniform(-1, 1, (branches, 5)):
            following, reward = env.tried(flight, action)
            options.append((reward + (best(following, levels - 1)[0] if levels > 1 else 0), action))
        return max(options, key=lambda option: option[0])

    return best(env.flight, depth)[1]


PLANNERS: dict[str, Planner] = {
    "cma": greedy_cma,
    "mpc": tree_search,
    "random": lambda env, renders, rng: rng.uniform(-1, 1, 5),
    "still": lambda env, renders, rng: np.zeros(5),
}
