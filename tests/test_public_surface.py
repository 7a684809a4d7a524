"""Every line of public_surface.txt must stay. Run this file to add new ones to it."""

import dataclasses
import inspect
import typing
from contextlib import suppress
from pathlib import Path
from unittest import mock

import beliefrl
from beliefrl import extend
from beliefrl.cli import parsing
from beliefrl.cli.main import COMMANDS, main
from beliefrl.core.method import RunConfig
from beliefrl.envs import registry as envs
from beliefrl.evaluation.results import Adaptation, ClassScore
from beliefrl.logs.config import DataConfig
from beliefrl.methods.controllers import CONTROLLERS
from beliefrl.methods.registry import built_in
from beliefrl.settings.tree import flatten
from beliefrl.store.outcomes import Outcome
from beliefrl.training.setup import make_collector
from beliefrl.verify.certificate import Bound, Claim, Loss

PINNED = Path(__file__).with_name("public_surface.txt")
BUILT_BY_USERS = ("TaskFamily", "LatentEnv", "Run", "Method", "MethodConfig", "RunConfig")
LAYERS = ("GRU", "MLP", "Linear")
"""Of these, only the constructor and the calls that the manual names are public."""
INSIDE_RESULTS = (Adaptation, Bound, Claim, ClassScore, Loss, Outcome)


def choices(name, kind):
    if typing.get_origin(kind) is typing.Literal:
        return [f"{name}={x}" for x in typing.get_args(kind)]
    return [x for part in typing.get_args(kind) for x in choices(name, part)]


def choices_among(config, prefix=""):
    for name, kind in typing.get_type_hints(type(config)).items():
        if dataclasses.is_dataclass(value := getattr(config, name, None)):
            is_setting = any(x.startswith(f"{name}.") for x in flatten(config))
            yield from choices_among(value, f"{prefix}{name}.") if is_setting else ()
        else:
            yield from choices(prefix + name, kind)


def parameters(function):
    """A positional one with its place, and one that must be given with a mark."""
    for place, given in enumerate(inspect.signature(function).parameters.values()):
        required = given.default is given.empty and "VAR" not in given.kind.name
        if given.name != "self":
            yield f"{place}:" * ("POSITIONAL" in given.kind.name) + given.name + "!" * required
            yield from choices(given.name, given.annotation)


def of_object(value):
    if inspect.isfunction(value):
        return list(parameters(value))
    if value.__name__ in LAYERS:
        return [f".__init__({x})" for x in parameters(value.__init__)]
    ours = [kind for kind in value.__mro__ if kind.__module__.startswith("beliefrl")]
    names = {x for kind in ours for x in (*vars(kind), *inspect.get_annotations(kind))}
    is_built = value.__name__ in BUILT_BY_USERS
    found = [f".{name}" for name in names if not name.startswith("_")]
    found += [f"{place}:{name}" for place, name in enumerate(getattr(value, "_fields", ()))]
    found += [f"<{x.__name__}" for x in value.__mro__[1:] if issubclass(x, Exception)]
    for name in names:
        method = getattr(value, name, None)
        if inspect.isfunction(method) and (name[0] != "_" or (name == "__init__" and is_built)):
            found += [f".{name}({x})" for x in parameters(method)]
    return found


def of_command(command, *words):
    with mock.patch.object(parsing.tyro, "cli", side_effect=EOFError) as parser, suppress(EOFError):
        main([command, *words])
    found = parameters(parser.call_args.args[0])
    return ["property" if name == "properties" else name for name in found]


def surface():
    found = {
        f"{module.__name__}.{name}": of_object(getattr(module, name))
        for module in (beliefrl, extend)
        for name in module.__all__
    }
    found |= {f"result {kind.__name__}": of_object(kind) for kind in INSIDE_RESULTS}
    found["short flags"] = list(parsing._SHORT_NAMES)
    commands = [[x] for x in COMMANDS if x != "data"] + [["data", "info"], ["data", "convert"]]
    found |= {f"command {' '.join(words)}": of_command(*words) for words in commands}
    spec = make_collector(envs.find_env("semicircle"), RunConfig(train_tasks=2)).spec
    for name, method in (built_in() | built_in("distill") | {"collect": CONTROLLERS}).items():
        found[f"settings of {name}"] = [
            *flatten(config := method.defaults(spec)),
            *choices_among(config),
        ]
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


def pairs(found):
    return {(name, entry) for name, entries in found.items() for entry in ("", *entries)}


def pinned():
    lines = (line.partition(" = ") for line in PINNED.read_text().splitlines())
    return pairs({name: entries.split() for name, _, entries in lines})


def require_nothing_removed(found):
    """An argument may become optional."""
    gone = {(name, entry.replace("!", "")) for name, entry in pinned() - pairs(found)}
    assert not gone - pairs(found), "Programs written against a release would break."


def test_nothing_public_is_removed_or_added_by_accident():
    require_nothing_removed(found := surface())
    assert not pairs(found) - pinned(), "If these are meant to be public for good, run this file."


if __name__ == "__main__":
    require_nothing_removed(now := surface())
    PINNED.write_text("".join(f"{k} = {' '.join(sorted(x))}\n" for k, x in now.items()))
