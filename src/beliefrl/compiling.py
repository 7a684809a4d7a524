"""Compiling JAX programs quickly, and only once on each machine."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from operator import itemgetter
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.compilation_cache import compilation_cache

from beliefrl.machine import usable_cores

_CACHE_OPTIONS = {
    "jax_persistent_cache_min_compile_time_secs": (1.0, 0.2),
    "jax_compilation_cache_max_size": (-1, 2**30),
}
"""JAX's default for each, and ours."""
_LIBRARY_FUSIONS = "LIBRARY_FUSION_TYPE_REDUCE,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"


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
        if jax.__version_info__ < (0, 13):
            # Leaves matrix products to Eigen, which is up to a quarter faster than YNNPACK on
            # narrow layers and no slower on wide ones. A later JAX may not know the option.
            options["xla_cpu_experimental_ynn_fusion_type"] = _LIBRARY_FUSIONS
        options["xla_cpu_parallel_codegen_split_count"] = min(usable_cores(), 32)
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
    # The first call fills the places of finished seeds, which costs less than recompiling.
    return lambda calls: program(*calls, *[calls[0]] * (seeds - len(calls)))[: len(calls)]


@cache
def _use_persistent_cache() -> None:
    """A cache of the caller's is left as it is, and so is each option that they have set."""
    options = jax.config.values
    if (
        options["jax_compilation_cache_dir"] is not None
        or not options["jax_enable_compilation_cache"]
    ):
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "beliefrl"
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    except (OSError, RuntimeError):
        return
    if os.access(folder, os.W_OK):
        for name, (usual, ours) in _CACHE_OPTIONS.items():
            if options[name] == usual and name.upper() not in os.environ:
                jax.config.update(name, ours)
        _stamp_entries(folder)
        compilation_cache.set_cache_dir(str(folder))
        compilation_cache.reset_cache()
        _replace_damaged_entries(folder)


def _stamp_entries(folder: Path) -> None:
    """JAX 0.10 stores nothing more while any entry lacks its time of use, as older ones do."""
    names = {entry.name for entry in folder.iterdir()}
    for stamp in {x.removesuffix("cache") + "atime" for x in names if x.endswith("-cache")} - names:
        with suppress(OSError):
            (folder / stamp).write_bytes(bytes(8))


def _replace_damaged_entries(folder: Path) -> None:
    """Removes a damaged entry when read. JAX never overwrites one, and would warn on every use."""
    internals: Any = sys.modules.get("jax._src.compilation_cache")
    if (read := getattr(internals, "get_executable_and_time", None)) is None:
        return

    def read_or_remove(key: str, *arguments: Any, **options: Any) -> Any:
        try:
            return read(key, *arguments, **options)
        except Exception:
            if not (entry := folder / f"{key}-cache").exists():
                raise
            entry.unlink(missing_ok=True)
            return None, None

    internals.get_executable_and_time = read_or_remove
