"""What this process may use of its machine. In a container or under Slurm that is its cgroup's share."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# The files with the limit and the use, and the key of the page cache in memory.stat: version 2's, then 1's.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"),
)


class HostMemory(NamedTuple):
    total: int
    available: int


def host_memory() -> HostMemory:
    machine = psutil.virtual_memory()
    total, available = machine.total, machine.available
    for folder in _groups("memory"):
        for limit_file, use_file, cache_key in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):  # no such file, or no limit
                limit, used = (int((folder / name).read_text()) for name in (limit_file, use_file))
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                total = min(total, limit)
                available = min(available, max(limit - used + int(counts.get(cache_key, 0)), 0))
    return HostMemory(total, available)


def host_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    for folder in _groups("cpu"):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, (folder / "cpu.max").read_text().split())
            cores = min(cores, -(-quota // period))
    return cores


def _groups(controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, since Slurm limits the job and not each of its steps."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, place = line.split(":", 2)
        if controllers in ("", controller):
            own = Path(place.lstrip("/"))
            yield from (_CGROUPS / controllers / group for group in (own, *own.parents))
