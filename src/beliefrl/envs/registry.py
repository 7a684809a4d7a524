"""From the name of an environment to the environment."""

from typing import Any

import gymnasium

from beliefrl.envs.compiled import gymnax_envs
from beliefrl.envs.compiled.associations import Associations
from beliefrl.envs.compiled.bandit import Bandit
from beliefrl.envs.compiled.base import CompiledEnv
from beliefrl.envs.compiled.gridworld import Gridworld
from beliefrl.envs.compiled.key_door import KeyDoor
from beliefrl.envs.compiled.points import PointRobot, Semicircle, Wind
from beliefrl.envs.compiled.random_mdp import RandomMDP
from beliefrl.envs.compiled.relay import Relay
from beliefrl.envs.compiled.ring_grid import RingGrid
from beliefrl.envs.fmu.plant import read_plant
from beliefrl.envs.host import classic, locomotion, meta_world, mini_grid, pixels, pop_gym
from beliefrl.envs.host.conventions import family_of
from beliefrl.envs.host.family import Recipe, TaskFamily
from beliefrl.envs.host.vary import Varied
from beliefrl.envs.host.vectors import batched_family, is_batched
from beliefrl.envs.tour.family import SightedTour, Tour
from beliefrl.errors import UsageError, unknown_name
from beliefrl.importing import FMU_PREFIX, describe_failure, import_object
from beliefrl.jax_options import callers_options
from beliefrl.settings.tree import field_defaults

Env = CompiledEnv | TaskFamily | Recipe
BUILT_IN: dict[str, type[CompiledEnv | Recipe]] = {
    "gridworld": Gridworld,
    "bandit": Bandit,
    "random-mdp": RandomMDP,
    "key-door": KeyDoor,
    "associations": Associations,
    "semicircle": Semicircle,
    "wind": Wind,
    "point-robot": PointRobot,
    "relay": Relay,
    "ring-grid": RingGrid,
    "cheetah-dir": locomotion.CheetahDir,
    "cheetah-vel": locomotion.CheetahVel,
    "ant-dir": locomotion.AntDir,
    "ant-goal": locomotion.AntGoal,
    "ant-semicircle": locomotion.AntSemicircle,
    "walker": locomotion.Walker,
    "hopper": locomotion.Hopper,
    "tour": Tour,
    "tour-v2": SightedTour,
    "cartpole": classic.CartPole,
    "mountain-car": classic.MountainCar,
    "acrobot": classic.Acrobot,
    "pendulum": classic.Pendulum,
    "lunar-lander": classic.LunarLander,
    "pixel-pendulum": pixels.PixelPendulum,
}


def is_built_in(name: str) -> bool:
    """Whether its settings are ours, and not those of a family in the user's code."""
    return name in BUILT_IN or name.startswith(
        ("gym:", gymnax_envs.PREFIX, meta_world.PREFIX, mini_grid.PREFIX, pop_gym.PREFIX)
    )


def default_env_settings(name: str) -> dict[str, Any]:
    """What a stored record means by an `env.*` setting that it lacks. Runs no user's code."""
    kinds: Any = (TaskFamily, Varied, meta_world.MetaWorld, mini_grid.MiniGrid, BUILT_IN.get(name))
    kinds += (pop_gym.PopGym,) if name.startswith(pop_gym.PREFIX) else ()
    return {k: x for kind in kinds if kind for k, x in field_defaults(kind, "env.").items()}


@callers_options()
def find_env(env: Any) -> Env:
    """`env` is a name, a family, a Gymnasium environment, or a function or class that makes one."""
    found, maker = env, None
    if isinstance(env, str):
        if env.startswith("gym:"):
            return Varied(env.removeprefix("gym:"))
        if env.startswith(FMU_PREFIX):
            return read_plant(env.removeprefix(FMU_PREFIX))
        if env.endswith((".toml", ".fmu")):
            raise UsageError("Name a plant on an FMU by its TOML file, as fmu:plant.toml.")
        if env.startswith(gymnax_envs.PREFIX):
            return gymnax_envs.by_name(env.removeprefix(gymnax_envs.PREFIX))
        if env.startswith(meta_world.PREFIX):
            return meta_world.MetaWorld(env.removeprefix(meta_world.PREFIX))
        if env.startswith(mini_grid.PREFIX):
            return mini_grid.MiniGrid(env.removeprefix(mini_grid.PREFIX))
        if env.startswith(pop_gym.PREFIX):
            return pop_gym.PopGym(env.removeprefix(pop_gym.PREFIX))
        if env.startswith(("MiniGrid-", "BabyAI-")):
            raise UsageError(f"{env} is a MiniGrid environment. Write it as minigrid:{env}.")
        if env.endswith(".py"):
            raise UsageError(f"Say which object in {env} is the environment: {env}:name.")
        if env in gymnasium.registry:
            raise UsageError(f"{env} is a Gymnasium environment. Write it as gym:{env}.")
        if ":" not in env and env not in BUILT_IN:
            raise unknown_name("environment", env, BUILT_IN)
        found = BUILT_IN.get(env) or import_object(env)
    if callable(found) and not isinstance(found, Env):
        try:
            maker, found = found, found()
        except Exception as error:
            raise UsageError(f"Making {env} failed: {describe_failure(error)}") from error
    if isinstance(found, Env):
        return found
    if gymnax_envs.is_gymnax(found):
        return gymnax_envs.adapted(found)
    if is_batched(found):
        return batched_family(found, maker)
    if not all(hasattr(found, x) for x in ("reset", "step", "observation_space", "action_space")):
        raise UsageError(
            f"{env} is a {type(found).__name__}. An environment is a beliefrl.TaskFamily, a "
            "beliefrl.CompiledEnv, or has reset, step, observation_space and action_space."
        )
    return family_of(found, maker)
