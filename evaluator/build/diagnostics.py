"""Puts a compiler's errors at the submission's own lines, and drops the rest of its output."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

_MAX_ERRORS = 10
_MAX_NOTES = 3
_MAX_LINE_CHARS = 400
_MAX_ALIGNED_LINES = 5000
_GCC = re.compile(
    r"(?P<file>[^\s:]+):(?P<line>\d+)(:\d+)?: +"
    r"(?P<kind>(fatal )?error|warning|note|required from)\b:? *(?P<text>.*)"
)
_NVCC = re.compile(
    r"(?P<file>[^\s(]+)\((?P<line>\d+)\): (?P<kind>[a-z ]*error|warning|remark)[^:]*: (?P<text>.*)"
)
_INSTANTIATED_AT = re.compile(r"at line (?P<line>\d+) of (?P<file>\S+)")
_NVCC_DETAIL = re.compile(r"\s+(argument types are|object type is|operand types are|function (template )?\")")
_TOOL_ERROR = re.compile(
    r"(?i)\b(error|fatal)\b|multiple definition|undefined reference|cannot find|Unknown CUDA arch"
)
_NOISE = re.compile(
    r"\[\d+/\d+\]|FAILED:|ninja:|collect2:|\d+ errors? detected|compilation terminated|\s|.* -o \S+"
)


@dataclass
class Diagnostic:
    file: str
    line: int
    kind: str
    text: str


def parse_diagnostics(output: str) -> Iterator[Diagnostic]:
    for line in output.splitlines():
        if found := _GCC.match(line) or _NVCC.match(line):
            kind = "error" if "error" in found["kind"] else found["kind"]
            yield Diagnostic(found["file"], int(found["line"]), kind, found["text"])
        elif found := _INSTANTIATED_AT.search(line):
            yield Diagnostic(found["file"], int(found["line"]), "note", "instantiated from here")
        elif _NVCC_DETAIL.match(line):
            yield Diagnostic("", 0, "detail", line.strip())


def explain(output: str, lines: Mapping[str, Sequence[int]], source: str) -> str:
    """`lines` gives, for each compiled file, the submission's line for each of its own."""
    blocks: dict[str, None] = {}
    for error, related in _errors_with_notes(output):
        own = [found for found in (error, *related) if found.file in lines]
        place = _place(own[0], lines) if own else None
        header = "" if error.file in lines else f" (in {error.file.rpartition('include/')[2]})"
        block = [f"error: {error.text}{header}"]
        if place:
            block = [f"submission.py:{place}: {block[0]}", f"    {_source_lines(source)[place - 1].strip()}"]
        notes = [f"    {found.text}" for found in related if found.kind == "detail"]
        notes += [
            f"    submission.py:{_place(found, lines)}: note: {found.text}"
            for found in own
            if found.kind == "note" and _place(found, lines) not in (None, place)
        ]
        blocks["\n".join(line[:_MAX_LINE_CHARS] for line in block + notes[:_MAX_NOTES])] = None
    shown = list(blocks) or _tool_errors(output)
    if len(shown) > _MAX_ERRORS:
        shown[_MAX_ERRORS:] = [f"... and {len(shown) - _MAX_ERRORS} more errors"]
    return "\n".join(shown)


def line_map(compiled: str, source: str) -> list[int]:
    """The submission's line for each line of a file that it had compiled, or 0 where there is none.

    The text may have been through f-strings, escapes and concatenation, so lines are matched by content.
    """
    theirs = [_plain(line) for line in _source_lines(source)]
    ours = [_plain(line) for line in compiled.split("\n")]
    mapped = [0] * len(ours)
    matcher = difflib.SequenceMatcher(None, ours, theirs, autojunk=len(theirs) > _MAX_ALIGNED_LINES // 5)
    for kind, start, end, their_start, their_end in matcher.get_opcodes():
        for at in range(start, end):
            if kind == "equal":
                mapped[at] = their_start + at - start + 1
            elif len(theirs) <= _MAX_ALIGNED_LINES:
                beside = their_start + at - start if end - start == their_end - their_start else None
                mapped[at] = _search(ours[at], theirs, beside)
    return mapped


def _search(line: str, theirs: Sequence[str], beside: int | None) -> int:
    if bound := re.match(r'm\.def\("([^"]*)",torch::wrap_pybind_function', line):
        quoted = re.compile(f"[\"']{re.escape(bound[1])}[\"']")
        found = [at for at, text in enumerate(theirs) if quoted.search(text) and "name=" not in text]
        found = [
            at for at, text in enumerate(theirs) if quoted.search(text) and "functions=" in text
        ] or found
        return found[-1] + 1 if found else 0
    if beside is not None and difflib.SequenceMatcher(None, line, theirs[beside]).quick_ratio() > 0.5:
        return beside + 1
    if len(line) < 4:
        return 0
    if found := [at for at, text in enumerate(theirs) if line in text]:
        return min(found, key=lambda at: theirs[at] != line) + 1
    close = difflib.get_close_matches(line[:200], [text for text in theirs if text[:4] == line[:4]], 1)
    return theirs.index(close[0]) + 1 if close else 0


def _errors_with_notes(output: str) -> list[tuple[Diagnostic, list[Diagnostic]]]:
    errors: list[tuple[Diagnostic, list[Diagnostic]]] = []
    before: list[Diagnostic] = []  # g++ tells where a template was instantiated ahead of its error
    related: list[Diagnostic] = []
    for found in parse_diagnostics(output):
        if found.kind == "required from":
            before.append(found)
        elif found.kind in ("note", "detail"):
            related.append(found)
        else:
            related, before = before, []
            if found.kind == "error":
                errors.append((found, related))
    return errors


def _place(found: Diagnostic, lines: Mapping[str, Sequence[int]]) -> int | None:
    """The submission's line, or for a line that torch added, the nearest of its own before that."""
    return next((line for line in reversed(lines[found.file][: found.line]) if line), None)


def _tool_errors(output: str) -> list[str]:
    """Errors that name no source line: the linker's, the assembler's, and those about flags."""
    said = [line for line in output.splitlines() if line and not _NOISE.match(line)]
    chosen = [line for line in said if _TOOL_ERROR.search(line)] or said[-_MAX_ERRORS:]
    short = [re.sub(r"^(/\S+/|ptxas \S+, line \d+; )", "", line)[:_MAX_LINE_CHARS] for line in chosen]
    return list(dict.fromkeys(short)) or ["The compiler failed and printed nothing."]


def _source_lines(source: str) -> list[str]:
    return re.split(r"\r\n|\r|\n", source)


def _plain(line: str) -> str:
    return re.sub(r"[\s\\]", "", line).replace("{{", "{").replace("}}", "}")


def first_error(output: str) -> str:
    return next((line for line in output.splitlines() if "error" in line), output)[:300]
