"""The ways a command can end early."""

import os
from pathlib import Path

FINISHED, UNFINISHED, BAD_USAGE = 0, 1, 2


class UsageError(Exception):
    """Bad usage, config or input. The message names the cause, and the exit code is 2."""


def require_writable(folder: Path) -> None:
    """`folder` is for a command's output, and need not exist yet."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.exists(each))
    if not nearest.is_dir():
        raise UsageError(f"{nearest} is a file, not a folder; choose another place for the output")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise UsageError(f"{nearest} is read-only; choose another place for the output")
