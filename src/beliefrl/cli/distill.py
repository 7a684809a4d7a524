from pathlib import Path
from typing import Any, Literal

import beliefrl
from beliefrl.cli.output import print_result
from beliefrl.cli.parsing import WholeNumber, run_command, split_settings
from beliefrl.cli.settings_help import asks_for_settings, show_distillation_settings
from beliefrl.settings.files import gather_settings


def main(arguments: list[str]) -> None:
    def distill(
        env: str,
        /,
        *,
        teacher: str,
        out: Path,
        labels: str | None = None,
        objective: Literal["imitation", "vae", "wae"] = "imitation",
        evaluation_env: str | None = None,
        seed: int = 0,
        frames: WholeNumber | None = None,
        preset: str = "default",
        config: Path | None = None,
        max_seconds: float | None = None,
        max_memory_gb: float | None = None,
        quiet: bool = False,
    ) -> None:
        """Train a controller that acts like a teacher from a few bits, ready for `certify`.
        `beliefrl distill ENV --help` lists the settings.

        Args:
            env: A name from `beliefrl list`, file.py:name, module:name or gym:ID.
            teacher: A run, an export, an .onnx file, a Stable-Baselines3 .zip file, or file.py:name
                of a function, or of an object or class with new_task, act and observe.
            out: A new or empty folder for the run.
            labels: A TOML file with lines such as unsafe = "abs(obs[0]) > 1.5", or
                file.py:function from (observation, reward, info) to {name: bool}. The gridworld
                and the five single tasks have their own.
            objective: What the bits are trained by.
            evaluation_env: Another environment in which to choose the best checkpoint, evaluate
                and certify.
            seed: The same seed gives the same run.
            frames: Environment steps to train for, such as 2e6.
            preset: `default`, or `paper` for the published settings of vae and wae.
            config: A TOML file of settings. Flags win over it.
            max_seconds: Save and stop after this much wall time.
            max_memory_gb: Save and stop when the process holds this much memory.
            quiet: Show no progress.
        """
        total: Any = frames
        run = beliefrl.distill(
            env,
            teacher=teacher,
            out=out,
            labels=labels,
            objective=objective,
            evaluation_env=evaluation_env,
            seed=seed,
            frames=total,
            preset=preset,
            config=gather_settings(config) | settings,
            max_seconds=max_seconds,
            max_memory_gb=max_memory_gb,
            progress=not quiet,
        )
        print_result(run.path)

    arguments, settings = split_settings(distill, arguments)
    if asks_for_settings(arguments):
        show_distillation_settings(arguments[0], arguments)
    run_command(distill, "distill", arguments)
