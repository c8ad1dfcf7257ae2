"""The card that torch uses, as NVML knows it."""

import pynvml
import torch


def card() -> object:
    """By its UUID, since NVML ignores CUDA_VISIBLE_DEVICES. Raises NVMLError."""
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
