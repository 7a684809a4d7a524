"""A command's flags and help, from the signature and the docstring of its Python function."""

import inspect
import os
import textwrap
import typing
from collections.abc import Callable
from inspect import Parameter
from typing import Annotated, Any

import tyro

from beliefrl.errors import UsageError
from beliefrl.settings.files import gather_settings
from beliefrl.settings.tree import section
from beliefrl.settings.values import read_value

_SHORT_NAMES = {
    name: f"env.{name}"
    for name in (
        *("vary", "vary_test", "episodes_per_trial", "max_episode_steps"),
        *("continuing", "change_every", "shows_reward"),
    )
}
_MARKERS: Any = (
    tyro.conf.DisallowNone,
    tyro.conf.FlagCreatePairsOff,
    tyro.conf.PositionalMetavarFromFieldName,
)


def flag(name: str, kind: Any, default: Any, /, **options: Any) -> Parameter:
    """`options` are those of `tyro.conf.arg`."""
    annotation = Annotated[kind, tyro.conf.arg(**options)]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def read_arguments(
    command: str,
    function: Callable[..., Any],
    arguments: list[str],
    *own: Parameter,
    note: str = "",
    of_file: str = "",
) -> dict[str, Any]:
    """The function's arguments by name. Other flags are settings, and are merged into `config`.

    `own` are added to the function's parameters, or replace them. `note` is added to the help.
    Beside flags, only the file's settings that begin with `of_file` count.
    """
    declared = inspect.signature(function).parameters
    flags = {name: _as_flag(x) for name, x in declared.items()} | {x.name: x for x in own}
    parameters, settings = [*flags.values()], dict[str, str]()
    if "config" in declared:
        arguments, settings = _split_settings(parameters, arguments)

    def gather(*positional: Any, **named: Any) -> dict[str, Any]:
        return dict(zip(flags, positional, strict=False)) | named

    gather.__dict__["__signature__"] = inspect.Signature(parameters)
    gather.__annotations__ = {x.name: x.annotation for x in parameters}
    text, _, entries = str(inspect.getdoc(function)).partition("Args:")
    text = "\n\n".join(textwrap.fill(x, 78) for x in f"{text}{note}".strip().split("\n\n"))
    gather.__doc__ = f"{text}\n\nArgs:" + entries.replace("\n        ", " ")
    given = tyro.cli(gather, args=arguments, prog=f"beliefrl {command}", config=_MARKERS)
    for name, value in given.items():
        if name in declared and declared[name].annotation == int | None:
            given[name] = read_value(name, value, int | None)
    if "quiet" in given:
        given["progress"] = not given.pop("quiet")
    if settings:
        given["config"] = section(gather_settings(given["config"]), of_file) | settings
    return given


def _as_flag(declared: Parameter) -> Parameter:
    """A shell can give only text, where Python can give an object too."""
    kind, members = declared.annotation, typing.get_args(declared.annotation)
    if declared.name == "progress":
        return flag("quiet", bool, False, help="Show no progress.")
    if declared.name == "calibrate":
        about = "Do not fit the agent's estimate and alarm at the end."
        return flag("calibrate", bool, True, help=about, help_behavior_hint="")
    if kind is Any or str in members or any(typing.get_origin(x) is os.PathLike for x in members):
        kind = str | None if declared.default is None else str
    elif kind == int | None:
        # Read as text, so that 2e6 is as good as 2000000.
        kind = Annotated[str | None, tyro.conf.arg(metavar="N")]
    if declared.kind == Parameter.VAR_POSITIONAL:
        kind = list[str]
    place = (
        Parameter.KEYWORD_ONLY
        if declared.kind == Parameter.KEYWORD_ONLY
        else Parameter.POSITIONAL_ONLY
    )
    return declared.replace(kind=place, annotation=kind)


def _split_settings(
    parameters: list[Parameter], arguments: list[str]
) -> tuple[list[str], dict[str, str]]:
    """Separates the flags that are not among `parameters`, which are settings."""
    own = {"help", *(x.name for x in parameters)}
    own |= {f"no_{x.name}" for x in parameters if x.default is True}
    groups: list[list[str]] = [[]]
    for argument in arguments:
        if argument.startswith("--") or argument == "-h":
            groups.append(argument.split("=", 1))
        else:
            groups[-1].append(argument)
    rest = groups[0]
    settings: dict[str, str] = {}
    needed = [x for x in parameters if x.kind == x.POSITIONAL_ONLY and x.default is x.empty]
    positionals_given = len(rest) >= len(needed)
    for flag, *values in groups[1:]:
        name = flag[2:].replace("-", "_")
        if name in own and name == "reward" and values:
            # A formula may begin with a minus, and would be taken for a flag.
            rest += [f"{flag}={values[0]}", *values[1:]]
            continue
        if name in own or flag == "-h":
            rest += [flag, *values]
            continue
        if name == "no_shows_reward":
            name, values = "shows_reward", ["false", *values]
        name = _SHORT_NAMES.get(name, name)
        if name in settings and not name.startswith("env.vary"):
            raise UsageError(f"The setting {name} is given twice. Remove one.")
        taken = len(values) if positionals_given else 1
        settings[name] = " ".join([settings.get(name, ""), *values[:taken]]).strip() or "true"
        rest += values[taken:]
    return rest, settings
