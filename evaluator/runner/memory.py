"""A runner's freed memory. It is poisoned, so that an unwritten output holds NaNs and no earlier answer."""

import contextlib
from collections.abc import Iterator, Sequence
from ctypes import CDLL, c_size_t, c_ubyte, c_uint64

import torch

from kernelsweep.evaluator.transfer.cuda_driver import call

_POISON = 0xFF  # NaN in every floating type, and -1 in every signed integer
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_PERTURB = -1, -4, -6
_PERTURB_WITH_POISON = 0x100  # not zero, so it is on; new blocks get the complement of its low byte


def poison(device: torch.device, sizes: Sequence[int]) -> None:
    """`sizes` are blocks that the next call will want: taking them now also keeps that out of its time."""
    blocks = []
    with contextlib.suppress(torch.OutOfMemoryError):
        for size in sizes:
            blocks.append(torch.empty(size, dtype=torch.uint8, device=device))
    if device.type == "cpu":
        for block in blocks:
            block.fill_(_POISON)
        return
    blocks.clear()
    for segment in torch.cuda.memory_snapshot():
        if segment["segment_pool_id"] != (0, 0):  # a CUDA graph's pool is in use even when it looks free
            continue
        for block in segment["blocks"]:
            if block["state"] == "inactive":
                call("cuMemsetD8_v2", c_uint64(block["address"]), c_ubyte(_POISON), c_size_t(block["size"]))
    call("cuCtxSynchronize")


@contextlib.contextmanager
def poisoning_allocations(device: torch.device) -> Iterator[None]:
    """Nobody can say which free block malloc will pick, so it fills each itself. That takes time."""
    with contextlib.ExitStack() as stack:
        if device.type == "cpu":
            _tune_malloc(_M_PERTURB, _PERTURB_WITH_POISON)
            stack.callback(_tune_malloc, _M_PERTURB, 0)
        yield


def keep_freed_host_memory() -> None:
    """As a GPU's allocator does: page faults would otherwise be most of a call's time."""
    _tune_malloc(_M_MMAP_MAX, 0)
    _tune_malloc(_M_TRIM_THRESHOLD, 2**31 - 1)


def release(device: torch.device) -> list[int]:
    """Hands cached blocks back to the card, and returns their sizes."""
    if device.type == "cpu":
        return []
    sizes = [part["total_size"] for part in torch.cuda.memory_snapshot() if not part["active_size"]]
    torch.cuda.empty_cache()
    return sizes


def _tune_malloc(option: int, value: int) -> None:
    if mallopt := getattr(CDLL(None), "mallopt", None):  # glibc's alone
        mallopt(option, value)
