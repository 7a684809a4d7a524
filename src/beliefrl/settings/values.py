"""The types that a setting can have, and reading a value as one of them."""

import math
import numbers
import re
import types
import typing
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from beliefrl.errors import UsageError, unknown_name


@dataclass(frozen=True)
class Range:
    """The values that a number may take."""

    low: float
    high: float = math.inf
    includes_low: bool = True

    def __contains__(self, value: float) -> bool:
        return (value >= self.low if self.includes_low else value > self.low) and value <= self.high

    def __str__(self) -> str:
        lower = f"{'at least' if self.includes_low else 'above'} {self.low:,}"
        return lower if self.high == math.inf else f"{lower} and at most {self.high:,}"


Count = Annotated[int, Range(1)]
Natural = Annotated[int, Range(0)]
Width = Annotated[int, Range(1, 16_384)]
OptionalWidth = Annotated[int, Range(0, 16_384)]
Positive = Annotated[float, Range(0, includes_low=False)]
NonNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]

T = TypeVar("T")
Common = Annotated[T, "common"]
"""A setting that `--help` lists first."""
Rare = Annotated[T, "rare"]
"""A setting, or a section of them, that only `--help-all` lists."""
Frames = Annotated[T, "frames"]
"""A count of training frames, which grows and shrinks with `run.frames`."""

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def read_value(name: str, value: Any, kind: Any) -> Any:
    """`value`, which may be text from a flag, as the type `kind`."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    word = value.strip().lower() if isinstance(value, str) else None
    if origin is Annotated:
        result = read_value(name, value, arguments[0])
        for limits in arguments[1:]:
            if isinstance(limits, Range) and result not in limits:
                raise UsageError(f"{name} must be {limits}, got {value}.")
        return result
    if origin in (typing.Union, types.UnionType):
        if type(None) in arguments and (value is None or word == "none"):
            return None
        return read_value(name, value, next(a for a in arguments if a is not type(None)))
    if origin is Literal:
        choice = word.replace("-", "_") if word else "none" if value is None else value
        if choice not in arguments:
            raise unknown_name(f"value of {name}:", str(value), map(str, arguments))
        return choice
    if origin is tuple:
        item = r"\S+" if arguments[0] is str else r"[^\s,\[\]()]+"
        items = re.findall(item, value) if isinstance(value, str) else value
        items = items if isinstance(items, list | tuple) else [items]
        return tuple(read_value(name, item, arguments[0]) for item in items)
    if kind is bool:
        if str(value).strip().lower() not in _BOOLEANS:
            raise UsageError(f"{name} must be true or false, got {value!r}.")
        return _BOOLEANS[str(value).strip().lower()]
    if kind is str and not isinstance(value, str):
        raise UsageError(f"{name} must be text, got {value!r:.80}.")
    if kind in (int, float):
        return _read_number(name, value, whole=kind is int)
    return value


def read_range(name: str, given: Any) -> list[float] | None:
    ends = read_value(name, given, tuple[float, ...] | None)
    if ends is not None and (len(ends) != 2 or ends[0] > ends[1]):
        raise UsageError(f"{name} must be two numbers, the lowest and then the highest: {given}.")
    return ends and list(ends)


def _read_number(name: str, value: Any, *, whole: bool) -> float:
    wanted = "a whole number" if whole else "a finite number"
    error = UsageError(f"{name} must be {wanted}, got {value!r}.")
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise error
    try:
        number = float(value)
    except (ValueError, OverflowError):
        raise error from None
    if not math.isfinite(number) or (whole and not (number.is_integer() and abs(number) < 2**53)):
        raise error
    return int(number) if whole else number
