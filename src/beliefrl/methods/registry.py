"""From the names of a method and a preset to a method and its settings."""

from typing import Any

from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError, unknown_name
from beliefrl.importing import import_object
from beliefrl.methods.base import Configurable, Method, MethodConfig
from beliefrl.methods.baselines import MEMORYLESS, ORACLE
from beliefrl.methods.bimrl import BIMRL
from beliefrl.methods.borel import BOREL, OFF_POLICY_VARIBAD
from beliefrl.methods.drqv2 import DRQV2
from beliefrl.methods.ldm import LDM
from beliefrl.methods.mql import MQL
from beliefrl.methods.rl2 import RL2
from beliefrl.methods.sdvt import SDVT
from beliefrl.methods.single_task import DQN, SAC
from beliefrl.methods.varibad import VARIBAD
from beliefrl.settings.tree import override

EVERY_ENV = "*"
BUILT_IN = {
    "varibad": VARIBAD,
    "rl2": RL2,
    "sdvt": SDVT,
    "ldm": LDM,
    "bimrl": BIMRL,
    "oracle": ORACLE,
    "memoryless": MEMORYLESS,
    "borel": BOREL,
    "varibad-off-policy": OFF_POLICY_VARIBAD,
    "mql": MQL,
    "drqv2": DRQV2,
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


def preset_settings(method: Configurable, preset: str, env_name: str | None) -> dict[str, Any]:
    """`paper+sd` applies both in turn. A preset for every environment adds to the default."""
    known = dict.fromkeys(["default", *method.presets])
    names = preset.split("+")
    settings: dict[str, Any] = {}
    for name in names:
        if name not in known:
            raise unknown_name("preset", name, known)
    if EVERY_ENV in method.presets.get(names[0], {}):
        names.insert(0, "default")
    for name in names:
        by_env = method.presets.get(name, {})
        keys = [key for key in _table_names(env_name or "") if key in by_env]
        if name != "default" and not keys:
            raise UsageError(
                f"The preset {name!r} exists only for {', '.join(by_env)}. Leave it out to get "
                "the default."
            )
        settings |= by_env[keys[0]] if keys else {}
    return settings


def _table_names(env: str) -> list[str]:
    """metaworld:ML1/reach falls back on metaworld:ML1."""
    return [env, env.split("/")[0], EVERY_ENV]


def preset_config(
    method: Configurable, preset: str, env_name: str | None, spec: Spec
) -> MethodConfig:
    settings = preset_settings(method, preset, env_name)
    own = {name: value for name, value in settings.items() if not name.startswith("env.")}
    return override(method.defaults(spec), untuned_settings(method, preset, env_name, spec) | own)


def untuned_settings(
    method: Configurable, preset: str, env_name: str | None, spec: Spec
) -> dict[str, Any]:
    """None for a family that a preset names, or under a preset that says how long to train."""
    tables = [method.presets.get(name, {}) for name in ("default", *preset.split("+"))]
    named = any(key in table for table in tables for key in _table_names(env_name or "")[:2])
    untuned = method.untuned if isinstance(method, Method) else None
    if untuned is None or named or "run.frames" in preset_settings(method, preset, env_name):
        return {}
    return dict(untuned(spec))
