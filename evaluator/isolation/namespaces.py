"""A private network, process table and file tree. What is not allowed is simply not there."""

import contextlib
import fcntl
import os
import socket
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

from kernelsweep.evaluator.isolation import linux

MAX_THREADS = 4096

_NEW_MOUNTS, _NEW_IPC, _NEW_USER, _NEW_PIDS, _NEW_NET = 0x20000, 0x8000000, 0x10000000, 0x20000000, 0x40000000
_READ_ONLY, _NO_SUID, _NO_DEVICES, _NO_EXEC, _REMOUNT = 1, 2, 4, 8, 32
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_DETACH = 2
_SYS_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE = 442, -100, 0x8000
_SET_INTERFACE_FLAGS, _INTERFACE_UP = 0x8914, 1
# Root may write the kernel's settings even with no capability.
_KERNEL_SETTINGS = ("sys", "sysrq-trigger", "irq", "bus", "fs", "driver", "acpi", "scsi")
_STAGE = "/dev/shm"  # any folder that always exists: the new tree is put together on top of it
_OLD = "/.old"
PRIVATE_FOLDERS = ("/tmp", "/dev/shm")


def enter() -> None:
    """The caller's next child becomes process 1 of a new process table."""
    shared = _NEW_PIDS | _NEW_NET | _NEW_IPC
    try:
        # Inside a user namespace root could no longer reach a Python that another user installed.
        linux.call("unshare", shared)
    except PermissionError:
        user, group = os.geteuid(), os.getegid()
        linux.call("unshare", shared | _NEW_USER)
        linux.write("/proc/self/setgroups", "deny")
        linux.write("/proc/self/uid_map", f"{user} {user} 1")
        linux.write("/proc/self/gid_map", f"{group} {group} 1")
    with contextlib.suppress(OSError), socket.socket() as sock:
        fcntl.ioctl(sock, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _INTERFACE_UP))


def replace_root(readable: Iterable[str], writable: Iterable[str], memory_bytes: int) -> None:
    """Leaves only these paths visible. Call it in a child of the process that called `enter`."""
    readable, writable = list(readable), list(writable)
    links = dict(link for path in (*readable, *writable) for link in _links_on(path))
    binds = _outermost(readable, writable)
    linux.call("unshare", _NEW_MOUNTS)
    _mount(None, "/", None, _RECURSIVE | _PRIVATE)
    _pivot_to_empty_root()
    _mount_proc()
    for folder in PRIVATE_FOLDERS:
        os.makedirs(folder)
        _mount("tmpfs", folder, "tmpfs", _NO_SUID | _NO_DEVICES, f"size={memory_bytes}")
    for path, may_write in binds:
        _bind(_OLD + path, path, may_write)
    links["/dev/fd"] = "/proc/self/fd"
    links |= {f"/dev/{name}": f"fd/{fd}" for fd, name in enumerate(("stdin", "stdout", "stderr"))}
    for link, target in links.items():
        if not os.path.lexists(link):
            os.makedirs(os.path.dirname(link), exist_ok=True)
            os.symlink(target, link)
    linux.call("umount2", _OLD.encode(), _DETACH)
    os.rmdir(_OLD)
    _mount(None, "/", None, _REMOUNT | _BIND | _READ_ONLY)


def _pivot_to_empty_root() -> None:
    _mount("tmpfs", _STAGE, "tmpfs", 0, "mode=755")
    os.mkdir(_STAGE + _OLD)
    linux.call("pivot_root", _STAGE.encode(), (_STAGE + _OLD).encode())
    os.chdir("/")


def _mount_proc() -> None:
    os.mkdir("/proc")
    _mount("proc", "/proc", "proc", _NO_SUID | _NO_DEVICES | _NO_EXEC)
    # A hard stop for a fork bomb. Before 6.14 this setting was the whole machine's.
    if linux.kernel_version() >= (6, 14):
        with contextlib.suppress(OSError):
            linux.write("/proc/sys/kernel/pid_max", str(2 * MAX_THREADS))
    for path in (f"/proc/{name}" for name in _KERNEL_SETTINGS):
        if os.path.exists(path):
            _bind(path, path, may_write=False)


def _links_on(path: str) -> Iterator[tuple[str, str]]:
    """Each symbolic link that is followed on the way to a path, and what it says."""
    for step in (*reversed(Path(path).parents), Path(path)):
        if step.is_symlink():
            folder, target = os.path.realpath(step.parent), os.readlink(step)
            yield os.path.join(folder, step.name), target
            yield from _links_on(os.path.join(folder, target))


def _outermost(readable: list[str], writable: list[str]) -> list[tuple[str, bool]]:
    """Real paths, parents first, without those that a parent already allows."""
    wanted = {os.path.realpath(path): False for path in readable}
    wanted |= {os.path.realpath(path): True for path in writable}
    kept: list[tuple[str, bool]] = []
    for path, may_write in sorted(wanted.items()):
        if not any(path.startswith(parent + "/") and allows >= may_write for parent, allows in kept):
            kept.append((path, may_write))
    return kept


def _bind(source: str, target: str, may_write: bool) -> None:
    if os.path.isdir(source):
        os.makedirs(target, exist_ok=True)
    elif not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.close(os.open(target, os.O_CREAT))
    _mount(source, target, None, _BIND | _RECURSIVE)
    if not may_write:
        _make_read_only(target)


def _make_read_only(target: str) -> None:
    attributes = struct.pack("4Q", _READ_ONLY, 0, 0, 0)
    try:
        path = os.fsencode(target)
        linux.call("syscall", _SYS_MOUNT_SETATTR, _AT_FDCWD, path, _AT_RECURSIVE, attributes, len(attributes))
    except OSError:  # before Linux 5.12
        locked = os.statvfs(target).f_flag & (_NO_SUID | _NO_DEVICES | _NO_EXEC)
        _mount(None, target, None, _REMOUNT | _BIND | _READ_ONLY | locked)


def _mount(source: str | None, target: str, kind: str | None, flags: int, options: str | None = None) -> None:
    names = [None if name is None else os.fsencode(name) for name in (source, target, kind, options)]
    try:
        linux.call("mount", *names[:3], flags, names[3])
    except OSError as error:
        raise OSError(error.errno, error.strerror, target) from None
