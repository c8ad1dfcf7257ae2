"""Keeps Triton's compiled kernels between runners of the same source.

A runner can write anything into its cache, so what it leaves is only ever given back to its own source.
"""

import contextlib
import io
import os
import zipfile
from pathlib import Path

from kernelsweep.evaluator.build.cache import Cache, digest
from kernelsweep.evaluator.build.workshop import read_output

_MAX_BYTES = 128 << 20
_MAX_FILES = 5000
# Triton's index files name their siblings by absolute path, and each runner has another folder.
_INDEX_PREFIX = "__grp__"
_ANYWHERE = b"<TRITON_CACHE_DIR>"


def seed_triton_cache(source: str, folder: Path) -> None:
    """Call this before the runner starts. Triton's own keys tell GPUs and versions apart."""
    folder.mkdir(parents=True, exist_ok=True)
    if (packed := Cache().get(digest("triton", source))) is None:
        return
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        for name in archive.namelist():
            path, data = folder / name, archive.read(name)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(data.replace(_ANYWHERE, bytes(folder)) if _is_index(path) else data)


def keep_triton_cache(source: str, folder: Path) -> None:
    """Call this once the runner is gone. A cache that cannot be kept only costs time."""
    packed, room = io.BytesIO(), _MAX_BYTES
    with contextlib.suppress(OSError, UnicodeError):
        files = _files(folder)
        if not 0 < len(files) <= _MAX_FILES:
            return
        with zipfile.ZipFile(packed, "w") as archive:
            for path in files:
                data = read_output(path) or b""
                if (room := room - len(data)) < 0:
                    return
                data = data.replace(bytes(folder), _ANYWHERE) if _is_index(path) else data
                archive.writestr(str(path.relative_to(folder)), data)
        Cache().put(digest("triton", source), packed.getvalue())


def _files(folder: Path) -> list[Path]:
    if folder.is_symlink():
        return []
    kernels = [entry for entry in os.scandir(folder) if entry.is_dir(follow_symlinks=False)]
    return [
        Path(file) for kernel in kernels for file in os.scandir(kernel) if file.is_file(follow_symlinks=False)
    ]


def _is_index(path: Path) -> bool:
    return path.name.startswith(_INDEX_PREFIX)
