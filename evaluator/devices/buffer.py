"""Memory that two processes map, passed as a file descriptor.

Each buffer is an allocation of its own, so sharing it exposes nothing else that the judge holds. On a GPU
it comes from CUDA's virtual memory calls: unlike IPC handles, their descriptors cross namespaces.
"""

import contextlib
import mmap
import os
from types import SimpleNamespace
from typing import Protocol

import torch

from kernelsweep.evaluator.devices.cuda_driver import call, driver
from kernelsweep.evaluator.isolation.memory_file import memory_file

_AS_DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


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


class DeviceBuffer:
    def __init__(self, size: int, fd: int | None) -> None:
        allocation, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        for each in (allocation, access):
            each.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            each.location.id = torch.cuda.current_device()
        if fd is None:
            allocation.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
            allocation.requestedHandleTypes = _AS_DESCRIPTOR
            handle = call(driver.cuMemCreate, size, allocation, 0)
            fd = int(call(driver.cuMemExportToShareableHandle, handle, _AS_DESCRIPTOR, 0))
        else:
            handle = call(driver.cuMemImportFromShareableHandle, fd, _AS_DESCRIPTOR)
        address = int(call(driver.cuMemAddressReserve, size, 0, 0, 0))
        call(driver.cuMemMap, address, size, 0, handle, 0)
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        call(driver.cuMemSetAccess, address, size, [access], 1)
        call(driver.cuMemRelease, handle)
        self.fd, self.size, self._address = fd, size, address

    def bytes_at(self, offset: int, count: int) -> torch.Tensor:
        data = (self._address + offset, False)
        interface = {"shape": (count,), "typestr": "|u1", "data": data, "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")

    def close(self) -> None:
        os.close(self.fd)
        with contextlib.suppress(RuntimeError):  # the context is lost, and its owner knows why
            call(driver.cuCtxSynchronize)
            call(driver.cuMemUnmap, self._address, self.size)
            call(driver.cuMemAddressFree, self._address, self.size)
