"""Files by key, shared between processes, safe against kills and bounded in size."""

import contextlib
import hashlib
import json
import math
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from kernelsweep.evaluator.isolation.environment import cache_root
from kernelsweep.evaluator.records.base import HarnessError

_DEFAULT_LIMIT_GB = 10.0
# A compiler may be reading an entry that was used this recently.
_IN_USE_S = 120.0
_ABANDONED_S = 3 * 3600.0
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


class Cache:
    """An entry is moved in by one rename, so it is whole or absent. A killed process leaves no lock held."""

    def __init__(self, name: str = "builds") -> None:
        self.root = cache_root() / name
        self.limit_bytes = _limit_bytes()

    def get(self, key: str) -> bytes | None:
        try:
            stored = self.path(key).read_bytes()
        except FileNotFoundError:
            return None
        checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        return data if self.touch(key) and hashlib.sha256(data).digest() == checksum else None

    def put(self, key: str, data: bytes) -> None:
        with self.scratch() as folder:
            (folder / key).write_bytes(hashlib.sha256(data).digest() + data)
            self.adopt(key, folder / key)

    def adopt(self, key: str, made: Path) -> None:
        """Moves a file or a folder in from `scratch`."""
        # Listing a full cache is slow, so it is done about once for each hundredth of it that is written.
        due = made.is_dir() or secrets.randbelow(self.limit_bytes // 100 + 1) < made.stat().st_size
        made.replace(self._folder("entries") / key)
        self.touch(key)
        if due:
            self._trim()

    def path(self, key: str) -> Path:
        return self.root / "entries" / key

    def touch(self, key: str) -> bool:
        """Marks an entry as just used, and says whether it is there."""
        try:
            os.utime(self.path(key))
        except FileNotFoundError:
            return False
        return True

    def lock(self, key: str) -> FileLock:
        return FileLock(self._folder("locks") / key)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._folder("scratch"), ignore_cleanup_errors=True) as name:
            yield Path(name)

    def _folder(self, name: str) -> Path:
        folder = self.root / name
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _trim(self) -> None:
        now = time.time()
        entries = _oldest_first(self._folder("entries"))
        excess = sum(size for _, size, _ in entries) - self.limit_bytes
        for used, size, path in entries:
            if excess > 0 and not (path.is_dir() and now - used < _IN_USE_S):
                self._remove(path)
                excess -= size
        for name in ("scratch", "locks"):
            for entry in os.scandir(self._folder(name)):
                with contextlib.suppress(FileNotFoundError):
                    if now - entry.stat().st_mtime > _ABANDONED_S:
                        self._remove(Path(entry.path))

    def _remove(self, path: Path) -> None:
        with self.scratch() as folder, contextlib.suppress(FileNotFoundError):
            path.rename(folder / "old")
            shutil.rmtree(folder / "old", ignore_errors=True)


def _oldest_first(folder: Path) -> list[tuple[float, int, Path]]:
    entries = []
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):  # another process is trimming too
            files = list(os.scandir(entry)) if entry.is_dir() else [entry]
            size = sum(file.stat().st_size for file in files)
            entries.append((entry.stat().st_mtime, size, Path(entry.path)))
    return sorted(entries)


def weights_cache() -> Cache:
    """Weights have a cache of their own, because a few large models would evict every build."""
    return Cache("weights")


def _limit_bytes() -> int:
    text = os.environ.get("KERNELSWEEP_CACHE_GB") or str(_DEFAULT_LIMIT_GB)
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return int(float(text) * 2**30)
    raise HarnessError(f"KERNELSWEEP_CACHE_GB must be a positive number, not {text!r}")
