"""Compiling JAX programs quickly, and only once on each machine."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from operator import itemgetter
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.compilation_cache import compilation_cache


def compile_program(function: Callable[..., Any], **jit_options: Any) -> Callable[..., Any]:
    """`jax.jit`, with the options that suit many small operations, and a persistent cache."""
    _use_persistent_cache()
    options: dict[str, Any] = {}
    if jax.default_backend() == "cpu":
        if "xla_backend_optimization_level" not in os.environ.get("XLA_FLAGS", ""):
            # Halves compile time and costs no speed: the matrix products are library calls anyway.
            options["xla_backend_optimization_level"] = 1
        if jax.__version_info__ < (0, 11):
            # The older emitters halve it again, and later versions have dropped them.
            options["xla_cpu_use_fusion_emitters"] = False
        options["xla_cpu_parallel_codegen_split_count"] = min(os.cpu_count() or 1, 32)
    return jax.jit(function, compiler_options=options, **jit_options)


def compile_for_seeds(
    function: Callable[..., Any], seeds: int, **alone_options: Any
) -> Callable[[Sequence[tuple[Any, ...]]], list[Any]]:
    """From the arguments of up to `seeds` calls to their results, by one vectorised program."""
    if seeds == 1:
        alone = compile_program(function, **alone_options)
        return lambda calls: [alone(*calls[0])]

    def together(*calls: tuple[Any, ...]) -> list[Any]:
        results = jax.vmap(function)(*jax.tree.map(lambda *leaves: jnp.stack(leaves), *calls))
        return [jax.tree.map(itemgetter(seed), results) for seed in range(seeds)]

    program = compile_program(together)
    # Seeds that have finished are stood in for, which costs less than compiling again.
    return lambda calls: program(*calls, *[calls[0]] * (seeds - len(calls)))[: len(calls)]


@cache
def _use_persistent_cache() -> None:
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "beliefrl"
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    except (OSError, RuntimeError):
        return
    if os.access(folder, os.W_OK):
        compilation_cache.set_cache_dir(str(folder))
        compilation_cache.reset_cache()
