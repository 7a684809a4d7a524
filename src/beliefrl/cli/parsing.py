"""What the commands share in reading their arguments."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import tyro

from beliefrl.errors import UsageError

WholeNumber = Annotated[str, tyro.conf.arg(metavar="N")]
"""Text, so that the library reads it and 2e6 is as good as 2000000."""


def run_command(command: Callable[..., None], name: str, arguments: list[str]) -> None:
    """Call `command` with its parameters read from the command line."""
    markers: Any = (tyro.conf.DisallowNone, tyro.conf.FlagCreatePairsOff)
    tyro.cli(command, args=arguments, prog=f"beliefrl {name}", config=markers)


def split_settings(
    command: Callable[..., None], arguments: list[str]
) -> tuple[list[str], dict[str, str]]:
    """Take out the flags that `command` does not have: they are settings."""
    own = {"help", *inspect.signature(command).parameters}
    groups: list[list[str]] = [[]]
    for argument in arguments:
        if argument.startswith("--") or argument == "-h":
            groups.append(argument.split("=", 1))
        else:
            groups[-1].append(argument)
    rest, settings = groups[0], {}
    positionals_given = len(rest) >= 2
    for flag, *values in groups[1:]:
        name = flag[2:].replace("-", "_")
        if name in own or flag == "-h":
            rest += [flag, *values]
            continue
        if name in settings:
            raise UsageError(f"The setting {name} is given twice. Remove one.")
        taken = len(values) if positionals_given else 1
        settings[name] = " ".join(values[:taken]) if values else "true"
        rest += values[taken:]
    return rest, settings
