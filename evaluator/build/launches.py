"""Turns `kernel<<<grid, block>>>(arguments)` into plain C++, as nvcc does."""

from collections.abc import Sequence, Set

from kernelsweep.evaluator.build.pool import Unsure
from kernelsweep.evaluator.build.tokens import Edit, Token, after_template_arguments, closing


def rewrite_launches(tokens: Sequence[Token], kernels: Set[str], overloaded: Set[str]) -> list[Edit]:
    """g++ cannot tell a kernel from a function, so any doubt about which one is meant is left to nvcc."""
    edits, launches = [], 0
    for at, token in enumerate(tokens):
        if token.text not in kernels or (at and tokens[at - 1].text in (".", "->")):
            continue
        start, after = _qualified_start(tokens, at), after_template_arguments(tokens, at + 1)
        following = tokens[after].text if after < len(tokens) else ""
        if following == "<<<":
            edits += _launch(tokens, start, after)
            launches += 1
        elif following == "(" and token.text not in overloaded and tokens[start].text not in ("torch", "at"):
            raise Unsure(f"a call to {token.text} that is not a launch")
    if launches != sum(token.text == "<<<" for token in tokens):
        raise Unsure("a launch of something other than a kernel's name")
    return edits


def _qualified_start(tokens: Sequence[Token], at: int) -> int:
    while at and tokens[at - 1].text == "::":
        at -= 2 if at > 1 and tokens[at - 2].kind == "word" and tokens[at - 2].text != "else" else 1
    return at


def _launch(tokens: Sequence[Token], start: int, opening: int) -> list[Edit]:
    at = opening + 1
    while [token.text for token in tokens[at : at + 4]] != [">", ">", ">", "("]:
        if at >= len(tokens) or tokens[at].text == ";":
            raise Unsure("a launch without an end")
        at = (closing(tokens, at) if tokens[at].text in ("(", "[", "{") else at) + 1
    pairs = zip(tokens[start:opening], tokens[start + 1 : opening + 1], strict=True)
    kernel = "".join(
        f"{token.text} " if token.end < following.start else token.text for token, following in pairs
    )
    end = tokens[closing(tokens, at + 3)].end
    return [
        Edit(tokens[start].start, tokens[opening].end, "(__cudaPushCallConfiguration("),
        Edit(tokens[at].start, tokens[at + 2].end, f") ? (void)0 : {kernel}"),
        Edit(end, end, ")"),
    ]
