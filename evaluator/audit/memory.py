"""Makes a reference that is too large for the host fail by itself, before the kernel kills something."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from kernelsweep.evaluator.isolation.cgroup import host_memory

_SHARE_OF_FREE = 0.9


@contextmanager
def host_memory_cap(most_bytes: float) -> Iterator[None]:
    """Only for a judge on the CPU: CUDA reserves far more address space than it uses."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    room = min(most_bytes, _SHARE_OF_FREE * host_memory().available)
    cap = int(psutil.Process().memory_info().data + room)
    resource.setrlimit(
        resource.RLIMIT_DATA, (cap if soft == resource.RLIM_INFINITY else min(cap, soft), hard)
    )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def is_host_out_of_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    refused = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return refused or isinstance(error, MemoryError) or is_host_out_of_memory(error.__cause__)
