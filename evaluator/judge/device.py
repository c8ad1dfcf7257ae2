"""What the device is, and whether another program is using it."""

import contextlib
import os
import platform
import re
from pathlib import Path

import psutil
import pynvml
import torch

from kernelsweep.evaluator.host import host_memory
from kernelsweep.evaluator.profiling import nvml
from kernelsweep.evaluator.profiling.specs import device_specs
from kernelsweep.evaluator.records.device import DeviceInfo

_CROWDED = 0.9  # of all cores' time


def describe_device(device: torch.device) -> DeviceInfo:
    specs = device_specs(device)
    if device.type == "cpu":
        named = re.search(r"^model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        caches = [int(size) for name, size in specs.items() if name.endswith("_cache_bytes")]
        return DeviceInfo(
            type="cpu",
            name=named[1] if named else platform.machine(),
            memory_bytes=host_memory().total,
            cache_bytes=max(caches, default=32 << 20),
            processors=len(os.sched_getaffinity(0)),
            torch_version=str(torch.__version__),
            specs=specs,
        )
    card, driver = torch.cuda.get_device_properties(0), None
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        driver = pynvml.nvmlSystemGetDriverVersion()
    return DeviceInfo(
        type="cuda",
        name=card.name,
        memory_bytes=card.total_memory,
        cache_bytes=card.L2_cache_size,
        processors=card.multi_processor_count,
        arch=f"{card.major}.{card.minor}",
        driver=driver,
        torch_version=str(torch.__version__),
        specs=specs,
    )


class Neighbours:
    """Watches from its creation until `seen` is called."""

    def __init__(self, device: torch.device, own_processes: int) -> None:
        self._on_gpu = device.type == "cuda"
        self._own = own_processes
        self._before = self._others() if self._on_gpu else None
        self._times = psutil.cpu_times()

    def seen(self) -> bool | None:
        """None when it cannot be told."""
        if self._on_gpu:
            counts = [count for count in (self._before, self._others()) if count is not None]
            return max(counts) > 0 if counts else None
        now = psutil.cpu_times()
        total = sum(now) - sum(self._times)
        if total <= 0 or (psutil.cpu_count() or 1) == 1:
            return None
        return 1 - (now.idle - self._times.idle) / total > _CROWDED

    def _others(self) -> int | None:
        # Counted, because NVML's process ids belong to another namespace in a container.
        try:
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(nvml.card())
        except pynvml.NVMLError:
            return None
        return len(processes) - self._own if processes else None
