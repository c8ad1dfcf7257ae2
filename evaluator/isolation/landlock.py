"""Landlock: the kernel's allow-list for files, which needs no privilege and cannot be undone."""

import os
import struct
from collections.abc import Iterable

from kernelsweep.evaluator.isolation import linux

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_TRUNCATE, _IOCTL, _CONNECT_UNIX = 1 << 14, 1 << 15, 1 << 16
_READ = _EXECUTE | _READ_FILE | _READ_DIR
_FOR_A_FILE = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL | _CONNECT_UNIX
# How many kinds of file access each version of Landlock knows.
_RIGHTS_SINCE = {1: 13, 2: 14, 3: 15, 5: 16, 9: 17}
_SCOPES_SINCE, _ABSTRACT_SOCKETS, _SIGNALS = 6, 1, 2


def version() -> int:
    """Zero where the kernel has no Landlock."""
    try:
        return linux.call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0


def restrict(
    readable: Iterable[str], writable: Iterable[str], listable: Iterable[str] = (), may_signal: bool = False
) -> None:
    """Unless it `may_signal`, a process can signal only those that it starts from now on."""
    known = version()
    everything = (1 << max(count for since, count in _RIGHTS_SINCE.items() if since <= known)) - 1
    scopes = _ABSTRACT_SOCKETS | (0 if may_signal else _SIGNALS) if known >= _SCOPES_SINCE else 0
    attributes = struct.pack("3Q", everything, 0, scopes)
    ruleset = linux.call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    for paths, rights in ((readable, _READ), (writable, everything), (listable, _READ_DIR)):
        for path in paths:
            _allow(ruleset, path, rights if os.path.isdir(path) else rights & _FOR_A_FILE)
    linux.call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _allow(ruleset: int, path: str, rights: int) -> None:
    fd = os.open(path, os.O_PATH)
    try:
        linux.call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, fd), 0)
    finally:
        os.close(fd)
