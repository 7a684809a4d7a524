"""`--help` after a method or an environment lists its settings."""

import ast
import inspect
import itertools
import textwrap
import typing
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, Literal, cast

from beliefrl.settings.tree import Setting


def asks_for_settings(arguments: list[str]) -> bool:
    return bool({"-h", "--help", "--help-all"} & set(arguments)) and not arguments[0].startswith(
        "-"
    )


def preset_in(arguments: list[str]) -> str:
    return _value_of("--preset", arguments, "default")


def show_settings(
    command: str, method: str, env: str, arguments: list[str], tasks: int | None = None
) -> None:
    from beliefrl.methods.registry import find_method

    _show(command, find_method(method), env, arguments, tasks)


def show_distillation_settings(env: str, arguments: list[str]) -> None:
    from beliefrl.methods.registry import find_built_in

    method = find_built_in(_value_of("--objective", arguments, "imitation"), "distill")
    _show(f"distill {env} --teacher T --out RUN", method, env, arguments, None)


def _value_of(flag: str, arguments: list[str], default: str) -> str:
    return arguments[arguments.index(flag) + 1] if flag in arguments[:-1] else default


def _show(command: str, method: Any, env: str, arguments: list[str], tasks: int | None) -> None:
    from beliefrl.core.method import RunConfig
    from beliefrl.training.setup import default_settings_on

    preset, groups = preset_in(arguments), dict[str, list[Setting]](common=[])
    found = default_settings_on(method, env, preset, RunConfig(train_tasks=tasks))
    shown = [x for x in found if "--help-all" in arguments or "rare" not in x.marks]
    for x in shown:
        groups.setdefault(
            "common" if "common" in x.marks else x.name.rpartition(".")[0], []
        ).append(x)
    print(f"usage: beliefrl {command} [SETTINGS]\n\nWith their values in the preset {preset!r}.")
    for title, settings in groups.items():
        print(f"\n{title or 'other'} settings:", *map(_entry, settings), sep="\n")
    if hidden := len(found) - len(shown):
        print(f"\n--help-all lists {hidden} more, which are rarely changed.")
    raise SystemExit(0)


def _entry(setting: Setting) -> str:
    value = " ".join(map(str, setting.value)) if isinstance(setting.value, tuple) else setting.value
    text = _docstrings(setting.owner).get(setting.name.rpartition(".")[2], "")
    lines = textwrap.wrap(f"{' '.join(text.split())} (default: {value})".strip(), 90)
    return "\n      ".join(
        [f"  --{setting.name.replace('_', '-')} {_metavar(setting.kind)}", *lines]
    )


def _metavar(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return "{" + ",".join(map(str, arguments)) + "}"
    if origin in (Annotated, tuple):
        return _metavar(arguments[0]) + " ..." * (origin is tuple)
    words = {bool: "{true,false}", int: "INT", float: "FLOAT", type(None): "none"}
    return "|".join(map(_metavar, arguments)) or words.get(kind, "TEXT")


@cache
def _docstrings(owner: type) -> dict[str, str]:
    """The docstring of each field of a dataclass and of its bases."""
    found = {}
    for kind in reversed(owner.__mro__):
        with suppress(OSError, TypeError):
            (source,) = ast.parse(textwrap.dedent(inspect.getsource(kind))).body
            for node, below in itertools.pairwise(cast(ast.ClassDef, source).body):
                if isinstance(node, ast.AnnAssign) and isinstance(below, ast.Expr):
                    found[ast.unparse(node.target)] = ast.literal_eval(below.value)
    return found
