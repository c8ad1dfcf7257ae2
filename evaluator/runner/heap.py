"""Gives torch's allocator its blocks from an arena on a GPU, where the judge can read them."""

import ctypes

import torch

from kernelsweep.evaluator.devices.torch_internals import custom_allocator
from kernelsweep.evaluator.transfer.arena import Arena

_SIGNATURE = (ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)  # the size, the device and the stream


class Heap:
    """torch asks only for whole segments of 2 MB or more, and divides them up itself."""

    def __init__(self) -> None:
        self._start = self._end = 0
        self._segments: dict[int, int] = {}  # each one's address and size
        self._callbacks = (
            ctypes.CFUNCTYPE(ctypes.c_void_p, *_SIGNATURE)(self._allocate),
            ctypes.CFUNCTYPE(None, ctypes.c_void_p, *_SIGNATURE)(self._free),
        )
        self._allocator = custom_allocator(
            *(ctypes.cast(f, ctypes.c_void_p).value or 0 for f in self._callbacks)
        )

    def new_pool(self, arena: Arena) -> torch.cuda.MemPool:
        self._start, self._end = arena.address + arena.heap_start, arena.address + arena.buffer.size
        return torch.cuda.MemPool(self._allocator)

    def is_in_use(self, arena: Arena) -> bool:
        """A model can keep a tensor of an earlier batch, and then its arena must stay mapped."""
        return any(0 <= address - arena.address < arena.buffer.size for address in self._segments)

    def _allocate(self, size: int, *_: object) -> int | None:
        address = self._start
        for taken in sorted(each for each in self._segments if self._start <= each < self._end):
            if address + size <= taken:
                break
            address = taken + self._segments[taken]
        if address + size > self._end:
            return None
        self._segments[address] = size
        return address

    def _free(self, address: int, *_: object) -> None:
        del self._segments[address]
