"""Names of models and problems as names of files."""

import itertools
import re
from pathlib import Path

_LONGEST_NAME_BYTES = 110


def file_name(name: str) -> str:
    safe = re.sub(r"[^\w.-]+", "-", name).strip(".-")
    return safe.encode()[:_LONGEST_NAME_BYTES].decode(errors="ignore") or "unnamed"


def new_folder(parent: Path, name: str) -> Path:
    """Numbered if the name is taken, since two names can come to the same file name."""
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    folder = next(parent / each for each in names if not (parent / each).exists())
    folder.mkdir()
    return folder
