"""Compares two tensors on a GPU in one kernel. torch's operators take dozens of passes over them."""

import contextlib
import functools
import math
from ctypes import addressof, c_float, c_int, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cuda.bindings import nvrtc

from kernelsweep.evaluator.build.cache import Cache, digest
from kernelsweep.evaluator.devices.cuda_driver import call, driver
from kernelsweep.evaluator.judge.rules import Bounds

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_SOURCE = Path(__file__).with_suffix(".cu").read_text()
_BLOCK, _MOST_BLOCKS = 256, 1024
_MAXIMA = 2  # the first fields of a Survey; the others are sums


class Survey(NamedTuple):
    max_abs: float
    max_rel: float
    sum_abs: float
    sum_squares: float
    expected_squares: float
    magnitude: float  # the sum of the finite expected values' sizes
    not_zero: float  # how many of those are not zero
    beyond_ours: float  # how many elements are out of tolerance
    beyond_kernelbench: float


def suits(wanted: torch.Tensor, got: torch.Tensor) -> bool:
    return (
        wanted.is_cuda and wanted.dtype in DTYPES and (wanted.dtype, wanted.shape) == (got.dtype, got.shape)
    )


def survey(wanted: torch.Tensor, got: torch.Tensor, tolerance: Bounds, atol: float) -> Survey:
    """Of one piece of each, with `atol` in place of the tolerance's."""
    wanted, got, count = wanted.contiguous(), got.contiguous(), wanted.numel()
    blocks = min(math.ceil(count / _BLOCK), _MOST_BLOCKS)
    out = torch.empty(len(Survey._fields), blocks * _BLOCK, dtype=torch.float64, device=wanted.device)
    cap = math.inf if tolerance.error_cap is None else tolerance.error_cap
    arguments = (
        *(c_void_p(tensor.data_ptr()) for tensor in (wanted, got, out)),
        c_int(count),
        *map(c_float, (atol, tolerance.rtol, cap, tolerance.kernelbench)),
    )
    pointers = (c_void_p * len(arguments))(*map(addressof, arguments))
    shape, stream = (blocks, 1, 1, _BLOCK, 1, 1), torch.cuda.current_stream().cuda_stream
    call(driver.cuLaunchKernel, _kernel(wanted.dtype), *shape, 0, stream, addressof(pointers), 0)
    return Survey(*torch.cat((out[:_MAXIMA].amax(1), out[_MAXIMA:].sum(1))).tolist())


def compile_survey(dtype: torch.dtype, capability: tuple[int, int]) -> bytes:
    def ask(name: str, *arguments: object) -> Any:
        code, *results = getattr(nvrtc, name)(*arguments)
        if code != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"the kernel that compares outputs does not compile: {code!r} in {name}")
        return results[0] if results else None

    major, minor = capability
    options = [f"-arch=sm_{major}{minor}", "--fmad=false", f"-DIS_{str(dtype).removeprefix('torch.')}"]
    program = ask("nvrtcCreateProgram", _SOURCE.encode(), b"survey.cu", 0, [], [])
    ask("nvrtcCompileProgram", program, len(options), [option.encode() for option in options])
    binary = bytearray(ask("nvrtcGetCUBINSize", program))
    ask("nvrtcGetCUBIN", program, binary)
    ask("nvrtcDestroyProgram", program)
    return bytes(binary)


@functools.cache
def _kernel(dtype: torch.dtype) -> Any:
    module = call(driver.cuModuleLoadData, _kept_binary(dtype, torch.cuda.get_device_capability()))
    return call(driver.cuModuleGetFunction, module, b"survey")


def _kept_binary(dtype: torch.dtype, capability: tuple[int, int]) -> bytes:
    """A cache that cannot be used only costs time."""
    key = digest("survey", _SOURCE, str(dtype), capability, torch.version.cuda)
    with contextlib.suppress(OSError):
        if binary := Cache("surveys").get(key):
            return binary
    binary = compile_survey(dtype, capability)
    with contextlib.suppress(OSError):
        Cache("surveys").put(key, binary)
    return binary


def precompile() -> None:
    """Fills the cache, for the confined judges that start from a copy of it."""
    for dtype in DTYPES:
        _kept_binary(dtype, torch.cuda.get_device_capability())
