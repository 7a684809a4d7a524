"""What an environment or a function holds: its random generators, and its numbers."""

import copy
import functools
import itertools
import numbers
import random
import sys
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging import Logger
from types import (
    CodeType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, cast

import numpy as np
from gymnasium import Space, spaces
from gymnasium.envs.registration import EnvSpec

from beliefrl.ray_code_upload import is_users

Generators = dict[str, Any]
"""By the path that leads to each. A Gymnasium space counts as one."""
_MOST_OBJECTS, _MOST_ENTRIES, _MOST_COMPARED = 20_000, 256, 100_000
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, Space)
_GLOBAL = (np.random.random.__self__, random.random.__self__)  # type: ignore[attr-defined]
_LEAVES = (numbers.Number, str, bytes, np.ndarray, np.generic, type(None), Logger, EnvSpec)


def walk(root: Any) -> Iterator[tuple[str, Any]]:
    """All that `root` refers to, nearest first. Of classes and modules, only the user's own."""
    seen: dict[int, Any] = {}
    waiting = deque([("", root)])
    for _ in range(_MOST_OBJECTS):
        if not waiting:
            return
        path, value = waiting.popleft()
        if isinstance(value, _LEAVES):
            yield path, value
        elif id(value) not in seen:
            seen[id(value)] = value
            yield path, value
            waiting += ((f"{path}.{name}".lstrip("."), part) for name, part in _parts(value))


def generators(root: Any) -> Generators:
    """All but the two global ones."""
    return {
        path: value
        for path, value in walk(root)
        if isinstance(value, _GENERATORS)
        and not isinstance(value, spaces.Dict | spaces.Tuple | random.SystemRandom)
        and value not in _GLOBAL
    }


def reseed(found: Generators, seed: int) -> None:
    """In place, and each with a stream of its own."""
    for path, generator in found.items():
        entropy = [seed % 2**32, zlib.crc32(path.encode())]
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(entropy).state
        elif isinstance(generator, np.random.RandomState):
            generator.seed(entropy)
        else:
            generator.seed(entropy[0] << 31 ^ entropy[1])


@contextmanager
def restored(found: Generators) -> Iterator[None]:
    """Gives the user's generators back as they were."""
    before: list[Any] = [
        (x, copy.deepcopy(x._np_random if isinstance(x, Space) else x)) for x in found.values()
    ]
    try:
        yield
    finally:
        for generator, old in before:
            if isinstance(generator, Space):
                generator._np_random = old
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = old.bit_generator.state
            elif isinstance(generator, np.random.RandomState):
                generator.set_state(old.get_state())
            else:
                generator.setstate(old.getstate())


def state_of(generator: Any) -> str | None:
    """A value that changes with each draw. None for a space that has no generator yet."""
    if isinstance(generator, Space):
        return None if generator._np_random is None else state_of(generator._np_random)
    if isinstance(generator, random.Random):
        return repr(generator.getstate())
    if isinstance(generator, np.random.RandomState):
        return repr(generator.get_state())
    return repr(generator.bit_generator.state)


def snapshot(root: Any) -> dict[str, Any]:
    """Its numbers by path, as values that `==` can compare."""
    found: dict[str, Any] = {}
    for path, value in walk(root):
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            found[path] = zlib.crc32(value.flat[:_MOST_COMPARED].tobytes()).to_bytes(4)
        elif _holds_numbers(value):
            found[path] = repr([len(value), *itertools.islice(value, _MOST_ENTRIES)])
        elif isinstance(value, numbers.Real | np.bool_) and value == value:
            found[path] = value
    # An attribute of the class counts as the object's, until the object has its own.
    merged = {path.replace("__class__.", ""): x for path, x in reversed(found.items())}
    return {path: value for path, value in merged.items() if not path.endswith("_np_random_seed")}


def changed(before: dict[str, Any], after: dict[str, Any]) -> set[str]:
    return {path for path in before.keys() & after.keys() if before[path] != after[path]}


def named(paths: Any) -> str:
    """A few of them for a message, without the wrappers that lead there."""
    steps = ([x for x in path.split(".") if x not in ("env", "__class__")] for path in paths)
    names = {".".join(x for x in path if not x.isdecimal()) for path in steps}
    return ", ".join(sorted(names, key=lambda x: (x.count("."), x.startswith("_"), x))[:3])


def _holds_numbers(value: Any) -> bool:
    sequence = isinstance(value, list | tuple | deque)
    return sequence and all(isinstance(x, numbers.Number) for x in itertools.islice(value, 8))


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, spaces.Dict | spaces.Tuple):
        return _parts(value.spaces)
    if isinstance(value, _GENERATORS) or _holds_numbers(value):
        return []
    if isinstance(value, dict):
        return [*itertools.islice(value.items(), _MOST_ENTRIES)]
    if isinstance(value, list | tuple | deque):
        return [*enumerate(itertools.islice(value, _MOST_ENTRIES))]
    if isinstance(value, functools.partial):
        return [("func", value.func), *enumerate(value.args), *value.keywords.items()]
    if isinstance(value, GeneratorType):
        return [*value.gi_frame.f_locals.items()] if value.gi_frame else []
    if isinstance(value, FunctionType):
        return _of_function(value)
    if isinstance(value, ModuleType):
        return _attributes(value) if is_users(value) else []
    if isinstance(value, type):
        own = [kind for kind in value.__mro__ if _is_users(getattr(kind, "__module__", "builtins"))]
        return [x for kind in own for x in vars(kind).items() if x[0] != "__dataclass_fields__"]
    if isinstance(value, MethodType):
        return [("self", value.__self__), ("function", value.__func__)]
    if callable(value) and type(value).__name__.startswith(("builtin_", "cython_")):
        return [("self", getattr(value, "__self__", None))]
    return [*_attributes(value), ("__class__", type(value))]


def _of_function(function: FunctionType) -> list[tuple[Any, Any]]:
    parts = [*_attributes(function), *enumerate(function.__defaults__ or ())]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            parts.append((name, cell.cell_contents))
        except ValueError:
            continue
    if _is_users(function.__module__):
        scope = function.__globals__
        parts += [(name, scope[name]) for name in _names(function.__code__) if name in scope]
    return parts


def _names(code: CodeType) -> list[str]:
    inner = [
        x for constant in code.co_consts if type(constant) is CodeType for x in _names(constant)
    ]
    return [*code.co_names, *inner]


def _attributes(value: Any) -> list[tuple[Any, Any]]:
    found: dict[str, Any] = {}
    # Not `getattr`, which a proxy would answer with work of its own.
    with suppress(AttributeError):
        found |= object.__getattribute__(value, "__dict__")
    for name, slot in _slots(cast(Any, type(value))):
        with suppress(AttributeError):
            found[name] = slot.__get__(value)
    return [(name, x) for name, x in found.items() if not str(name).startswith("__")]


@functools.cache
def _slots(kind: Any) -> list[tuple[str, Any]]:
    own = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [pair for each in own for pair in each.items() if type(pair[1]) is MemberDescriptorType]


@functools.cache
def _is_users(module: str | None) -> bool:
    return (
        module in (None, "__main__") or module not in sys.modules or is_users(sys.modules[module])
    )
