"""One writer for each run directory. The kernel frees the lock when its holder dies, however it dies."""

import errno
import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kernelsweep.sweep.errors import UsageError

LOCK_FILE = "lock"
_PATIENCE_S = 1.0  # `status` holds it for an instant, to see whether anyone else does


class Busy(UsageError):
    """Another process is writing this run directory."""


class ReadOnly(UsageError):
    """This user may only read the run directory."""


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    try:
        file = open(folder / LOCK_FILE, "a+b", buffering=0)  # noqa: SIM115
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        raise ReadOnly(
            f"{folder} is read-only, and this command writes to it; copy it to a folder of your own first"
        ) from None
    with file:
        deadline = time.monotonic() + _PATIENCE_S
        while not _try_lock(file.fileno(), fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise Busy(f"{folder} is in use by {holder(folder) or 'another process'}")
            time.sleep(0.05)
        file.truncate(0)
        file.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
        yield


def holder(folder: Path) -> str | None:
    """Who is writing the directory right now, if anyone. Writes nothing."""
    try:
        with open(folder / LOCK_FILE, "rb") as file:
            if _try_lock(file.fileno(), fcntl.LOCK_SH):
                return None
            return file.read().decode(errors="replace") or "another process"
    except FileNotFoundError:
        return None


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
