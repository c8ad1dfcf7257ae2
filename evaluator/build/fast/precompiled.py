"""Keeps a precompiled header in the cache, and makes it again when it is damaged.

g++ passes over a header that it cannot use and reads the text instead, which takes many times as long and
shows nowhere. A checksum of a gigabyte is too slow for every build, so it is compared only when the file
system says that the file was touched, or when a compiler has crashed on it.
"""

import contextlib
import json
import logging
import os
import zlib
from collections.abc import Callable
from pathlib import Path

from kernelsweep.evaluator.build.pool import BuildContext

log = logging.getLogger(__name__)

_SEAL = "seal.json"
# What g++ reads to decide whether a header fits. Damage there raises no error, so each build checks it.
_START_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 22


def keep_header(
    context: BuildContext, key: str, name: str, make: Callable[[Path], None], verify: bool = False
) -> Path:
    """The folder that holds the file `name`, as `make` wrote it. `verify` forces the checksum."""
    cache, folder = context.cache, context.cache.path(key)
    if not verify and cache.touch(key) and _is_untouched(folder / name):
        return folder
    with context.locked(key), cache.scratch() as scratch:
        if not verify and _is_untouched(folder / name):
            return folder  # the process that held the lock has just made it
        if (checksum := _sealed(folder).get("checksum")) and checksum == _checksum(folder / name):
            _seal(folder / name, checksum, scratch)  # only its timestamps changed, as by a copy
            return folder
        if os.path.lexists(folder):
            log.warning("The precompiled header %s is damaged, and is being made again.", folder / name)
            with contextlib.suppress(FileNotFoundError):
                folder.rename(scratch / "damaged")
        made = scratch / "made" / name
        made.parent.mkdir()
        make(made)
        with made.open("rb") as file:
            os.fsync(file.fileno())
        _seal(made, _checksum(made), scratch)
        cache.adopt(key, made.parent)
    return folder


def _is_untouched(header: Path) -> bool:
    stamp = _stamp(header)
    return stamp is not None and stamp == _sealed(header.parent).get("stamp")


def _stamp(header: Path) -> list[int] | None:
    """Includes ctime, because a program can set a file's mtime back but not its ctime."""
    try:
        with header.open("rb") as file:
            facts = os.fstat(file.fileno())
            return [facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns, zlib.crc32(file.read(_START_BYTES))]
    except OSError:
        return None


def _checksum(header: Path) -> str | None:
    crc = 0
    try:
        with header.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                crc = zlib.crc32(chunk, crc)
            return f"{file.tell()}:{crc}"
    except OSError:
        return None


def _sealed(folder: Path) -> dict[str, object]:
    try:
        seal = json.loads((folder / _SEAL).read_bytes())
    except (OSError, ValueError):
        return {}
    return seal if isinstance(seal, dict) else {}


def _seal(header: Path, checksum: object, scratch: Path) -> None:
    (scratch / _SEAL).write_text(json.dumps({"checksum": checksum, "stamp": _stamp(header)}))
    (scratch / _SEAL).replace(header.with_name(_SEAL))
