"""The first visible NVIDIA GPU."""

import contextlib
import time
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_size_t, c_ubyte, c_uint64

import pynvml
import torch

from kernelsweep.evaluator.devices.buffer import DeviceBuffer, SharedBuffer
from kernelsweep.evaluator.devices.cuda_driver import call
from kernelsweep.evaluator.devices.device import POISON, Device, take_blocks
from kernelsweep.evaluator.devices.torch_internals import spin_gpu
from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.device import GPU, DeviceInfo, Specs

# An empty kernel returns within some 10 us. A busy card makes it wait for a time slice, of 1 ms or more.
_PROMPT_S = 3e-4
# Numbers of CUdevice_attribute, which the driver's ABI fixes.
_ATTRIBUTES = {
    "warp_size": 10,
    "max_threads_per_block": 1,
    "max_threads_per_multiprocessor": 39,
    "max_blocks_per_multiprocessor": 106,
    "registers_per_multiprocessor": 82,
    "shared_memory_per_block_bytes": 8,
    "shared_memory_per_block_opt_in_bytes": 97,
    "shared_memory_per_multiprocessor_bytes": 81,
    "constant_memory_bytes": 9,
    "max_clock_khz": 13,
    "memory_clock_khz": 36,
    "memory_bus_bits": 37,
    "supports_clusters": 120,
}


class Gpu(Device):
    kind = GPU
    spare_runners = 2  # a new one needs half a second for its context
    spare_compiling_runners = 1
    drift = 0.02
    piece_elements = 1 << 26
    clock_slack_us = 250.0
    usual_idle_us = 20.0
    ceiling_margin = 1.5
    work_of_a_launch = (1 << 20, 10**7)

    def open(self) -> None:
        if not torch.cuda.is_available():
            raise HarnessError(f"torch {torch.__version__} finds no GPU. `--backend cpp` needs none")
        torch.zeros(1, device=self.torch_device)  # creates the context that the driver's calls need
        torch.cuda.synchronize()

    def describe(self) -> DeviceInfo:
        card, driver = torch.cuda.get_device_properties(0), None
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            driver = pynvml.nvmlSystemGetDriverVersion()
        return DeviceInfo(
            type=self.kind.type,
            name=card.name,
            memory_bytes=card.total_memory,
            cache_bytes=card.L2_cache_size,
            processors=card.multi_processor_count,
            arch=f"{card.major}.{card.minor}",
            driver=driver,
            torch_version=str(torch.__version__),
            specs=_specs(),
        )

    def identity(self) -> str:
        return str(torch.cuda.get_device_properties(0).uuid)

    def synchronize(self) -> None:
        call("cuCtxSynchronize")

    def time_s(self, call: Callable[[], object]) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        call()  # keeps the card busy while the host queues the timed call
        start.record()
        call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    def watch_neighbours(self, own_processes: int) -> Callable[[], bool | None]:
        before = _count_processes()

        def shared() -> bool | None:
            counts = [count for count in (before, _count_processes()) if count]
            return max(counts) > own_processes if counts else None

        return shared

    def is_busy(self) -> bool:
        # The first launch may have to take the card over from an idle context, such as our runner's.
        for _ in range(2):
            started = time.perf_counter()
            spin_gpu(1)
            self.synchronize()
        return time.perf_counter() - started > _PROMPT_S

    def free_share(self) -> float:
        try:
            free, total = torch.cuda.mem_get_info()
        except RuntimeError:  # the context is lost, and its owner knows why
            return 0.0
        return free / total

    def open_buffer(self, size: int, fd: int | None) -> SharedBuffer:
        return DeviceBuffer(size, fd)

    def watch_peak(self) -> Callable[[], int]:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return lambda: max(torch.cuda.max_memory_allocated() - before, 0)

    def release(self) -> list[int]:
        sizes = [part["total_size"] for part in torch.cuda.memory_snapshot() if not part["active_size"]]
        torch.cuda.empty_cache()
        return sizes

    def poison(self, sizes: Sequence[int]) -> None:
        take_blocks(self, sizes)  # and lets them go, into torch's cache
        for segment in torch.cuda.memory_snapshot():
            if segment["segment_pool_id"] != (0, 0):  # a CUDA graph's pool is in use even when it looks free
                continue
            for block in segment["blocks"]:
                if block["state"] == "inactive":
                    address, size = c_uint64(block["address"]), c_size_t(block["size"])
                    call("cuMemsetD8_v2", address, c_ubyte(POISON), size)
        self.synchronize()


def nvml_card() -> object:
    """By its UUID, since NVML ignores CUDA_VISIBLE_DEVICES. Raises NVMLError."""
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")


def _count_processes() -> int:
    """0 if it cannot be told. Only counted, since in a container NVML's ids are another namespace's."""
    try:
        return len(pynvml.nvmlDeviceGetComputeRunningProcesses(nvml_card()))
    except pynvml.NVMLError:
        return 0


def _specs() -> Specs:
    """Read from the card itself, so that they are right on one that we have never seen."""
    handle, value, read = c_int(), c_int(), {}
    call("cuDeviceGet", byref(handle), 0)
    for name, attribute in _ATTRIBUTES.items():
        with contextlib.suppress(RuntimeError):  # an older driver does not know it
            call("cuDeviceGetAttribute", byref(value), attribute, handle)
            read[name] = value.value
    specs: Specs = {**read, "cuda_version": str(torch.version.cuda)}
    # Two transfers for each cycle of the memory clock.
    if bandwidth := 2 * read.get("memory_clock_khz", 0) * read.get("memory_bus_bits", 0) / 8e6:
        specs["peak_bandwidth_gb_s"] = round(bandwidth)
    with contextlib.suppress(pynvml.NVMLError):
        specs["power_limit_w"] = pynvml.nvmlDeviceGetEnforcedPowerLimit(nvml_card()) // 1000
    return specs
