"""The declarations of a CUDA file: what each declares, and on which side it runs."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from kernelsweep.evaluator.build.fast.tokens import (
    Token,
    after_template_arguments,
    closing,
    inside_directive,
    tokenize,
    words_of,
)
from kernelsweep.evaluator.build.pool import Fallback

_ATTRIBUTES = {
    *("__launch_bounds__", "__maxnreg__", "__cluster_dims__", "__align__", "__attribute__", "alignas"),
    *("decltype", "noexcept", "requires", "sizeof"),
}
_TYPE_KEYS = {"struct", "class", "union", "enum"}
_KEYWORDS = {
    *_TYPE_KEYS,
    "const",
    "int",
    "float",
    "double",
    "unsigned",
    "long",
    "void",
    "typename",
    "operator",
}
_TORCH_MACROS = {"C10_DEVICE": {"__device__"}, "C10_HOST_DEVICE": {"__host__", "__device__"}}


@dataclass
class Declaration:
    tokens: list[Token]
    head: list[Token]  # up to a function's initialisers or body, or a type's members
    names: set[str]
    is_function: bool
    members: list["Declaration"] = field(default_factory=list)
    specifiers: set[str] = field(default_factory=set)  # the head's words, with macros expanded

    @property
    def words(self) -> set[str]:
        return words_of(self.tokens)

    @property
    def has_body(self) -> bool:
        return self.is_function and self.tokens[-1].text == "}"

    @property
    def is_kernel(self) -> bool:
        return "__global__" in self.specifiers

    @property
    def is_device_function(self) -> bool:
        return self.is_function and "__device__" in self.specifiers

    @property
    def is_device_variable(self) -> bool:
        return not self.is_function and bool(self.specifiers & {"__device__", "__constant__", "__shared__"})

    @property
    def has_device_code(self) -> bool:
        own = self.is_kernel or self.is_device_function or self.is_device_variable
        return own or any(member.has_device_code for member in self.members)

    def starts_with(self, *texts: str) -> bool:
        return tuple(token.text for token in self.tokens[: len(texts)]) == texts


class Outline:
    def __init__(self, text: str) -> None:
        tokens = tokenize(text)
        self.text = text
        self.directives = [token for token in tokens if token.kind == "directive"]
        self.macros: dict[str, list[Token]] = {}
        for directive in self.directives:
            if found := re.match(r"#\s*define\s+(\w+)", directive.text):
                self.macros.setdefault(found[1], []).extend(inside_directive(directive)[2:])
        self.unnamed_namespaces: list[Token] = []
        self.declarations = list(self._walk([token for token in tokens if token.kind != "directive"]))

    def expand(self, words: Iterable[str]) -> set[str]:
        """`words`, and all that the file's macros could turn them into."""
        found, pending = set(), set(words)
        while pending:
            word = pending.pop()
            found.add(word)
            pending |= (words_of(self.macros.get(word, ())) | _TORCH_MACROS.get(word, set())) - found
        return found

    def _walk(self, tokens: Sequence[Token]) -> Iterator[Declaration]:
        at = 0
        while at < len(tokens):
            if tokens[at].text == ";":
                at += 1
            elif (opening := _scope_opening(tokens, at)) is not None:
                if tokens[opening - 1].text == "namespace":
                    self.unnamed_namespaces.append(tokens[opening - 1])
                end = closing(tokens, opening)
                yield from self._walk(tokens[opening + 1 : end])
                at = end + 1
            else:
                declaration = self._read(tokens, at)
                at += len(declaration.tokens)
                yield declaration

    def _read(self, tokens: Sequence[Token], start: int) -> Declaration:
        at = start
        while tokens[at].text == "template" and at + 2 < len(tokens):
            at = min(after_template_arguments(tokens, at + 1), len(tokens) - 1)
        begin, end, head_end, parameters = at, *_extent(tokens, at)
        head = list(tokens[start:head_end])
        declaration = Declaration(list(tokens[start : end + 1]), head, set(), parameters is not None)
        declaration.specifiers = self.expand(words_of(head))
        if parameters is not None:
            declaration.names = _function_name(tokens[begin:parameters])
            return declaration
        declaration.names = _declared_names(tokens[begin : end + 1])
        if tokens[head_end].text == "{" and words_of(tokens[begin:head_end]) & _TYPE_KEYS:
            inner = tokens[head_end + 1 : closing(tokens, head_end)]
            if "enum" in declaration.specifiers:
                declaration.names |= words_of(inner)
            else:
                declaration.members = list(self._walk(_without_access_labels(inner)))
        return declaration


def _scope_opening(tokens: Sequence[Token], at: int) -> int | None:
    """Where the brace is, if a namespace or an `extern "C"` block starts at `at`."""
    if tokens[at].text not in ("namespace", "inline", "extern"):
        return None
    for end in range(at, min(at + 12, len(tokens))):
        if tokens[end].text == "{":
            head = " ".join(token.text for token in tokens[at:end])
            return end if re.fullmatch(r'(inline )?namespace[\w :]*|extern "C(\+\+)?"', head) else None
    return None


def _extent(tokens: Sequence[Token], at: int) -> tuple[int, int, int | None]:
    """Where a declaration ends, where its head ends, and where a function's parameters open."""
    head_end, parameters, begin = None, None, at
    while at < len(tokens):
        text, before = tokens[at].text, tokens[at - 1]
        if text == ";":
            return at, head_end or at, parameters
        is_operator = "operator" in words_of(tokens[max(begin, at - 3) : at])
        if text == "(" and parameters is None and head_end is None and before.text not in _ATTRIBUTES:
            parameters = None if tokens[begin].text in ("typedef", "static_assert", "using") else at
        elif (text == "=" and not is_operator) or (text == ":" and parameters is not None):
            head_end = head_end or at
        elif text == "{":
            initialises_a_member = head_end is not None and before.text not in (")", "}")
            if parameters is not None and not initialises_a_member:
                return closing(tokens, at), head_end or at, parameters
            head_end = head_end or at
        at = (closing(tokens, at) if text in ("(", "[", "{") else at) + 1
    raise Fallback("a declaration without an end")


def _function_name(before_parameters: Sequence[Token]) -> set[str]:
    depth = 0
    if "operator" in words_of(before_parameters):
        return {"operator"}
    for token in reversed(before_parameters):
        depth += {">": 1, "<": -1}.get(token.text, 0)
        if depth == 0 and token.kind == "word":
            return {token.text}
    return set()


def _declared_names(tokens: Sequence[Token]) -> set[str]:
    names, at, in_value = set(), 0, False
    while at < len(tokens) - 1:
        token, following = tokens[at], tokens[at + 1].text
        if token.text in ("(", "[", "{"):
            at = closing(tokens, at)
        elif token.text == "<" and not in_value:
            at = max(at, after_template_arguments(tokens, at) - 1)
        elif token.text in ("=", ","):
            in_value = token.text == "="
        elif token.kind == "word" and not in_value:
            named_type = at > 0 and tokens[at - 1].text in _TYPE_KEYS
            if following in ("=", "[", ";", ",", "{", ":") or (named_type and following != "("):
                names.add(token.text)
        at += 1
    return names - _KEYWORDS


def _without_access_labels(tokens: Sequence[Token]) -> list[Token]:
    labels = {at for at, token in enumerate(tokens) if token.text in ("public", "private", "protected")}
    labels = {at for at in labels if at + 1 < len(tokens) and tokens[at + 1].text == ":"}
    return [token for at, token in enumerate(tokens) if at not in labels and at - 1 not in labels]
