"""Python source as people save it, turned into one canonical text."""

import json
import re
from pathlib import Path

MAX_FILE_BYTES = 4 << 20

_DECLARATION = re.compile(
    r"\A(?:[ \t\f]*(?:#[^\r\n]*)?(?:\r\n?|\n))??[ \t\f]*#[^\r\n]*?coding[:=][ \t]*([-\w.]+)"
)


def read_source(path: str | Path, most_bytes: int = MAX_FILE_BYTES) -> str:
    """Raises ValueError, naming the file, for anything that cannot be read as source text."""
    try:
        with open(path, "rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > most_bytes:
        raise ValueError(f"{path} is over the limit of {most_bytes >> 20} MiB for a source file")
    try:
        text = _decode(data)
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"{path} is not text in a known encoding ({error}); save it as UTF-8") from error
    text = text.lstrip("\ufeff").rstrip("\x00\x1a").replace("\r\r\n", "\n")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "\x00" in text:
        raise ValueError(f"{path} is a binary file, not Python source")
    # The text is written out again as UTF-8, where another declaration would be a lie.
    if (declared := _DECLARATION.match(text)) and declared[1].lower() not in ("utf-8", "utf8"):
        text = f"{text[: declared.start(1)]}utf-8{text[declared.end(1) :]}"
    return text


def _decode(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))  # UTF-8, -16 or -32, with a mark or without
    except UnicodeDecodeError:
        declared = _DECLARATION.match(data.decode("latin-1"))
        return data.decode(declared[1] if declared else "cp1252")
