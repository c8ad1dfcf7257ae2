"""A build cache that holds the precompiled headers and nothing else, so that every build is a first one."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kernelsweep.evaluator.build.cache import Cache, cache_root


@contextlib.contextmanager
def fresh_cache(reuse_headers: bool) -> Iterator[None]:
    """Headers are the only entries that are folders. They are linked from the user's cache, not copied."""
    entries = Cache().path("")
    before = cache_root()
    before.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=before) as folder:
        os.environ["KERNELSWEEP_CACHE_DIR"] = folder
        try:
            for header in filter(Path.is_dir, entries.glob("*") if reuse_headers else ()):
                shutil.copytree(header, Cache().path(header.name), copy_function=os.link)
            yield
        finally:
            os.environ["KERNELSWEEP_CACHE_DIR"] = str(before)
