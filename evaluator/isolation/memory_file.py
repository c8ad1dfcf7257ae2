"""Files that live in memory alone. conda's builds of Python lack `os.memfd_create` and the names of seals."""

import ctypes
import fcntl
import os

_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS, _NO_MORE_SEALS, _NO_SHRINKING, _NO_GROWING = 1033, 1, 2, 4

_libc = ctypes.CDLL(None, use_errno=True)


def memory_file(name: str, fixed_size: int | None = None) -> int:
    """Its descriptor. No process that gets one with a fixed size can change that."""
    sealing = 0 if fixed_size is None else _ALLOW_SEALING
    fd: int = _libc.memfd_create(name.encode(), _CLOSE_ON_EXEC | sealing)
    if fd < 0:
        raise OSError(code := ctypes.get_errno(), f"memfd_create: {os.strerror(code)}")
    if fixed_size is not None:
        os.ftruncate(fd, fixed_size)
        fcntl.fcntl(fd, _ADD_SEALS, _NO_SHRINKING | _NO_GROWING | _NO_MORE_SEALS)
    return fd
