"""Every line of public_surface.txt must stay. Run this file to add new ones to it."""

import importlib
import inspect
from pathlib import Path
from unittest import mock

import beliefrl
from beliefrl import extend
from beliefrl.cli import parsing
from beliefrl.cli.main import COMMANDS
from beliefrl.data.logs.config import DataConfig
from beliefrl.envs import registry as envs
from beliefrl.methods.base import RunConfig
from beliefrl.methods.controllers import CONTROLLERS
from beliefrl.methods.distillation.objectives import OBJECTIVES
from beliefrl.methods.registry import BUILT_IN
from beliefrl.runs.setup import make_collector
from beliefrl.settings.tree import flatten

PINNED = Path(__file__).with_name("public_surface.txt")
BUILT_BY_USERS = ("TaskFamily", "LatentEnv", "Run", "Method", "MethodConfig", "RunConfig")


def parameters(function):
    """A positional one with its place, and one that must be given with a mark."""
    for place, given in enumerate(inspect.signature(function).parameters.values()):
        required = given.default is given.empty and given.kind != given.VAR_POSITIONAL
        if given.name != "self":
            yield f"{place}:" * (given.kind != given.KEYWORD_ONLY) + given.name + "!" * required


def of_object(value):
    if inspect.isfunction(value):
        return list(parameters(value))
    ours = [kind for kind in value.__mro__ if kind.__module__.startswith("beliefrl")]
    names = {x for kind in ours for x in (*vars(kind), *inspect.get_annotations(kind))}
    is_built = value.__name__ in BUILT_BY_USERS
    found = [f".{name}" for name in names if not name.startswith("_")]
    for name in names:
        method = getattr(value, name, None)
        if inspect.isfunction(method) and (name[0] != "_" or (name == "__init__" and is_built)):
            found += [f".{name}({x})" for x in parameters(method)]
    return found


def of_command(command, *words):
    with mock.patch.object(parsing.tyro, "cli") as parser:
        importlib.import_module(f"beliefrl.cli.{command.replace('-', '_')}").main(list(words))
    return list(parameters(parser.call_args.args[0]))


def surface():
    found = {
        f"{module.__name__}.{name}": of_object(getattr(module, name))
        for module in (beliefrl, extend)
        for name in module.__all__
    }
    commands = [[x] for x in COMMANDS if x != "data"] + [["data", "info"], ["data", "convert"]]
    found |= {f"command {' '.join(words)}": of_command(*words) for words in commands}
    spec = make_collector(envs.find_env("semicircle"), RunConfig(train_tasks=2)).spec
    for name, method in (BUILT_IN | OBJECTIVES | {"collect": CONTROLLERS}).items():
        found[f"settings of {name}"] = list(flatten(method.defaults(spec)))
        found[f"presets of {name}"] = list(method.presets)
    for name in (
        *envs.BUILT_IN,
        "gym:CartPole-v1",
        "metaworld:ML10",
        "minigrid:MiniGrid-Empty-5x5-v0",
    ):
        found[f"settings of {name}"] = list(flatten(envs.find_env(name), "env."))
    found["settings of logs"] = list(flatten(DataConfig(), "data."))
    return found


def test_nothing_public_is_removed_or_added_by_accident():
    lines = (line.partition(" = ") for line in PINNED.read_text().splitlines())
    pinned = {(name, entry) for name, _, entries in lines for entry in ("", *entries.split())}
    now = {(name, entry) for name, entries in surface().items() for entry in ("", *entries)}
    assert not pinned - now, "Programs written against a release would break."
    assert not now - pinned, "If these are meant to be public for good, run this file."


if __name__ == "__main__":
    PINNED.write_text("".join(f"{k} = {' '.join(sorted(x))}\n" for k, x in surface().items()))
