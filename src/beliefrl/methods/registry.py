"""The one registry: from the names of a method and a preset to the method and its settings."""

import importlib
from functools import cache
from typing import Any, Literal

from beliefrl.core.method import Configurable, GivenMethod, Method, MethodConfig
from beliefrl.envs.spec import Spec
from beliefrl.errors import UsageError, unknown_name
from beliefrl.importing import import_object
from beliefrl.methods.bimrl.method import with_bimrl_settings
from beliefrl.nets.parts import Part
from beliefrl.settings.tree import flatten, override

EVERY_ENV, NO_PRESET = "*", "none"
Command = Literal["train", "distill", "collect"]
CONTROLLERS_NAME = "beliefrl.methods.controllers:CONTROLLERS"
"""What the run of a `collect` stores as its method."""
_REGISTRY: dict[Command, dict[str, str]] = {
    "train": {
        "varibad": "methods.varibad:VARIBAD",
        "rl2": "methods.rl2:RL2",
        "sdvt": "methods.sdvt.method:SDVT",
        "ldm": "methods.ldm:LDM",
        "bimrl": "methods.bimrl.method:BIMRL",
        "oracle": "methods.baselines:ORACLE",
        "memoryless": "methods.baselines:MEMORYLESS",
        "borel": "methods.borel.method:BOREL",
        "hindsight": "methods.hindsight.method:HINDSIGHT",
        "varibad-off-policy": "methods.varibad_off_policy:OFF_POLICY_VARIBAD",
        "rl2-off-policy": "methods.rl2_off_policy:OFF_POLICY_RL2",
        "mql": "methods.mql:MQL",
        "drqv2": "methods.drqv2:DRQV2",
        "dqn": "methods.single_task:DQN_METHOD",
        "sac": "methods.single_task:SAC_METHOD",
    },
    "distill": {
        "imitation": "distillation.objectives:IMITATION",
        "vae": "distillation.objectives:VAE_MDP",
        "wae": "distillation.objectives:WAE_MDP",
    },
    "collect": {CONTROLLERS_NAME: "methods.controllers:CONTROLLERS"},
}
"""Each is imported on first use: distillation is built on stored runs, so it lies above us."""
_FEW_PULLS = 20
_WITH_BIMRL_SETTINGS = ("varibad", "rl2")


def built_in(command: Command = "train") -> dict[str, Any]:
    return {name: find_built_in(name, command) for name in _REGISTRY[command]}


def is_built_in_method(name: str, command: Command) -> bool:
    return name in _REGISTRY[command]


@cache
def find_built_in(name: str, command: Command) -> Any:
    if not is_built_in_method(name, command):
        raise unknown_name(
            "objective" if command == "distill" else "method", name, _REGISTRY[command]
        )
    module, _, attribute = _REGISTRY[command][name].partition(":")
    method = getattr(importlib.import_module(f"beliefrl.{module}"), attribute)
    return with_bimrl_settings(method) if name in _WITH_BIMRL_SETTINGS else method


def find_method(name: GivenMethod) -> Method:
    method: Any = name
    if isinstance(name, str):
        method = import_object(name) if ":" in name else find_built_in(name, "train")
    if isinstance(method, type) and issubclass(method, Part):
        raise UsageError(
            f"{method.__name__} is a part. Make a method of it, as in "
            f'beliefrl.extend.with_parts("varibad", own={method.__name__}).'
        )
    if not isinstance(method, Method):
        raise UsageError(f"{name} is a {type(method).__name__}, not a Method.")
    return method


def preset_settings(method: Configurable, preset: str, env_name: str | None) -> dict[str, Any]:
    """`paper+sd` applies both in turn. A preset for every environment adds to the default."""
    known = dict.fromkeys(["default", NO_PRESET, *method.presets])
    names = preset.split("+")
    settings: dict[str, Any] = {}
    for name in names:
        if name not in known:
            raise unknown_name("preset", name, known)
    if EVERY_ENV in method.presets.get(names[0], {}):
        names.insert(0, "default")
    for name in (x for x in names if x != NO_PRESET):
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


def is_tuned(method: Configurable, env_name: str | None) -> bool:
    """Whether its default has settings for this very family."""
    return any(key in method.presets.get("default", {}) for key in _table_names(env_name or "")[:2])


def _if_tuned(env_name: str | None, spec: Spec) -> str | None:
    """The bandit comes in all sizes, and its presets suit only two arms and a few pulls."""
    is_large = spec.action_categories != (2,) or spec.trial_steps > _FEW_PULLS
    return None if env_name == "bandit" and is_large else env_name


def preset_config(
    method: Configurable, preset: str, env_name: str | None, spec: Spec
) -> MethodConfig:
    env_name = _if_tuned(env_name, spec)
    settings = preset_settings(method, preset, env_name)
    own = {name: value for name, value in settings.items() if not name.startswith("env.")}
    config = override(method.defaults(spec), untuned_settings(method, preset, env_name, spec) | own)
    if spec.continuing and "clock" in (inputs := flatten(config).get("policy.inputs", ())):
        return override(config, {"policy.inputs": [x for x in inputs if x != "clock"]})
    return config


def untuned_settings(
    method: Configurable, preset: str, env_name: str | None, spec: Spec
) -> dict[str, Any]:
    """None for a family that a preset names, or under a preset that says how long to train."""
    names, env_name = preset.split("+"), _if_tuned(env_name, spec)
    tables = [method.presets.get(x, {}) for x in (*names, *["default"] * (names[0] != NO_PRESET))]
    named = any(key in table for table in tables for key in _table_names(env_name or "")[:2])
    untuned = method.untuned
    if untuned is None or named or "run.frames" in preset_settings(method, preset, env_name):
        return {}
    return dict(untuned(spec))
