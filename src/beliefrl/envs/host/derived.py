"""Which attributes a constructor computes from another, read from its source."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from contextlib import suppress

Assignment = tuple[set[str], ast.expr]
"""The names written, as `x` or `self.x`, and the value."""


def derived_from(kind: type, attribute: str) -> set[str]:
    """Those that reset and step do not set again. None are found in a class without source."""
    at_first = list(_assignments(kind, "__init__", set()))
    own = f"self.{attribute}"
    # As in `length = 0.5; self.length = length; self.inertia = length**2`.
    tainted = {own, *(x.id for names, x in at_first if own in names and isinstance(x, ast.Name))}
    for names, value in at_first:
        if tainted & _names(value):
            tainted |= names
    later = [x for method in ("reset", "step") for x, _ in _assignments(kind, method, set())]
    stale = tainted - {own} - set().union(*later)
    return {name.removeprefix("self.") for name in stale if name.startswith("self.")}


def _assignments(kind: type, method: str, seen: set[str]) -> Iterator[Assignment]:
    """In each class's version of a method, and in the methods that those call, in order."""
    seen.add(method)
    for owner in kind.__mro__[::-1]:
        with suppress(KeyError, OSError, TypeError, SyntaxError):
            tree = ast.parse(textwrap.dedent(inspect.getsource(vars(owner)[method])))
            nodes = [x for x in ast.walk(tree) if isinstance(x, ast.stmt | ast.Call)]
            for node in sorted(nodes, key=lambda x: (x.end_lineno, x.end_col_offset)):
                if isinstance(node, ast.Call):
                    owner_name, _, called = ast.unparse(node.func).partition(".")
                    if owner_name == "self" and called not in seen:
                        yield from _assignments(kind, called, seen)
                elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
                    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                    for target in targets:
                        yield from _paired(target, node.value)


def _paired(target: ast.expr, value: ast.expr) -> Iterator[Assignment]:
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        for pair in zip(target.elts, value.elts, strict=False):
            yield from _paired(*pair)
    else:
        yield _names(target), value


def _names(node: ast.expr) -> set[str]:
    parts = (x for x in ast.walk(node) if isinstance(x, ast.Name | ast.Attribute))
    return {ast.unparse(part) for part in parts} - {"self"}
