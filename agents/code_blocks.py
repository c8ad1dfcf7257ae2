"""A submission in a fenced code block."""

import re
import textwrap

_FENCE = re.compile(r"(?<!`)(`{3,})[ \t]*([\w+#.-]{0,20})[^`]{0,200}$")
_PYTHON = ("", "python", "python3", "py")


def find_module(text: str) -> str | None:
    """The last complete Python block that defines ModelNew. Later ones often only show how to call it."""
    blocks = [code for language, code in _blocks(text) if language in _PYTHON]
    defining = [code for code in blocks if re.search(r"^\s*(class\s+ModelNew\b|ModelNew\s*=)", code, re.M)]
    return defining[-1] if defining else None


def _blocks(text: str) -> list[tuple[str, str]]:
    blocks = []
    opening: re.Match[str] | None = None
    body: list[str] = []
    for line in text.replace("\r\n", "\n").split("\n"):
        if opening is None:
            opening, body = _FENCE.search(line), []
        elif line.strip().startswith(opening[1]) and not line.strip().strip("`"):
            blocks.append((opening[2].lower(), textwrap.dedent("\n".join(body) + "\n")))
            opening = None
        else:
            body.append(line)
    return blocks
