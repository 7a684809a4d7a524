"""From the name of an environment to the environment."""

from typing import Any

from beliefrl.envs.compiled.bandit import Bandit
from beliefrl.envs.compiled.base import CompiledEnv
from beliefrl.envs.compiled.gridworld import Gridworld
from beliefrl.envs.compiled.points import PointRobot, Semicircle, Wind
from beliefrl.errors import UsageError, unknown_name
from beliefrl.importing import describe_failure, import_object

BUILT_IN: dict[str, type[CompiledEnv]] = {
    "gridworld": Gridworld,
    "bandit": Bandit,
    "semicircle": Semicircle,
    "wind": Wind,
    "point-robot": PointRobot,
}


def find_env(env: Any) -> CompiledEnv:
    """`env` is a built-in name, `file.py:name`, `module:name`, a family or a maker of one."""
    found = env
    if isinstance(env, str):
        if env.endswith(".py"):
            raise UsageError(f"Say which object in {env} is the environment: {env}:name.")
        if ":" not in env and env not in BUILT_IN:
            raise unknown_name("environment", env, BUILT_IN)
        found = BUILT_IN.get(env) or import_object(env)
    if callable(found) and not isinstance(found, CompiledEnv):
        try:
            found = found()
        except Exception as error:
            raise UsageError(f"Making {env} failed: {describe_failure(error)}") from error
    if not isinstance(found, CompiledEnv):
        raise UsageError(f"{env} is a {type(found).__name__}, not a beliefrl.CompiledEnv.")
    return found
