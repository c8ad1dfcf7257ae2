"""Memory that two processes map, passed as a file descriptor.

Each buffer is an allocation of its own, so sharing it exposes nothing else that the judge holds. On a GPU
it comes from CUDA's virtual memory calls: unlike IPC handles, their descriptors cross namespaces.
"""

import contextlib
import ctypes
import mmap
import os
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from types import SimpleNamespace
from typing import Protocol

import torch

from kernelsweep.evaluator.devices.cuda_driver import call
from kernelsweep.evaluator.isolation.memory_file import memory_file

_PINNED = _ON_DEVICE = _POSIX_DESCRIPTOR = 1
_READ_WRITE = 3


class SharedBuffer(Protocol):
    fd: int
    size: int

    def bytes_at(self, offset: int, count: int) -> torch.Tensor: ...

    def close(self) -> None: ...


class HostBuffer:
    def __init__(self, size: int, fd: int | None) -> None:
        if fd is None:
            fd = memory_file("kernelsweep", fixed_size=size)  # a runner that shrank it would fault the judge
        self.fd, self.size = fd, size
        self._map = mmap.mmap(fd, size)

    def bytes_at(self, offset: int, count: int) -> torch.Tensor:
        return torch.frombuffer(self._map, dtype=torch.uint8, offset=offset, count=count)

    def close(self) -> None:
        os.close(self.fd)
        del self._map  # unmapped once the last tensor on it is gone


class _Allocation(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location_type", c_int),
        ("location_id", c_int),
        ("win32", c_void_p),
        ("flags", c_uint64),
    )


class DeviceBuffer:
    def __init__(self, size: int, fd: int | None) -> None:
        handle, address, length, none = c_uint64(), c_uint64(), c_size_t(size), c_uint64(0)
        index = torch.cuda.current_device()
        if fd is None:
            allocation, exported = _Allocation(_PINNED, _POSIX_DESCRIPTOR, _ON_DEVICE, index), c_int()
            call("cuMemCreate", byref(handle), length, byref(allocation), none)
            call("cuMemExportToShareableHandle", byref(exported), handle, _POSIX_DESCRIPTOR, none)
            fd = exported.value
        else:
            call("cuMemImportFromShareableHandle", byref(handle), c_void_p(fd), _POSIX_DESCRIPTOR)
        call("cuMemAddressReserve", byref(address), length, none, none, none)
        call("cuMemMap", address, length, none, handle, none)
        call("cuMemSetAccess", address, length, (c_int * 3)(_ON_DEVICE, index, _READ_WRITE), c_size_t(1))
        call("cuMemRelease", handle)
        self.fd, self.size, self._address = fd, size, address

    def bytes_at(self, offset: int, count: int) -> torch.Tensor:
        data = (self._address.value + offset, False)
        interface = {"shape": (count,), "typestr": "|u1", "data": data, "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")

    def close(self) -> None:
        os.close(self.fd)
        with contextlib.suppress(RuntimeError):  # the context is lost, and its owner knows why
            call("cuCtxSynchronize")
            call("cuMemUnmap", self._address, c_size_t(self.size))
            call("cuMemAddressFree", self._address, c_size_t(self.size))
