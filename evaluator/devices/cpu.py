"""The host's processor, as a device."""

import contextlib
import ctypes
import functools
import os
import platform
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil
import torch

from kernelsweep.evaluator.devices.buffer import HostBuffer, SharedBuffer
from kernelsweep.evaluator.devices.device import POISON, Device, take_blocks
from kernelsweep.evaluator.isolation.cgroup import host_memory
from kernelsweep.evaluator.records.device import CPU, DeviceInfo, Specs

_CROWDED = 0.9  # of all cores' time
_VECTOR_FLAGS = re.compile(r"sse4_2|avx.*|fma|f16c|amx_.*|asimd.*|sve.*|bf16|i8mm")
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_PERTURB = -1, -4, -6
_PERTURB_WITH_POISON = 0x100  # not zero, so it is on; new blocks get the complement of its low byte


class Cpu(Device):
    kind = CPU
    spare_runners = 1
    spare_compiling_runners = 0
    piece_elements = 1 << 20
    most_calls = 256
    most_batch_bytes = 256 << 20
    ceiling_margin = 4.0
    work_of_a_launch = (1 << 12, 10**4)

    def open(self) -> None:
        """It is always there."""

    def describe(self) -> DeviceInfo:
        specs = _specs()
        named = re.search(r"^model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        caches = [int(size) for name, size in specs.items() if name.endswith("_cache_bytes")]
        return DeviceInfo(
            type=self.kind.type,
            name=named[1] if named else platform.machine(),
            memory_bytes=host_memory().total,
            cache_bytes=max(caches, default=32 << 20),
            processors=len(os.sched_getaffinity(0)),
            torch_version=str(torch.__version__),
            specs=specs,
        )

    def identity(self) -> str:
        return f"{platform.node()} {torch.get_num_threads()}"

    def synchronize(self) -> None:
        """Its work is done when a call returns."""

    def time_s(self, call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    def watch_neighbours(self, own_processes: int) -> Callable[[], bool | None]:
        before = psutil.cpu_times()

        def crowded() -> bool | None:
            now = psutil.cpu_times()
            total = sum(now) - sum(before)
            if total <= 0 or (psutil.cpu_count() or 1) == 1:
                return None
            return 1 - (now.idle - before.idle) / total > _CROWDED

        return crowded

    def cache_sweep(self, cache_bytes: int) -> Callable[[], object]:
        """It adds, since a plain fill can bypass the cache."""
        size = min(max(cache_bytes * 3 // 2, 16 << 20), 128 << 20)
        return functools.partial(torch.zeros(size // 4, dtype=torch.int32).add_, 1)

    def free_share(self) -> float:
        memory = host_memory()
        return memory.available / memory.total

    def open_buffer(self, size: int, fd: int | None) -> SharedBuffer:
        return HostBuffer(size, fd)

    def watch_peak(self) -> Callable[[], int]:
        return lambda: 0

    def release(self) -> list[int]:
        return []

    def poison(self, sizes: Sequence[int]) -> None:
        for block in take_blocks(self, sizes):
            block.fill_(POISON)

    @contextlib.contextmanager
    def poisoning_allocations(self) -> Iterator[None]:
        """Nobody can say which free block malloc will pick, so it fills each itself. That takes time."""
        _tune_malloc(_M_PERTURB, _PERTURB_WITH_POISON)
        try:
            yield
        finally:
            _tune_malloc(_M_PERTURB, 0)


def keep_freed_host_memory() -> None:
    """As a GPU's allocator does: page faults would otherwise be most of a call's time."""
    _tune_malloc(_M_MMAP_MAX, 0)
    _tune_malloc(_M_TRIM_THRESHOLD, 2**31 - 1)


def _tune_malloc(option: int, value: int) -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # glibc's alone
        mallopt(option, value)


def _specs() -> Specs:
    specs: Specs = {}
    if flags := re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
        specs["vector_extensions"] = " ".join(filter(_VECTOR_FLAGS.fullmatch, flags[1].split()))
    for cache in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        with contextlib.suppress(OSError, ValueError):
            level, kind, size, line = (
                (cache / name).read_text().strip()
                for name in ("level", "type", "size", "coherency_line_size")
            )
            if kind != "Instruction":
                specs[f"l{level}_cache_bytes"] = int(size.removesuffix("K")) * 1024
                specs["cache_line_bytes"] = int(line)
    return specs
