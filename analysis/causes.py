"""Guesses a cause from an error's wording, for verdicts that state none: format 1's, and imported ones.

The judge states its own causes in the same words, so these patterns need not follow its messages.
"""

import re
from collections.abc import Sequence

OTHER = "other"

_OUT_OF_MEMORY = ("out of memory", r"out of memory|MemoryError|bad_alloc|memory limit|more host memory")
_ILLEGAL_ACCESS = ("illegal memory access", r"illegal (memory )?a(ccess|ddress)|misaligned address")
_EXCEPTION = ("raised an exception", r"\b[A-Z]\w*(Error|Exception)\b")

# For each status, the first pattern that its error holds decides.
_PATTERNS = {
    "compile_error": [
        ("no ModelNew", r"(no|not|missing)\b.{0,40}\bModelNew"),
        ("Python syntax", r"SyntaxError|IndentationError|TabError"),
        ("missing header or module", r"fatal error: .*No such file|ModuleNotFoundError"),
        ("link error", r"undefined (symbol|reference)|multiple definition"),
        ("undeclared name", r"was not declared|is undefined|has no member|not a member|does not name a type"),
        ("type mismatch", r"no (matching|instance of|suitable|match for)|cannot convert|incompatible with"),
        ("C++ or CUDA syntax", r"error: expected"),
        ("other compiler error", r"\berror: "),
        _EXCEPTION,
    ],
    "incorrect": [
        ("wrong shape or type", r"should be .*, but is|but the submission returned"),
        ("NaN or infinity", r"\bgot -?(nan|inf)\b"),
        ("wrong on altered inputs", r"on inputs of shape [\d\[\], ]*\] \w.*is wrong at"),
        ("wrong values", r"is wrong at|[Mm]ismatch|differ"),
        _EXCEPTION,
    ],
    "crashed": [
        _ILLEGAL_ACCESS,
        _OUT_OF_MEMORY,
        ("segmentation fault", r"SIGSEGV|SIGBUS|[Ss]egmentation"),
        ("aborted", r"SIGABRT|device-side assert"),
        _EXCEPTION,
    ],
    "timeout": [("build", r"\b([Bb]uild|[Cc]ompil|[Ii]mport)"), ("run", r"")],
}
_COMPILED = {
    status: [(name, re.compile(pattern)) for name, pattern in patterns]
    for status, patterns in _PATTERNS.items()
}
_SEARCHED_CHARS = 2000


def cause_of(
    status: str, error: str | None, rejecting_flags: Sequence[str] = (), stop_reason: str | None = None
) -> str | None:
    if status in ("correct", "pending", "in_progress"):
        return None
    if status == "rejected":
        return ", ".join(sorted(set(rejecting_flags))) or OTHER
    if status == "no_submission":
        return f"out of {stop_reason.replace('_', ' ')}" if stop_reason else OTHER
    text = (error or "").strip()[:_SEARCHED_CHARS]
    if status in _COMPILED:
        return next((name for name, pattern in _COMPILED[status] if text and pattern.search(text)), OTHER)
    return text.partition("\n")[0][:200] or OTHER
