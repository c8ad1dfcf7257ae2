"""A kernel in a reply's text: a whole module in a fenced code block, or edits to an earlier one."""

import re
import textwrap
from collections.abc import Sequence
from typing import Any

_FENCE = re.compile(r"(?<!`)(`{3,})[ \t]*([\w+#.-]{0,20})[^`]{0,200}$")
_PYTHON = ("", "python", "python3", "py")


def find_edits(text: str) -> dict[str, Any] | None:
    """SEARCH and REPLACE blocks, as the arguments of a tool call. An id after SEARCH names their base."""
    base, edits, part = None, [], None
    for line in text.replace("\r\n", "\n").splitlines(keepends=True):
        mark = line.strip()
        if mark.startswith("<<<<<<< SEARCH"):
            base = base or mark.removeprefix("<<<<<<< SEARCH").strip()
            edit, part = {"old": "", "new": ""}, "old"
        elif part == "old" and mark == "=======":
            part = "new"
        elif part == "new" and mark == ">>>>>>> REPLACE":
            edits.append({name: lines.removesuffix("\n") for name, lines in edit.items()})
            part = None
        elif part:
            edit[part] += line
    # Half of a change is not what the model meant, so a block that is left open spoils them all.
    return {"base": base, "edits": edits} if edits and not part else None


def find_module(text: str, entry_points: Sequence[str] = ("ModelNew",)) -> str | None:
    """The last complete Python block that defines an entry point. Later ones often only show a call."""
    names = "|".join(map(re.escape, entry_points))
    definition = re.compile(rf"^\s*((class|def)\s+({names})\b|({names})\s*=)", re.M)
    blocks = [code for language, code in _blocks(text) if language in _PYTHON]
    defining = [code for code in blocks if definition.search(code)]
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
