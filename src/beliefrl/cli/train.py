import dataclasses
from pathlib import Path
from typing import Any

import tyro

import beliefrl
from beliefrl.cli.parsing import WholeNumber, run_command, split_settings
from beliefrl.settings.files import read_config


def main(arguments: list[str]) -> None:
    def train(
        method: str,
        env: str,
        /,
        *,
        out: Path,
        seed: int = 0,
        frames: WholeNumber | None = None,
        preset: str = "default",
        config: Path | None = None,
        max_seconds: float | None = None,
        max_memory_gb: float | None = None,
        quiet: bool = False,
    ) -> None:
        """Train an agent. Every setting is also a flag, such as --ppo.learning-rate 1e-3;
        `beliefrl train METHOD ENV --help` lists them.

        Args:
            method: A name from `beliefrl list`, or file.py:name.
            env: A name from `beliefrl list`, file.py:name, module:name, or gym:ID with
                --vary name=low..high or name=a,b,c (and --vary-test for held-out values).
            out: A new or empty folder for the run.
            seed: The same seed gives the same run.
            frames: Environment steps to train for, such as 2e6.
            preset: `default`, or `paper` for the published settings.
            config: A TOML file of settings. Flags win over it.
            max_seconds: Save and stop after this much wall time.
            max_memory_gb: Save and stop when the process holds this much memory.
            quiet: Show no progress.
        """
        total: Any = frames
        run = beliefrl.train(
            method,
            env,
            out=out,
            seed=seed,
            frames=total,
            preset=preset,
            config=(read_config(config) if config else {}) | settings,
            max_seconds=max_seconds,
            max_memory_gb=max_memory_gb,
            progress=not quiet,
        )
        print(run.path)

    arguments, settings = split_settings(train, arguments)
    if {"-h", "--help"} & set(arguments) and not arguments[0].startswith("-"):
        _show_settings(arguments)
    run_command(train, "train", arguments)


def _show_settings(arguments: list[str]) -> None:
    from beliefrl.runs.setup import default_sections

    method, env = arguments[0], "gridworld" if arguments[1].startswith("-") else arguments[1]
    preset = (
        arguments[arguments.index("--preset") + 1] if "--preset" in arguments[:-1] else "default"
    )
    sections = default_sections(method, env, preset)
    kind = dataclasses.make_dataclass("Settings", [(k, type(v)) for k, v in sections.items()])
    tyro.cli(
        kind,
        default=kind(**sections),
        args=["--help"],
        prog=f"beliefrl train {method} {env} --out RUN",
        description=f"The settings, with their values in the preset {preset!r}.",
        config=(tyro.conf.FlagConversionOff, tyro.conf.AvoidSubcommands),
    )
