from pathlib import Path
from typing import Any

import beliefrl
from beliefrl.cli.output import print_result
from beliefrl.cli.parsing import WholeNumber, run_command, split_settings
from beliefrl.cli.settings_help import asks_for_settings, show_settings
from beliefrl.settings.files import gather_settings

_EXAMPLE_ENVS = {"sac": "semicircle", "mql": "semicircle", "drqv2": "pixel-pendulum"}


def main(arguments: list[str]) -> None:
    def train(
        method: str,
        env: str | None = None,
        /,
        *,
        out: Path,
        data: str | None = None,
        reward: str | None = None,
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
                A method that learns from logs needs none.
            out: A new or empty folder for the run.
            data: Logs to learn from: a CSV, Parquet or NPZ file, a Minari data set, or a folder.
            reward: file.py:name of a function (task, obs, action, next_obs) that relabels them.
            seed: The same seed gives the same run.
            frames: Environment steps to train for, such as 2e6. By default a run stops once
                more no longer help, or after the frames of the family's preset.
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
            data=data,
            reward=reward,
            seed=seed,
            frames=total,
            preset=preset,
            config=gather_settings(config) | settings,
            max_seconds=max_seconds,
            max_memory_gb=max_memory_gb,
            progress=not quiet,
        )
        print_result(run.path)

    arguments, settings = split_settings(train, arguments)
    if asks_for_settings(arguments):
        method, env = arguments[:2]
        env = _EXAMPLE_ENVS.get(method, "gridworld") if env.startswith("-") else env
        show_settings(f"train {method} {env} --out RUN", method, env, arguments)
    run_command(train, "train", arguments)
