from pathlib import Path
from typing import Any, Literal

import beliefrl
from beliefrl.cli.output import print_result
from beliefrl.cli.parsing import WholeNumber, run_command, split_settings
from beliefrl.cli.settings_help import asks_for_settings, preset_in, show_settings
from beliefrl.settings.files import gather_settings


def main(arguments: list[str]) -> None:
    def collect(
        env: str,
        /,
        *,
        out: str,
        seed: int = 0,
        tasks: WholeNumber | None = None,
        frames: WholeNumber | None = None,
        fixed_starts: bool = False,
        replaying: float | None = None,
        format: Literal["parquet", "npz", "csv", "minari"] | None = None,
        preset: str = "default",
        config: Path | None = None,
        quiet: bool = False,
    ) -> None:
        """Train one DQN or SAC controller on each training task, and write every step of that.
        If it is stopped, the same command goes on. `beliefrl collect ENV --help` lists settings.

        Args:
            env: A name from `beliefrl list`, file.py:name, module:name or gym:ID.
            out: A new .parquet, .npz or .csv file, a new folder, or minari:name-v0.
            seed: The same seed gives the same logs.
            tasks: How many to draw, where the family does not list them. By default 80 for a
                compiled family and 20 for a Python one, unless the preset has its own number.
            frames: Environment steps over all tasks.
            fixed_starts: Start episodes as evaluation does, even if the family can vary them.
            replaying: The chance that another task's controller plays an episode.
            format: The format of a folder; by default parquet.
            preset: `default`, or `paper` for the published settings.
            config: A TOML file of settings. Flags win over it.
            quiet: Show no progress.
        """
        counts: Any = {"tasks": tasks, "frames": frames}
        path = beliefrl.collect(
            env,
            out=out,
            seed=seed,
            fixed_starts=fixed_starts,
            replaying=replaying,
            format=format,
            preset=preset,
            config=gather_settings(config) | settings,
            progress=not quiet,
            **counts,
        )
        print_result(path)

    arguments, settings = split_settings(collect, arguments)
    if asks_for_settings(arguments):
        from beliefrl.workflows.collect import METHOD, settings_for

        env = arguments[0]
        tasks = settings_for(env, preset_in(arguments), {}, False).get("run.train_tasks")
        show_settings(f"collect {env} --out DATA", METHOD, env, arguments, tasks)
    run_command(collect, "collect", arguments)
