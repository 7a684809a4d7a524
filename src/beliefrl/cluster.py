"""Joining a Ray cluster, or starting a Ray that only this machine can reach."""

import os
import socket
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from beliefrl.errors import UsageError
from beliefrl.importing import how_to_add, import_extra
from beliefrl.machine import usable_cores

_ANSWER_SECONDS, _JOIN_SECONDS = 10, 35
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": "ERROR"}
# Ray's private names, which is why the extra caps its version.
_GUARDS: dict[str, Any] = {
    "ray._private.ray_constants.ENABLE_RAY_CLUSTER": False,
    "ray._private.node.Node.start_api_server": lambda *arguments, **options: None,
    "ray._private.accelerators.tpu._get_tpu_metadata": lambda key: None,
}
_JOIN = "import ray, sys; ray.init(sys.argv[1], log_to_driver=False, logging_level='ERROR')"


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Gives the `ray` module. A connection that the program already has is used as it is."""
    ray = import_extra("ray", "ray")
    if ray.is_initialized():
        yield ray
        return
    with ExitStack() as stack:
        if address == "local":
            stack.enter_context(on_loopback())
            sizes = {"num_cpus": usable_cores(), "resources": {"TPU": 0}}
            ray.init("local", include_dashboard=False, **sizes, **_QUIET)
        else:
            if address != "auto" and _require_answer(address) in _LOOPBACK:
                stack.enter_context(on_loopback())
            _require_ray(address)
            ray.init(address, **_QUIET)
        stack.callback(ray.shutdown)
        yield ray


@contextmanager
def on_loopback() -> Iterator[None]:
    """Nodes started in here bind to loopback, and contact nothing else.

    With its dashboard and usage reports off, Ray still asks cloud metadata servers where it runs:
    from the dashboard's process, and on a host with TPUs. It has no switch for either.
    """
    try:
        guards = [mock.patch(name, value) for name, value in _GUARDS.items()]
        for guard in guards:
            guard.get_original()
    except (ImportError, AttributeError) as error:
        raise UsageError(
            f"This version of Ray cannot be kept off the network ({error}), so it was not started. "
            f"Install the one that the ray extra names. {how_to_add('ray')}"
        ) from None
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    # By default Ray's workers give way to every other program on the machine.
    variables["RAY_worker_niceness"] = "0"
    with ExitStack() as stack:
        contexts: list[Any] = [
            mock.patch.dict(os.environ, variables),
            *guards,
            warnings.catch_warnings(),
        ]
        for context in contexts:
            stack.enter_context(context)
        # Ray forks only to start a program, which JAX's threads cannot disturb.
        warnings.filterwarnings("ignore", r"os\.fork\(\) was called")
        yield


def _require_answer(address: str) -> str:
    """Returns the host."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port or (10001 if parts.scheme == "ray" else None)
    except ValueError:
        host = port = None
    if not host or not port:
        raise UsageError(f"{address!r} is no Ray address. Give local, auto or HOST:PORT.")
    try:
        socket.create_connection((host, port), _ANSWER_SECONDS).close()
    except OSError as error:
        raise _unreachable(address, error.strerror or str(error)) from None
    return host


def _require_ray(address: str) -> None:
    """In another process, because Ray retries for many minutes and cannot be interrupted."""
    command = [sys.executable, "-P", "-c", _JOIN, address]
    try:
        tried = subprocess.run(command, capture_output=True, text=True, timeout=_JOIN_SECONDS)
    except subprocess.TimeoutExpired:
        raise _unreachable(address, f"no Ray answered in {_JOIN_SECONDS} s") from None
    if tried.returncode:
        lines = tried.stderr.strip().splitlines() or ["it refused"]
        starts = [index for index, line in enumerate(lines) if "Error: " in line] or [-1]
        raise _unreachable(address, " ".join(" ".join(lines[starts[-1] :]).split()))


def _unreachable(address: str, cause: str) -> UsageError:
    return UsageError(
        f"Cannot reach the Ray cluster at {address}: {cause.rstrip('.')}. Check the address, and "
        "give the command on one of the cluster's machines. Or use local."
    )
