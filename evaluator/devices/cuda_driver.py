"""The few CUDA driver calls that torch does not offer."""

import ctypes
import functools

import torch

_OUT_OF_MEMORY = 2


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def has(name: str) -> bool:
    return hasattr(_library(), name)


def call(name: str, *arguments: object) -> None:
    code = getattr(_library(), name)(*arguments)
    if code == 0:
        return
    text = ctypes.c_char_p()
    _library().cuGetErrorString(code, ctypes.byref(text))
    kind = torch.OutOfMemoryError if code == _OUT_OF_MEMORY else RuntimeError
    raise kind(f"CUDA error: {(text.value or b'unknown').decode()} (in {name})")
