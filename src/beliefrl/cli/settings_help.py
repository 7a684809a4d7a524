"""`--help` after a method or an environment lists its settings."""

import dataclasses
from typing import Any

import tyro

from beliefrl.errors import unknown_name


def asks_for_settings(arguments: list[str]) -> bool:
    return bool({"-h", "--help"} & set(arguments)) and not arguments[0].startswith("-")


def preset_in(arguments: list[str]) -> str:
    return _value_of("--preset", arguments, "default")


def show_settings(
    command: str, method: str, env: str, arguments: list[str], tasks: int | None = None
) -> None:
    from beliefrl.methods.registry import find_method

    _show(command, find_method(method), env, arguments, tasks)


def show_distillation_settings(env: str, arguments: list[str]) -> None:
    from beliefrl.methods.distillation.objectives import OBJECTIVES

    if (name := _value_of("--objective", arguments, "imitation")) not in OBJECTIVES:
        raise unknown_name("objective", name, OBJECTIVES)
    _show(f"distill {env} --teacher T --out RUN", OBJECTIVES[name], env, arguments, None)


def _value_of(flag: str, arguments: list[str], default: str) -> str:
    return arguments[arguments.index(flag) + 1] if flag in arguments[:-1] else default


def _show(command: str, method: Any, env: str, arguments: list[str], tasks: int | None) -> None:
    from beliefrl.methods.base import RunConfig
    from beliefrl.runs.setup import default_sections

    preset = preset_in(arguments)
    sections = default_sections(method, env, preset, RunConfig(train_tasks=tasks))
    kind = dataclasses.make_dataclass("Settings", [(k, type(v)) for k, v in sections.items()])
    tyro.cli(
        kind,
        default=kind(**sections),
        args=["--help"],
        prog=f"beliefrl {command}",
        description=f"The settings, with their values in the preset {preset!r}.",
        config=(tyro.conf.FlagConversionOff, tyro.conf.AvoidSubcommands),
    )
