"""Threshold expressions such as `abs(obs[0]) > 1.5`. They are parsed and walked, never executed."""

import ast
import functools
import operator
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from beliefrl.errors import unknown_name

_LONGEST = 2000
_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_COMPARISONS = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_ARGUMENTS = {"min": 2, "max": 2, "clip": 3} | dict.fromkeys(
    ("abs", "sqrt", "exp", "log", "sin", "cos", "tanh"), 1
)
CONSTANTS = {"pi": np.float32(np.pi), "true": np.True_, "false": np.False_}
# What word processors and web pages make of the plain signs.
_TYPESET = str.maketrans(
    {"−": "-", "–": "-", "≤": "<=", "≥": ">=", "×": "*", "‘": "'", "’": "'", "“": '"', "”": '"'}
)


def plain_text(text: str) -> str:
    return " ".join(text.translate(_TYPESET).split())


@functools.lru_cache(1024)
def parse(text: str, example: str = "abs(obs[0]) > 1.5 or not obs[1] <= 0") -> ast.expr:
    if len(text) > _LONGEST:
        raise ValueError(f"It is longer than {_LONGEST} characters.")
    try:
        with warnings.catch_warnings(action="error"):
            return ast.parse(plain_text(text), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ValueError(f"Write it like `{example}`.") from None


def evaluate(node: ast.expr, scope: Mapping[str, Any], xp: Any) -> Any:
    """`xp` is NumPy or a module like it. Raises ValueError for all that is not allowed."""

    def value(node: ast.expr) -> Any:
        return evaluate(node, scope, xp)

    def number(node: ast.expr) -> Any:
        return scalar(value(node), node).astype(np.float32)

    def truth(node: ast.expr) -> Any:
        return boolean(value(node), node)

    match node:
        case ast.Constant(bool() as constant):
            return np.bool_(constant)
        case ast.Constant(int() | float() as constant) if abs(constant) < 1e38:
            return np.float32(constant)
        case ast.Name("info"):
            raise ValueError("Expressions cannot read info. Use a function for that label.")
        case ast.Name(name):
            if name not in scope:
                raise unknown_name("name", name, scope)
            return scope[name]
        case ast.Subscript(whole, index):
            return _entry(value(whole), index, node)
        case ast.UnaryOp(ast.Not(), operand):
            return ~truth(operand)
        case ast.UnaryOp(ast.USub(), operand):
            return -number(operand)
        case ast.UnaryOp(ast.UAdd(), operand):
            return number(operand)
        case ast.BinOp(base, ast.Pow(), ast.Constant(int() as power)) if 1 <= power <= 16:
            return functools.reduce(operator.mul, [number(base)] * power)
        case ast.BinOp(left, sign, right) if type(sign) in _ARITHMETIC:
            return _ARITHMETIC[type(sign)](number(left), number(right))
        case ast.BoolOp(word, parts):
            join = operator.and_ if isinstance(word, ast.And) else operator.or_
            return functools.reduce(join, map(truth, parts))
        case ast.Compare(first, signs, rest) if all(type(x) in _COMPARISONS for x in signs):
            sides = [*map(number, [first, *rest])]
            tests = (_COMPARISONS[type(x)](*sides[i : i + 2]) for i, x in enumerate(signs))
            return functools.reduce(operator.and_, tests)
        case ast.IfExp(test, body, otherwise):
            return xp.where(truth(test), number(body), number(otherwise))
        case ast.Call(ast.Name(name), arguments, []):
            if name not in _ARGUMENTS:
                raise unknown_name("function", name, _ARGUMENTS)
            if len(arguments) != _ARGUMENTS[name]:
                raise ValueError(f"{name} takes {_ARGUMENTS[name]}, not {len(arguments)}, values.")
            function = getattr(xp, {"min": "minimum", "max": "maximum"}.get(name, name))
            return function(*map(number, arguments))
    raise ValueError(
        f"`{ast.unparse(node)}` is not allowed. Use numbers, obs[i], reward, + - * /, ** with a "
        "small whole power, comparisons, and, or, not, and `a if test else b`."
    )


def scalar(value: Any, node: ast.expr) -> Any:
    if isinstance(value, dict | tuple) or value.size != 1:
        raise ValueError(f"`{ast.unparse(node)}` has several entries. Choose one with [ ].")
    return value.reshape(())


def boolean(value: Any, node: ast.expr) -> Any:
    if scalar(value, node).dtype != bool:
        raise ValueError(f"`{ast.unparse(node)}` is a number. Compare it with a threshold.")
    return value


def _entry(whole: Any, index: ast.expr, node: ast.expr) -> Any:
    try:
        keys = ast.literal_eval(index)
    except (ValueError, TypeError):
        raise ValueError(f"The index in `{ast.unparse(node)}` must be written out.") from None
    for key in keys if isinstance(keys, tuple) else (keys,):
        if isinstance(whole, dict):
            if not isinstance(key, str | int) or key not in whole:
                raise unknown_name("entry", str(key), map(str, whole))
        else:
            count = len(whole) if isinstance(whole, tuple) or whole.ndim else 0
            if type(key) is not int or not -count <= key < count:
                raise ValueError(
                    f"`{ast.unparse(node)}` does not exist: there are {count} entries."
                )
            key %= count
        whole = whole[key]
    return whole
