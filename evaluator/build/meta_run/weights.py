"""Keeps the large random draws of a model's constructor, so that its weights are drawn once and then read.

A draw is named by its function, its arguments and the generator's state, and leaves the generator as the real
one would. So every constructor sees exactly the values that it would have drawn, in whatever order it asks.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch.nn import init
from torch.overrides import TorchFunctionMode

from kernelsweep.evaluator.build.cache import Cache, digest, weights_cache

MIN_CACHED_BYTES = 4 << 20
_PIECE_BYTES = 16 << 20
_READERS = 8  # most of a read is the kernel's zeroing of new pages
_FILLS = (torch.Tensor.uniform_, torch.Tensor.normal_, init.uniform_, init.normal_, init.kaiming_uniform_)
_FACTORIES = {torch.rand: torch.Tensor.uniform_, torch.randn: torch.Tensor.normal_}
_PLAIN = (int, float, str, type(None))


class CachedWeights(TorchFunctionMode):
    """Reads draws from `folder`, and adds new ones to `cache`. A submission's process gets no `cache`."""

    def __init__(self, folder: Path, cache: Cache | None = None) -> None:
        super().__init__()
        self._folder, self._cache = folder, cache

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FILLS:
            options = dict(kwargs)
            tensor, *rest = (options.pop("tensor"), *args) if "tensor" in options else args
            if _is_worth_keeping(tensor) and all(isinstance(v, _PLAIN) for v in (*rest, *options.values())):
                self._fill(tensor, [func.__qualname__, rest, options], lambda: func(*args, **kwargs))
                return tensor
        elif func in _FACTORIES and kwargs.keys() <= {"size", "dtype", "device", "requires_grad"}:
            made = torch.empty(*args, **kwargs)
            if _is_worth_keeping(made):
                self._fill(made, [func.__name__], lambda: _FACTORIES[func](made.detach()))
                return made
        return func(*args, **kwargs)

    def _fill(self, tensor: torch.Tensor, call: list[object], draw: Callable[[], object]) -> None:
        state = torch.get_rng_state()
        before = hashlib.sha256(state.numpy().data).hexdigest()
        maker = (str(torch.__version__), torch.backends.cpu.get_cpu_capability())
        key = digest(call, tensor.shape, str(tensor.dtype), before, maker)
        data = tensor.detach().view(-1).view(torch.uint8).numpy().data
        if _read(self._folder / key, data, state.numpy().data):
            torch.set_rng_state(state)
            return
        draw()
        if self._cache:
            with contextlib.suppress(OSError), self._cache.scratch() as scratch:  # a failure only costs time
                with (scratch / key).open("wb") as file:
                    file.writelines((data, torch.get_rng_state().numpy().data))
                    file.flush()
                    os.fsync(file.fileno())  # it has no checksum, so it must be whole on disk
                self._cache.adopt(key, scratch / key)


def caching_weights() -> CachedWeights:
    cache = weights_cache()
    return CachedWeights(cache.path(""), cache)


def _is_worth_keeping(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return (
        plain
        and tensor.is_cpu
        and tensor.is_floating_point()
        and tensor.is_contiguous()
        and tensor.nbytes >= MIN_CACHED_BYTES
    )


def _read(path: Path, data: memoryview, state: memoryview) -> bool:
    try:
        with path.open("rb") as file, ThreadPoolExecutor(_READERS) as pool:
            pieces = {at: data[at : at + _PIECE_BYTES] for at in range(0, len(data), _PIECE_BYTES)}
            pieces[len(data)] = state
            counts = pool.map(lambda at: os.preadv(file.fileno(), [pieces[at]], at), pieces)
            whole = sum(counts) == len(data) + len(state)
    except OSError:
        return False
    with contextlib.suppress(OSError):  # a runner may only read
        path.touch()
    return whole
