"""The cores and memory that this process may use, which in a container are not the machine's."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

CONTROL_GROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [
        *_numbers("cpu", "cpu.max"),
        *_numbers("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    return min(
        [allowed or 1, *(math.ceil(quota / period) for quota, period in quotas if quota > 0)]
    )


def total_memory() -> int:
    """In bytes."""
    return min([psutil.virtual_memory().total, *_memory_limits()])


def free_memory() -> int:
    held = psutil.Process().memory_info().rss
    return max(0, min([psutil.virtual_memory().available, *(x - held for x in _memory_limits())]))


def _memory_limits() -> Iterator[int]:
    for file in ("memory.max", "memory.limit_in_bytes"):
        yield from (limit for (limit,) in _numbers("memory", file))
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        if (cap := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            # Address space that is reserved and not used counts against this cap too.
            used = process.memory_info()
            yield cap - used.vms + used.rss


def _numbers(controller: str, *files: str) -> Iterator[list[int]]:
    """From our control group and each above it. One that says "max" sets no limit."""
    for folder in _groups(controller):
        with suppress(OSError, ValueError):
            yield [int(word) for file in files for word in (folder / file).read_text().split()]


def _groups(controller: str) -> set[Path]:
    """Version 2 has one tree, and version 1 one for each controller."""
    paths = [Path()]
    with suppress(OSError, ValueError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                paths += [Path(path.lstrip("/")), *Path(path.lstrip("/")).parents]
    return {CONTROL_GROUPS / tree / path for tree in ("", controller) for path in paths}
