"""Writing a file so that a reader, or a crash, never meets half of it."""

import os
import secrets
from pathlib import Path


def write_atomically(path: Path, data: bytes, *, sync: bool = True, drafts: Path | None = None) -> None:
    """Without `sync` a power cut may lose it. `drafts` is another folder of the same disk to write in."""
    draft = (drafts or path.parent) / f".{secrets.token_hex(8)}.draft"
    try:
        with open(draft, "xb") as file:
            file.write(data)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    if sync:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
