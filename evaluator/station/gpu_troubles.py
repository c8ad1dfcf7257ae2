"""What about a machine's driver and cards would stop a judge or spoil its timings. Imports no torch."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import pynvml

from kernelsweep.evaluator.build.toolchain import torch_cuda_major

_FIRST_DRIVER = {11: 450, 12: 525, 13: 580}  # for each major version of CUDA


def gpu_troubles() -> list[str]:
    """Each with its remedy. There are none on a machine that has no NVIDIA driver."""
    try:
        pynvml.nvmlInit()
        return [*_driver_troubles(), *_mode_troubles()]
    except pynvml.NVMLError as error:
        absent = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        return [] if error.value in absent else [f"The NVIDIA driver does not answer: {error}."]


def _driver_troubles() -> Iterator[str]:
    offered, needed = pynvml.nvmlSystemGetCudaDriverVersion() // 1000, torch_cuda_major()
    if needed and offered < needed:
        newer = f"driver {_FIRST_DRIVER[needed]} or later" if needed in _FIRST_DRIVER else "a newer driver"
        yield (
            f"Driver {pynvml.nvmlSystemGetDriverVersion()} runs CUDA {offered}, and torch was built for CUDA "
            f"{needed}. Install {newer}, or a torch built for CUDA {offered}."
        )
    if Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control").exists():
        yield "MPS is running: other programs' kernels overlap ours unseen, and one crash ends all. Stop it."


def _mode_troubles() -> Iterator[str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    for number in range(pynvml.nvmlDeviceGetCount()):
        card = pynvml.nvmlDeviceGetHandleByIndex(number)
        if (
            visible is not None
            and visible.replace(",", "").isdigit()
            and str(number) not in visible.split(",")
        ):
            continue
        with contextlib.suppress(pynvml.NVMLError):
            if pynvml.nvmlDeviceGetComputeMode(card) != pynvml.NVML_COMPUTEMODE_DEFAULT:
                yield (
                    f"GPU {number} is not in the default compute mode, and the judge and a submission each "
                    "need a context on it. Ask its administrator for the default mode."
                )
        with contextlib.suppress(pynvml.NVMLError):  # most cards have no such mode
            if pynvml.nvmlDeviceGetMigMode(card)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
                yield (
                    f"GPU {number} is split by MIG, where times are a slice's, and neighbours and energy "
                    "cannot be seen. Use a whole card."
                )
