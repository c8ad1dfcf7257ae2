"""The one place where a user's file becomes text."""

from pathlib import Path

MAX_FILE_BYTES = 4 << 20


def read_source(path: str | Path, most_bytes: int = MAX_FILE_BYTES) -> str:
    """UTF-8, with or without a byte-order mark, and with any line ending. Raises ValueError."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(most_bytes + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise ValueError(
            f"{path} is not UTF-8 text: it holds the byte {byte:#04x}; save it as UTF-8"
        ) from None
    if len(text.encode()) > most_bytes:
        raise ValueError(f"{path} is over the limit of {most_bytes >> 20} MiB for a source file")
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, as a binary or UTF-16 file does; save it as UTF-8 text")
    return text


def as_if_read(text: str) -> str:
    """What `read_source` would have given, for a caller who has read the file in another way."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n")
