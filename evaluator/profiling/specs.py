"""Facts read from the device itself, so that they are right on one that we have never seen."""

import contextlib
import ctypes
import re
from pathlib import Path

import pynvml
import torch

from kernelsweep.evaluator.profiling import nvml

Specs = dict[str, int | float | str]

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
_VECTOR_FLAGS = re.compile(r"sse4_2|avx.*|fma|f16c|amx_.*|asimd.*|sve.*|bf16|i8mm")


def device_specs(device: torch.device) -> Specs:
    return _gpu_specs(device.index or 0) if device.type == "cuda" else _cpu_specs()


def _gpu_specs(index: int) -> Specs:
    torch.cuda.init()
    driver, handle, value = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(handle), index)
    read = {
        name: value.value
        for name, attribute in _ATTRIBUTES.items()
        if driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, handle) == 0
    }
    specs: Specs = {**read, "cuda_version": str(torch.version.cuda)}
    # Two transfers for each cycle of the memory clock.
    if bandwidth := 2 * read.get("memory_clock_khz", 0) * read.get("memory_bus_bits", 0) / 8e6:
        specs["peak_bandwidth_gb_s"] = round(bandwidth)
    with contextlib.suppress(pynvml.NVMLError):
        specs["power_limit_w"] = pynvml.nvmlDeviceGetEnforcedPowerLimit(nvml.card()) // 1000
    return specs


def _cpu_specs() -> Specs:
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
