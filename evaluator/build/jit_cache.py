"""Keeps what a JIT compiler, such as Triton's, has compiled, between processes of the same source.

A runner can write anything into its cache, so what it leaves is only ever given back to the same
submission on the same problem, whose code runs in that process too.
"""

import contextlib
import io
import itertools
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path

from kernelsweep.evaluator.build.cache import Cache, digest
from kernelsweep.evaluator.build.pool import read_output
from kernelsweep.evaluator.records.build import BuildOrder
from kernelsweep.evaluator.records.job import Job

_MAX_BYTES = 128 << 20
_MAX_FILES = 5000
# Triton's index files name their siblings by absolute path, and each runner has another folder.
_INDEX_PREFIX = "__grp__"
_ANYWHERE = b"<TRITON_CACHE_DIR>"


def jit_folder(scratch: Path) -> Path:
    return scratch / "jit"


def seed_jit_cache(job: Job | BuildOrder, scratch: Path) -> None:
    """Before the submission is loaded. The compilers' own keys tell GPUs and versions apart."""
    folder = jit_folder(scratch)
    folder.mkdir(parents=True, exist_ok=True)
    if (packed := Cache().get(_key(job))) is None:
        return
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        for name in archive.namelist():
            path, data = folder / name, archive.read(name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data.replace(_ANYWHERE, bytes(folder)) if _is_index(path) else data)


def keep_jit_cache(job: Job | BuildOrder, scratch: Path) -> None:
    """Once its process is gone. A cache that cannot be kept only costs time."""
    folder, packed, room = jit_folder(scratch), io.BytesIO(), _MAX_BYTES
    with contextlib.suppress(OSError, UnicodeError, RecursionError):
        files = [] if folder.is_symlink() else list(itertools.islice(_files(folder), _MAX_FILES + 1))
        if not 0 < len(files) <= _MAX_FILES:
            return
        with zipfile.ZipFile(packed, "w") as archive:
            for path in files:
                data = read_output(path) or b""
                if (room := room - len(data)) < 0:
                    return
                data = data.replace(bytes(folder), _ANYWHERE) if _is_index(path) else data
                archive.writestr(str(path.relative_to(folder)), data)
        Cache().put(_key(job), packed.getvalue())


def _key(job: Job | BuildOrder) -> str:
    """Workloads share what was compiled. Precisions do not, or the disassembler would list both."""
    problem = job.problem
    precision = None if problem.keeps_dtypes else job.settings.precision
    return digest("jit", problem.source, problem.modules, problem.adapter, precision, job.source)


def _files(folder: Path) -> Iterator[Path]:
    """Links are left out: one may lead to something that only we can read."""
    for entry in list(os.scandir(folder)):
        if entry.is_dir(follow_symlinks=False):
            yield from _files(Path(entry))
        elif entry.is_file(follow_symlinks=False):
            yield Path(entry)


def _is_index(path: Path) -> bool:
    return path.name.startswith(_INDEX_PREFIX)
