"""Farama's MiniGrid (Chevalier-Boisvert et al., 2023). A task is one layout."""

import contextlib
import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import gymnasium
import numpy as np
from jaxtyping import UInt8

from beliefrl.envs.host.family import POSES, GridFamily, Recipe, TaskFamily
from beliefrl.envs.host.pixels import render_without_screen
from beliefrl.errors import UsageError, unknown_name
from beliefrl.importing import describe_failure, import_extra
from beliefrl.settings.tree import NOT_A_SETTING
from beliefrl.settings.values import Count

PREFIX = "minigrid:"
_MOST_VIEWS = 50_000
View = UInt8[np.ndarray, "across ahead 3"]


@dataclass(frozen=True)
class MiniGrid(Recipe):
    """Any MiniGrid id, such as MiniGrid-MemoryS7-v0. The layout lasts for a trial."""

    name: str = field(metadata=NOT_A_SETTING)
    episodes_per_trial: Count = 4
    """Episodes played on each layout."""
    max_episode_steps: Count | None = None
    """The time limit, which also sets how much a success pays; none takes MiniGrid's own."""

    extra: ClassVar[str] = "minigrid"

    def family(self) -> TaskFamily:
        limit = self.max_episode_steps or self._own_limit()
        return GridFamily(
            partial(World, self.name, self.max_episode_steps),
            lambda rng: Layout(2 * int(rng.integers(2**30))),
            sample_test_task=lambda rng: Layout(2 * int(rng.integers(2**30)) + 1),
            set_task=World.set_task,
            episodes_per_trial=self.episodes_per_trial,
            max_episode_steps=limit,
        )

    def _own_limit(self) -> int:
        """BabyAI's depends on the mission, so this is the longest of many layouts."""
        try:
            simulator, limits = _simulator(self.name), []
            for seed in range(1 if getattr(simulator, "fixed_max_steps", True) else 64):
                _lay_out(simulator, Layout(seed))
                limits.append(int(simulator.max_steps))
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"{self.name} cannot start: {describe_failure(error)}") from error
        return max(limits)


@dataclass(frozen=True)
class Layout:
    """Even seeds are for training, and odd ones for testing."""

    seed: int


class World(gymnasium.Env):
    """Shows the agent's own view as categories, with neither compass nor mission."""

    def __init__(self, name: str, limit: int | None, layout: Layout) -> None:
        self.simulator, self._limit, self._layout = _simulator(name), limit, layout
        codes, side = _minigrid().core.constants, self.simulator.agent_view_size
        counts = [len(x) for x in (codes.OBJECT_TO_IDX, codes.COLOR_TO_IDX, codes.STATE_TO_IDX)]
        self.observation_space = gymnasium.spaces.MultiDiscrete(
            np.tile(counts, (side, side, 1)), np.uint8
        )
        self.action_space = self.simulator.action_space
        self.simulator.gen_obs = partial(_remembered, self.simulator, self.simulator.gen_obs)

    def set_task(self, layout: Layout) -> None:
        self._layout = layout

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[View, dict]:
        super().reset(seed=seed)
        view = _lay_out(self.simulator, self._layout)
        # The layout repeats, but what moves at random must not.
        self.simulator.np_random = self.np_random
        self.simulator.max_steps = self._limit or self.simulator.max_steps
        return view, {}

    def step(self, action: Any) -> tuple[View, float, bool, bool, dict]:
        before = self._pose()
        observation, reward, terminated, truncated, _ = self.simulator.step(int(action))
        info = {"success": reward > 0, POSES: (before, self._pose())}
        return observation["image"], float(reward), terminated, truncated, info

    def render(self) -> Any:
        return self.simulator.get_frame()

    def _pose(self) -> tuple[int, ...]:
        return (*self.simulator.agent_pos, self.simulator.agent_dir)


_views: dict[tuple[Any, ...], View] = {}


def _remembered(simulator: Any, compute: Callable[[], Any]) -> dict[str, Any]:
    """MiniGrid spends most of a step on the view, which depends only on the cells in reach."""
    grid, (left, top, right, bottom) = simulator.grid, simulator.get_view_exts()
    start, stop = max(left, 0), min(right, grid.width)
    rows = range(max(top, 0), min(bottom, grid.height))
    cells = [x for y in rows for x in grid.grid[y * grid.width + start : y * grid.width + stop]]
    codes = [x and (x.encode() if x.type != "wall" else x.color) for x in cells]
    held = simulator.carrying and simulator.carrying.encode()
    edges = (start - left, right - stop, rows.start - top, bottom - rows.stop)
    key = (simulator.agent_dir, simulator.see_through_walls, edges, held, *codes)
    if (view := _views.get(key)) is None:
        if len(_views) >= _MOST_VIEWS:
            _views.clear()
        view = _views[key] = compute()["image"]
    return {"image": view.copy(), "direction": simulator.agent_dir, "mission": simulator.mission}


def _lay_out(simulator: Any, layout: Layout) -> View:
    # BabyAI's levels print each layout that they reject.
    with contextlib.redirect_stdout(io.StringIO()):
        return simulator.reset(seed=layout.seed)[0]["image"]


def _simulator(name: str) -> Any:
    _minigrid()
    known = {
        key: spec
        for key, spec in gymnasium.registry.items()
        if str(spec.entry_point).startswith("minigrid.")
    }
    if name not in known:
        raise unknown_name("MiniGrid environment", name, known)
    return gymnasium.make(known[name], disable_env_checker=True).unwrapped


def _minigrid() -> Any:
    render_without_screen()
    with warnings.catch_warnings():
        # A worker has been given its parent's registrations, which MiniGrid now makes again.
        warnings.filterwarnings("ignore", ".*Overriding environment")
        return import_extra("minigrid", MiniGrid.extra)
