"""The few CUDA driver calls that torch does not offer."""

from collections.abc import Callable
from typing import Any

import torch
from cuda.bindings import driver

__all__ = ["call", "driver", "set_flag", "wait_for_flag"]


def call(function: Callable[..., Any], *arguments: object) -> Any:
    """Returns the function's first result after its status, and raises as torch would for that status."""
    status, *results = function(*arguments)
    if status == driver.CUresult.CUDA_SUCCESS:
        return results[0] if results else None
    text = driver.cuGetErrorString(status)[1] or b"unknown"
    kind = torch.OutOfMemoryError if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY else RuntimeError
    raise kind(f"CUDA error: {text.decode()} (in {function.__name__})")


def wait_for_flag(address: int, value: int) -> None:
    """Holds the default stream until the word at this address has the value. It takes no multiprocessor."""
    call(
        driver.cuStreamWaitValue32, 0, address, value, driver.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_EQ
    )


def set_flag(address: int, value: int, stream: int = 0) -> None:
    call(driver.cuStreamWriteValue32, stream, address, value, 0)
