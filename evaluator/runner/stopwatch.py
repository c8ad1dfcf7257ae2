"""Times one call from a cold cache."""

import functools
import time
from collections.abc import Callable
from ctypes import byref, c_float, c_size_t, c_void_p
from typing import Any, Protocol

import torch

from kernelsweep.evaluator.devices import Device, cuda_driver
from kernelsweep.evaluator.devices.cpu import keep_freed_host_memory
from kernelsweep.evaluator.devices.cuda_driver import call
from kernelsweep.evaluator.devices.torch_internals import spin_gpu

# The card spins this long before the clock starts, so that the host is ahead of it as in a real
# model, and a short kernel's time is not the jitter of Python's launch path.
_LEAD_CYCLES = 700_000
_NO_TIMING = 2
_PERSISTING_L2_LIMIT = 6


class Stopwatch(Protocol):
    def prepare(self, cold: bool) -> None:
        """Before the inputs arrive. `cold` says that the call's time will be used."""

    def flush(self) -> None:
        """Leaves the cache cold for a call that is traced instead of measured."""

    def measure(self, function: Callable[[], Any]) -> tuple[Any, Callable[[], float]]:
        """Returns the result at once, and a function that waits and gives the time in microseconds."""

    def pinned_bytes(self) -> int:
        """Cache that was set aside to survive a flush."""


def create_stopwatch(device: Device, cache_bytes: int) -> Stopwatch:
    return _DeviceStopwatch(cache_bytes) if device.kind.is_gpu else _HostStopwatch(cache_bytes)


def host_sweep(cache_bytes: int) -> torch.Tensor:
    """Changing every element of this pushes all else out of a CPU's caches."""
    return torch.zeros(min(max(cache_bytes * 3 // 2, 16 << 20), 128 << 20) // 4, dtype=torch.int32)


class _HostStopwatch:
    def __init__(self, cache_bytes: int) -> None:
        self._sweep = functools.cache(lambda: host_sweep(cache_bytes))
        self._now = time.perf_counter_ns
        keep_freed_host_memory()

    def prepare(self, cold: bool) -> None:
        if cold:
            self._sweep().add_(1)

    def flush(self) -> None:
        """The judge has done it, after writing the inputs."""

    def measure(self, function: Callable[[], Any]) -> tuple[Any, Callable[[], float]]:
        started = self._now()
        result = function()
        elapsed_us = (self._now() - started) / 1000
        return result, lambda: elapsed_us

    def pinned_bytes(self) -> int:
        return 0


class _DeviceStopwatch:
    """Every stream waits for the start, and the stop waits for every stream."""

    def __init__(self, cache_bytes: int) -> None:
        self._flush = torch.empty(
            max(4 * cache_bytes, 256 << 20) // 4, dtype=torch.int32, device="cuda"
        ).zero_
        self._context = c_void_p()
        call("cuCtxGetCurrent", byref(self._context))
        self._start, self._stop, self._all = _event(0), _event(0), _event(_NO_TIMING)
        self._joins = cuda_driver.has("cuCtxRecordEvent")  # CUDA 12.5 and later
        self._set_aside = _set_aside_bytes()

    def prepare(self, cold: bool) -> None:
        torch.cuda.set_stream(torch.cuda.default_stream())
        if torch.cuda.get_device_capability() >= (8, 0):
            call("cuCtxResetPersistingL2Cache")

    def flush(self) -> None:
        self._flush()
        call("cuCtxSynchronize")

    def measure(self, function: Callable[[], Any]) -> tuple[Any, Callable[[], float]]:
        spin_gpu(_LEAD_CYCLES)
        self._flush()
        if self._joins:
            call("cuEventRecord", self._start, None)
            call("cuCtxWaitEvent", self._context, self._start)
            result = function()
            call("cuCtxRecordEvent", self._context, self._all)
            call("cuStreamWaitEvent", None, self._all, 0)
        else:
            call("cuCtxSynchronize")
            call("cuEventRecord", self._start, None)
            result = function()
            call("cuCtxSynchronize")
        call("cuEventRecord", self._stop, None)
        return result, self._read

    def _read(self) -> float:
        call("cuCtxSynchronize")
        milliseconds = c_float()
        call("cuEventElapsedTime", byref(milliseconds), self._start, self._stop)
        return max(milliseconds.value * 1000, 0.001)

    def pinned_bytes(self) -> int:
        size = _set_aside_bytes()
        return size if size != self._set_aside else 0


def _event(flags: int) -> c_void_p:
    event = c_void_p()
    call("cuEventCreate", byref(event), flags)
    return event


def _set_aside_bytes() -> int:
    size = c_size_t()
    if torch.cuda.get_device_capability() >= (8, 0):
        call("cuCtxGetLimit", byref(size), _PERSISTING_L2_LIMIT)
    return size.value
