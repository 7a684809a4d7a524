"""`--help` after a method or an environment lists its settings."""

import dataclasses

import tyro


def asks_for_settings(arguments: list[str]) -> bool:
    return bool({"-h", "--help"} & set(arguments)) and not arguments[0].startswith("-")


def preset_in(arguments: list[str]) -> str:
    return arguments[arguments.index("--preset") + 1] if "--preset" in arguments[:-1] else "default"


def show_settings(
    command: str, method: str, env: str, arguments: list[str], tasks: int | None = None
) -> None:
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
