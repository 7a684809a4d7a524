"""From the names of a method and a preset to a method and its settings."""

from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError, unknown_name
from beliefrl.importing import import_object
from beliefrl.methods.base import Configurable, Method, MethodConfig
from beliefrl.methods.baselines import MEMORYLESS, ORACLE
from beliefrl.methods.borel import BOREL, OFF_POLICY_VARIBAD
from beliefrl.methods.rl2 import RL2
from beliefrl.methods.single_task import DQN, SAC
from beliefrl.methods.varibad import VARIBAD
from beliefrl.settings.tree import override

BUILT_IN = {
    "varibad": VARIBAD,
    "rl2": RL2,
    "oracle": ORACLE,
    "memoryless": MEMORYLESS,
    "borel": BOREL,
    "varibad-off-policy": OFF_POLICY_VARIBAD,
    "dqn": DQN,
    "sac": SAC,
}


def find_method(name: str) -> Method:
    if ":" not in name and name not in BUILT_IN:
        raise unknown_name("method", name, BUILT_IN)
    method = BUILT_IN.get(name) or import_object(name)
    if not isinstance(method, Method):
        raise UsageError(f"{name} is a {type(method).__name__}, not a Method.")
    return method


def preset_config(
    method: Configurable, preset: str, env_name: str | None, spec: Spec
) -> MethodConfig:
    names = dict.fromkeys(["default", *method.presets])
    if preset not in names:
        raise unknown_name("preset", preset, names)
    by_env = method.presets.get(preset, {})
    if preset != "default" and env_name not in by_env:
        raise UsageError(
            f"The preset {preset!r} exists only for {', '.join(by_env)}. Leave it out to get "
            "the default."
        )
    return override(method.defaults(spec), by_env.get(env_name or "", {}))
