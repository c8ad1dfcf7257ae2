"""Has the JIT compilers compile for a card that is not there, and launch nothing."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver, CudaLauncher, CudaUtils
from triton.runtime import Autotuner, JITFunction, driver

from kernelsweep.evaluator.backends.hooks import after_import
from kernelsweep.evaluator.records.device import DeviceInfo


@contextlib.contextmanager
def compiling_only(device: DeviceInfo, threads: int) -> Iterator[None]:
    """Triton's kernels are compiled side by side, and are all in its cache when the block ends."""
    run = JITFunction.run
    kernels: dict[int, Any] = {}

    def compile_only(function: Any, *args: Any, **kwargs: Any) -> Any:
        kernel = run(function, *args, **kwargs | {"warmup": True})
        return kernels.setdefault(id(kernel), kernel)

    driver.set_active(_AbsentDriver(device))
    JITFunction.run, Autotuner.run = compile_only, _compile_each_config
    after_import(
        "tilelang.jit.kernel", lambda module: setattr(module.JITKernel, "__call__", _tilelang_outputs)
    )
    # Triton's host code needs the driver's library. On a node that lacks it, those tasks fail harmlessly.
    with ThreadPoolExecutor(threads + 1) as pool:
        pool.submit(CudaUtils)
        with triton.AsyncCompileMode(pool, ignore_errors=True):
            yield
        for kernel in kernels.values():
            pool.submit(_build_launcher, kernel)


def _build_launcher(kernel: Any) -> None:
    compiled = kernel.result() if isinstance(kernel, triton.FutureKernel) else kernel
    CudaLauncher(compiled.src, compiled.metadata)


class _AbsentDriver(CudaDriver):
    def __init__(self, device: DeviceInfo) -> None:
        major, minor = map(int, (device.arch or "").split("."))
        properties = {
            "multiprocessor_count": device.processors,
            "max_shared_mem": device.specs.get("shared_memory_per_block_opt_in_bytes"),
            "max_num_regs": device.specs.get("registers_per_multiprocessor"),
            "warpSize": device.specs.get("warp_size"),
        }
        self.utils = SimpleNamespace(get_device_properties=lambda index: properties)
        self.get_device_capability = lambda index: (major, minor)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda index: 0


def _compile_each_config(tuner: Any, *args: Any, **kwargs: Any) -> None:
    """Replaces `Autotuner.run`. It times nothing, so the card still chooses the configuration."""
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    for config in tuner.prune_configs(kwargs):
        if config.pre_hook:
            config.pre_hook(tuner.nargs | kwargs | config.all_kwargs())
        tuner.fn.run(*args, **kwargs, **config.all_kwargs())
        tuner.best_config = config


def _tilelang_outputs(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """What a launch would return, so that the code after it gets to its own kernels."""
    made = [kernel.params[at] for at in kernel.out_idx or ()]
    outputs = [
        torch.empty([int(size) for size in each.shape], dtype=each.torch_dtype(), device="meta")
        for each in made
    ]
    return outputs[0] if len(outputs) == 1 else outputs
