"""C++ as tokens, and edits that keep every line where it was.

Submissions are split before preprocessing, where a grammar trips over macros. Brackets and a few
keywords are all that the split needs, and the compilers check its result.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kernelsweep.evaluator.build.pool import Fallback

_COMMENT = r"//(?:\\\n|[^\n])*|/\*.*?\*/"
_STRING = r'"(?:\\.|[^"\\\n])*"'
_TOKEN = re.compile(
    rf"""(?P<comment>{_COMMENT})
    |(?P<directive>\#(?:{_COMMENT}|{_STRING}|\\\n|[^\n])*)
    |(?P<literal>(?:u8|[uUL])?R"(?P<fence>\w*)\(.*?\)(?P=fence)"|{_STRING}|'(?:\\.|[^'\\\n])+'|\.?\d(?:'\w|[\w.])*)
    |(?P<word>[^\W\d]\w*)
    |(?P<mark><<<|::|->|[=!]=|\S)""",
    re.VERBOSE | re.DOTALL,
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


class Token(NamedTuple):
    kind: str  # directive, literal, word or mark
    text: str
    start: int
    end: int


class Edit(NamedTuple):
    start: int
    end: int
    text: str


def tokenize(text: str, offset: int = 0) -> list[Token]:
    return [
        Token(str(found.lastgroup), found[0], offset + found.start(), offset + found.end())
        for found in _TOKEN.finditer(text)
        if found.lastgroup != "comment"
    ]


def inside_directive(directive: Token) -> list[Token]:
    body = directive.text.replace("#", " ").replace("\\\n", "  ")
    return tokenize(body, directive.start)


def words_of(tokens: Iterable[Token]) -> set[str]:
    return {token.text for token in tokens if token.kind == "word"}


def closing(tokens: Sequence[Token], opening: int) -> int:
    expected = []
    for at in range(opening, len(tokens)):
        if tokens[at].text in _CLOSERS:
            expected.append(_CLOSERS[tokens[at].text])
        elif tokens[at].text in (")", "]", "}"):
            if tokens[at].text != expected.pop():
                break
            if not expected:
                return at
    raise Fallback("brackets that do not match")


def after_template_arguments(tokens: Sequence[Token], at: int) -> int:
    """Skips `<...>`, if that is what starts at `at`."""
    depth, start = 0, at
    while at < len(tokens) and (depth or (at == start and tokens[at].text == "<")):
        if tokens[at].text in _CLOSERS:
            at = closing(tokens, at)
        depth += {"<": 1, ">": -1}.get(tokens[at].text, 0)
        at += 1
    return start if depth else at


def removal(tokens: Sequence[Token]) -> Edit:
    return Edit(tokens[0].start, tokens[-1].end, "")


def apply_edits(text: str, edits: Iterable[Edit], directives: Sequence[Token]) -> str:
    """Directives inside removed text are kept, since later code may depend on them. Only pragmas go."""
    pieces, done = [], 0
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end > edit.start, -edit.end)):
        if edit.start < done:
            continue  # it lies in text that is already gone
        pieces += [text[done : edit.start], edit.text]
        done = edit.start
        for kept in directives:
            if edit.start < kept.start < edit.end and not re.match(r"#\s*pragma", kept.text):
                pieces += ["\n" * text.count("\n", done, kept.start), kept.text]
                done = kept.end
        pieces.append("\n" * text.count("\n", done, edit.end))
        done = edit.end
    return "".join(pieces) + text[done:]


def compact(text: str) -> str:
    """The same code without comments and empty lines, so that it hashes the same when they move."""
    pieces, done = [], 0
    for token in tokenize(text):
        gap = text[done : token.start]
        pieces += ["\n" if "\n" in gap else " " if gap else "", token.text]
        done = token.end
    return "".join(pieces) + "\n"
