"""The JAX options under which our programs run, whatever the caller has set for their own.

Workers import this, so it imports JAX only when it is used.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])
_thread = threading.local()


def with_our_options(function: Function) -> Function:
    """For each public function that computes with JAX."""

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if getattr(_thread, "entered", None) is not None:
            return function(*arguments, **options)
        _thread.entered = _enter()
        try:
            return function(*arguments, **options)
        finally:
            _leave()

    return cast(Function, call)


@contextmanager
def callers_options() -> Iterator[None]:
    """Around the user's own code, which may rely on their options, such as 64-bit floats."""
    if getattr(_thread, "entered", None) is None:
        yield
        return
    _leave()
    try:
        yield
    finally:
        _thread.entered = _enter()


def _enter() -> ExitStack:
    stack = ExitStack()
    for option, value in _options():
        stack.enter_context(option(value))
    return stack


def _leave() -> None:
    entered, _thread.entered = _thread.entered, None
    entered.close()


@functools.cache
def _options() -> list[tuple[Any, Any]]:
    import jax

    # A GPU would multiply in TF32, whose 10 bits would make a run disagree with its export.
    precision = None if jax.default_backend() == "cpu" else "highest"
    return [
        (jax.enable_x64, False),
        (jax.default_prng_impl, "threefry2x32"),
        (jax.threefry_partitionable, True),
        (jax.numpy_dtype_promotion, "standard"),
        (jax.default_matmul_precision, precision),
    ]
