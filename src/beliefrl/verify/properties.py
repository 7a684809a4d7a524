"""The part of PCTL that a single episode can decide, in PRISM's syntax."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from beliefrl.errors import UsageError, unknown_name
from beliefrl.settings.expressions import plain_text
from beliefrl.verify.intervals import MOST_SAMPLES, samples_until

Formula = tuple[Any, ...]
"""("label", name), ("true",), ("!", a), ("&", a, b) or ("|", a, b)"""
TRUE: Formula = ("true",)
_TOKEN = re.compile(r'"[^"]*"|\d*\.?\d+(?:[eE][-+]?\d+)?|<=|>=|=>|[A-Za-z_]\w*|\S', re.ASCII)
_LONGEST, _MOST_STEPS = 1000, 100_000


class Property(NamedTuple):
    """Every path formula is `hold U[first, last] target`, or its negation."""

    text: str
    hold: Formula
    target: Formula
    first: int = 0
    last: int | None = None
    negated: bool = False
    threshold: tuple[str, float] | None = None

    @property
    def labels(self) -> set[str]:
        return _labels_in(self.hold) | _labels_in(self.target)

    def on_paths(self, labels: Mapping[str, Bool[np.ndarray, "path place"]]) -> np.ndarray:
        """Whether each path satisfies it. A path stays in its last state for ever."""
        hold, target = (
            np.pad(satisfied(x, labels), ((0, 0), (0, 1)), "edge") for x in (self.hold, self.target)
        )
        held = np.logical_and.accumulate(hold, axis=1)
        target[:, 1:] &= held[:, :-1]
        first = min(self.first, hold.shape[1] - 1)
        end = None if self.last is None else self.last + 1
        return target[:, first:end].any(axis=1) != self.negated

    def verdict(self, low: float, high: float) -> str | None:
        if self.threshold is None:
            return None
        sign, limit = self.threshold
        met = [
            {"<": x < limit, "<=": x <= limit, ">": x > limit, ">=": x >= limit}[sign]
            for x in (low, high)
        ]
        return "holds" if all(met) else "undecided" if any(met) else "fails"

    def episodes_to_decide(self, rate: float, risk: float) -> int | None:
        """Episodes needed for a verdict if they satisfy it at `rate`; None at the threshold."""
        count = samples_until(lambda *limits: self.verdict(*limits) != "undecided", rate, risk)
        return count if count < MOST_SAMPLES else None

    def after_init(self) -> str:
        """The formula, not negated, for a model with an extra first state, `init`."""
        bound = "" if self.last is None else f"[{self.first + 1},{self.last + 1}]"
        hold, target = _written(self.hold), _written(self.target)
        return f'P=? [("init" | {hold}) U{bound} (!"init" & {target})]'


def satisfied(formula: Formula, labels: Mapping[str, np.ndarray]) -> np.ndarray:
    kind, *parts = formula
    if kind == "label":
        return labels[parts[0]]
    if kind == "true":
        return np.ones_like(next(iter(labels.values())))
    values = [satisfied(part, labels) for part in parts]
    if kind == "!":
        return ~values[0]
    return values[0] & values[1] if kind == "&" else values[0] | values[1]


def parse_property(text: str, labels: Sequence[str]) -> Property:
    if not isinstance(text, str) or len(text) > _LONGEST:
        raise UsageError(f"A property is a text of up to {_LONGEST} characters, got {text!r:.80}.")
    try:
        return _Parser(plain_text(text), labels).whole()._replace(text=text)
    except RecursionError:
        raise UsageError("The property is nested too deeply.") from None


def _labels_in(formula: Formula) -> set[str]:
    return {formula[1]} if formula[0] == "label" else set().union(*map(_labels_in, formula[1:]))


def _written(formula: Formula) -> str:
    kind, *parts = formula
    if kind in ("label", "true"):
        # Storm takes a part with no label in it, such as !true, for the name of one.
        return f'"{parts[0]}"' if parts else '("init" | !"init")'
    texts = [*map(_written, parts)]
    return f"(!{texts[0]})" if kind == "!" else f"({texts[0]} {kind} {texts[1]})"


class _Parser:
    def __init__(self, text: str, labels: Sequence[str]) -> None:
        self._text, self._labels = text, labels
        self._tokens = _TOKEN.findall(text.rstrip("; "))[::-1]

    def whole(self) -> Property:
        if self._next == "R":
            raise self._error("Every certificate has the return already")
        self._expect("P")
        threshold = None
        if sign := self._take("<", "<=", ">", ">="):
            threshold = (sign, self._number("a probability", 1))
        else:
            self._expect("=", "?")
        self._expect("[")
        path = self._path()
        self._expect("]")
        if self._tokens:
            raise self._error(f"{self._next} follows its end")
        return path._replace(threshold=threshold)

    def _path(self) -> Property:
        if self._take("X"):
            return Property("", TRUE, self._state(), 1, 1)
        if operator := self._take("F", "G"):
            bounds, target, always = self._bounds(), self._state(), operator == "G"
            return Property("", TRUE, ("!", target) if always else target, *bounds, always)
        hold = self._state()
        self._expect("U")
        bounds = self._bounds()
        return Property("", hold, self._state(), *bounds)

    def _bounds(self) -> tuple[int, int | None]:
        if self._next in (">", ">="):
            raise self._error("A lower bound needs an upper one, as in F[10,200]")
        if sign := self._take("<=", "<"):
            first, last = 0, self._steps() - (sign == "<")
        elif self._take("["):
            first = self._steps()
            self._expect(",")
            last = self._steps()
            self._expect("]")
        elif self._take("="):
            first = last = self._steps()
        else:
            return 0, None
        if first > last:
            raise self._error("Its bounds leave no step")
        return first, last

    def _state(self) -> Formula:
        left = self._joined("|")
        return ("|", ("!", left), self._state()) if self._take("=>") else left

    def _joined(self, sign: str) -> Formula:
        part = self._atom if sign == "&" else lambda: self._joined("&")
        formula = part()
        while self._take(sign):
            formula = (sign, formula, part())
        return formula

    def _atom(self) -> Formula:
        if self._take("!"):
            return ("!", self._atom())
        if self._take("("):
            inner = self._state()
            self._expect(")")
            return inner
        if word := self._take("true", "false"):
            return TRUE if word == "true" else ("!", TRUE)
        if self._next in ("P", "R", "F", "G", "X"):
            raise self._error("Operators cannot be nested, as one episode would not decide it")
        if not re.fullmatch(r'".*"', self._next):
            raise self._wanted("a label in double quotes (so single ones around the property)")
        if (name := self._tokens.pop()[1:-1]) not in self._labels:
            raise unknown_name("label", name, self._labels, list_all=True)
        return ("label", name)

    def _steps(self) -> int:
        steps = self._number(f"a whole number of steps up to {_MOST_STEPS:,}", _MOST_STEPS)
        if not steps.is_integer():
            raise self._error(f"{steps} is no whole number of steps")
        return int(steps)

    def _number(self, what: str, most: float) -> float:
        if not re.match(r"\.?[0-9]", self._next) or float(self._next) > most:
            raise self._wanted(what)
        return float(self._tokens.pop())

    @property
    def _next(self) -> str:
        return self._tokens[-1] if self._tokens else ""

    def _take(self, *options: str) -> str | None:
        return self._tokens.pop() if self._next in options else None

    def _expect(self, *tokens: str) -> None:
        for token in tokens:
            if not self._take(token):
                raise self._wanted(token)

    def _wanted(self, what: str) -> UsageError:
        return self._error(f"It needs {what} where it has {self._next or 'nothing'}")

    def _error(self, problem: str) -> UsageError:
        return UsageError(
            f"Cannot read the property {self._text!r}. {problem}. Write it like "
            """'P=? [F "unsafe"]' or 'P>=0.9 [!"unsafe" U<=100 "goal"]'."""
        )
