"""Numbers the kernels of a transcript, and shows how each differs from the one before."""

import difflib
import json
from dataclasses import dataclass
from typing import Any

# difflib's time grows with the square of the lines, or worse.
MAX_DIFF_LINES = 3000


@dataclass(frozen=True)
class Call:
    name: str
    ok: bool | None
    output: str | None
    arguments: str | None  # other than the kernel
    attempt: int | None
    code: str | None  # None if this attempt has been shown
    diff: str | None


def calls_by_turn(turns: list[dict[str, Any]]) -> list[list[Call]]:
    numbers: dict[str, int] = {}
    previous: str | None = None
    shown = []
    for turn in turns:
        calls = []
        for call in turn["calls"] or ():
            code, arguments = _split(call)
            new = code is not None and code not in numbers
            attempt = None if code is None else numbers.setdefault(code, len(numbers) + 1)
            change = diff(previous, code) if new and code is not None and previous is not None else None
            previous = code if new else previous
            calls.append(
                Call(
                    call["name"],
                    call["ok"],
                    call["output"],
                    arguments,
                    attempt,
                    code if new else None,
                    change,
                )
            )
        shown.append(calls)
    return shown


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
