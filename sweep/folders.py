"""Whether a folder that need not exist yet can be written."""

import os
from pathlib import Path

from kernelsweep.sweep.errors import UsageError


def nearest_existing(folder: Path) -> Path:
    return next(each for each in (folder, *folder.absolute().parents) if os.path.exists(each))


def require_writable(folder: Path) -> None:
    """`folder` is for a command's output."""
    nearest = nearest_existing(folder)
    if not nearest.is_dir():
        raise UsageError(f"{nearest} is a file, not a folder; choose another place for the output")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise UsageError(f"{nearest} is read-only; choose another place for the output")
