"""What the commands share in reading their arguments."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Annotated, Any

import tyro

from beliefrl.cli.output import prints_diverted
from beliefrl.errors import UsageError

WholeNumber = Annotated[str, tyro.conf.arg(metavar="N")]
"""Text, so that the library reads it and 2e6 is as good as 2000000."""
_SHORT_NAMES = {
    name: f"env.{name}" for name in ("vary", "vary_test", "episodes_per_trial", "max_episode_steps")
}


def run_command(
    command: Callable[..., None], name: str, arguments: list[str], prints_results: bool = False
) -> None:
    """Call `command` with its parameters read from the command line.

    Unless it `prints_results` with `print`, that goes to standard error.
    """
    markers: Any = (
        tyro.conf.DisallowNone,
        tyro.conf.FlagCreatePairsOff,
        tyro.conf.PositionalMetavarFromFieldName,
    )
    with nullcontext() if prints_results or {"-h", "--help"} & {*arguments} else prints_diverted():
        tyro.cli(command, args=arguments, prog=f"beliefrl {name}", config=markers)


def split_settings(
    command: Callable[..., None], arguments: list[str]
) -> tuple[list[str], dict[str, str]]:
    """Take out the flags that `command` does not have: they are settings."""
    parameters = inspect.signature(command).parameters
    own = {"help", *parameters}
    groups: list[list[str]] = [[]]
    for argument in arguments:
        if argument.startswith("--") or argument == "-h":
            groups.append(argument.split("=", 1))
        else:
            groups[-1].append(argument)
    rest = groups[0]
    settings: dict[str, str] = {}
    needed = [
        p for p in parameters.values() if p.kind == p.POSITIONAL_ONLY and p.default is p.empty
    ]
    positionals_given = len(rest) >= len(needed)
    for flag, *values in groups[1:]:
        name = flag[2:].replace("-", "_")
        if name in own or flag == "-h":
            rest += [flag, *values]
            continue
        name = _SHORT_NAMES.get(name, name)
        if name in settings and not name.startswith("env.vary"):
            raise UsageError(f"The setting {name} is given twice. Remove one.")
        taken = len(values) if positionals_given else 1
        settings[name] = " ".join([settings.get(name, ""), *values[:taken]]).strip() or "true"
        rest += values[taken:]
    return rest, settings
