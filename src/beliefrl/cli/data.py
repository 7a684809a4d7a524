import dataclasses
from json import dumps
from pathlib import Path
from typing import Any, Literal

import beliefrl
from beliefrl.cli.output import print_result
from beliefrl.cli.parsing import run_command, split_settings
from beliefrl.errors import unknown_name
from beliefrl.settings.files import gather_settings
from beliefrl.settings.tree import section


def main(arguments: list[str]) -> None:
    def info(data: str, /, *, config: Path | None = None, json: bool = False) -> None:
        """Check logs, and say what they hold and whether they can tell their tasks apart.

        A table has one row a step, and the columns task, episode, obs_0, obs_1, ..., action_0,
        ..., reward, terminated and truncated. Name other columns as in --data.columns.obs x,y.
        `beliefrl train borel --help` lists all the --data.* settings.

        Args:
            data: A CSV, Parquet or NPZ file, a Minari data set, or a folder of them.
            config: A TOML file of settings. Flags win over it.
            json: Print JSON.
        """
        result = beliefrl.data_info(data, config=with_file(config))
        print_result(dumps(dataclasses.asdict(result)) if json else result)

    def convert(
        data: str,
        /,
        *,
        out: str,
        format: Literal["parquet", "npz", "csv", "minari"] | None = None,
        config: Path | None = None,
    ) -> None:
        """Check logs, and write them in order, with the standard columns, in any format. Takes
        the --data.* settings too.

        Args:
            data: A CSV, Parquet or NPZ file, a Minari data set, or a folder of them.
            out: A new .parquet, .npz or .csv file, a new folder, or minari:name-v0.
            format: The format of a folder; by default parquet.
            config: A TOML file of settings. Flags win over it.
        """
        print_result(beliefrl.data_convert(data, out=out, format=format, config=with_file(config)))

    def with_file(config: Path | None) -> dict[str, Any]:
        return section(gather_settings(config), "data.") | settings

    commands: dict[str, Any] = {"info": info, "convert": convert}
    name = arguments[0] if arguments else "--help"
    if name in ("-h", "--help"):
        print(
            "usage: beliefrl data info DATA [--json]\n       beliefrl data convert DATA --out DATA"
        )
        return
    if name not in commands:
        raise unknown_name("data command", name, commands)
    arguments, settings = split_settings(commands[name], arguments[1:])
    run_command(commands[name], f"data {name}", arguments)
