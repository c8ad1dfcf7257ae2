"""A system-call filter: no network where there is no network namespace, and no kernel keyring."""

import ctypes
import errno
import os
import socket
import struct
from typing import NamedTuple

from kernelsweep.evaluator.isolation import linux


class _Numbers(NamedTuple):
    architecture: int
    seccomp: int
    socket: int
    connect: int
    keyring: tuple[int, ...]


_MACHINES = {
    "x86_64": _Numbers(0xC000003E, 317, 41, 42, (248, 249, 250)),
    "aarch64": _Numbers(0xC00000B7, 277, 198, 203, (217, 218, 219)),
}
_IO_URING_SETUP = 425  # io_uring could open a socket unseen
_OTHER_ABI = 0x40000000
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _REFUSE = (_RETURN, 0, 0, 0x7FFF0000), (_RETURN, 0, 0, 0x50000 | errno.EPERM)
_SET_FILTER = 1
# Without this flag older kernels turn on a mitigation that slows the process, and so its timings.
_KEEP_SPECULATION = 4


def restrict(network: bool, connect: bool) -> bool:
    """Leaves allowed what is passed as true. Returns whether the filter is in place."""
    numbers = _MACHINES.get(os.uname().machine)
    if numbers is None:
        return False
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, numbers.architecture), _REFUSE]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _OTHER_ABI), _REFUSE]
    for number in (*numbers.keyring, _IO_URING_SETUP, *(() if connect else (numbers.connect,))):
        program += [(_IF_EQUAL, 0, 1, number), _REFUSE]
    if not network:  # CUDA needs Unix sockets of its own
        program += [(_IF_EQUAL, 0, 3, numbers.socket), (_LOAD, 0, 0, _FIRST_ARGUMENT)]
        program += [(_IF_EQUAL, 1, 0, socket.AF_UNIX), _REFUSE]
    program.append(_ALLOW)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    for flags in (_KEEP_SPECULATION, 0):
        try:
            linux.call("syscall", numbers.seccomp, _SET_FILTER, flags, header)
        except OSError:
            continue
        return True
    return False
