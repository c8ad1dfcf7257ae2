"""Numbers the kernels of a transcript, and shows how each differs from the one that it was made from."""

import difflib
import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# difflib's time grows with the square of the lines, or worse.
MAX_DIFF_LINES = 3000


@dataclass
class Call:
    name: str
    ok: bool | None
    output: str | None
    arguments: str | None  # other than the kernel
    attempt: int | None = None
    code: str | None = None  # None if this attempt has been shown
    diff: str | None = None
    made_from: int | None = None  # an attempt; None for a kernel that was given at the start


def calls_by_turn(turns: list[dict[str, Any]], parents: Mapping[str, str | None]) -> list[list[Call]]:
    """`parents` has a search's kernels, each with its parent. Any other follows the kernel before it."""
    numbers: dict[str, int] = {}
    previous: str | None = None
    shown: list[list[Call]] = []
    for turn in turns:
        shown.append([])
        for stored in turn["calls"] or ():
            code, arguments = _split(stored)
            call = Call(stored["name"], stored["ok"], stored["output"], arguments)
            shown[-1].append(call)
            if code is None:
                continue
            if code not in numbers:
                numbers[code], call.code = len(numbers) + 1, code
                if (parent := parents.get(code, previous)) is not None:
                    call.diff, call.made_from = diff(parent, code), numbers.get(parent)
                previous = code
            call.attempt = numbers[code]
    return shown


@functools.lru_cache(maxsize=1024)  # a page shows each diff in its tree and in its transcript
def diff(before: str, after: str) -> str | None:
    old, new = before.split("\n"), after.split("\n")
    if max(len(old), len(new)) > MAX_DIFF_LINES:
        return None
    return "\n".join(list(difflib.unified_diff(old, new, lineterm=""))[2:])


def _split(call: dict[str, Any]) -> tuple[str | None, str | None]:
    """The kernel, and the other arguments. Arguments that are not a JSON object are shown as they came."""
    code, raw = call["kernel_code"], call["arguments"]
    try:
        arguments = json.loads(raw or "{}")
    except (ValueError, RecursionError):
        return code, raw
    if not isinstance(arguments, dict):
        return code, raw
    if isinstance(arguments.get("kernel_code"), str):
        sent = arguments.pop("kernel_code")
        code = sent if code is None else code
    return code, json.dumps(arguments, ensure_ascii=False) if arguments else None
