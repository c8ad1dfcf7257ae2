"""Makes two files of a CUDA source: device code for nvcc, with no torch, and host code for g++.

Both keep the source's line numbers. A kernel is defined in the first and has no code in the second,
where a launch becomes the call to its stub that nvcc would have written.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence, Set

from kernelsweep.evaluator.build.fast.tokens import (
    Edit,
    Token,
    after_template_arguments,
    apply_edits,
    closing,
    inside_directive,
    removal,
    words_of,
)
from kernelsweep.evaluator.build.pool import Fallback
from kernelsweep.evaluator.build.splitter import sides
from kernelsweep.evaluator.build.splitter.outline import Declaration, Outline

_UNSUPPORTED = {
    "__managed__",
    "__CUDACC__",
    "__NVCC__",
    "__CUDACC_VER_MAJOR__",
    "__CUDACC_VER_MINOR__",
    "__COUNTER__",
}
_NEEDS_NVCC = {
    *("__device__", "__global__", "__shared__", "__constant__", "__syncthreads", "thrust", "cub", "asm"),
    *("threadIdx", "blockIdx", "warpSize"),
}
# The runtime has further forms of these for nvcc alone, and g++ might quietly pick another.
_OTHER_FORMS = re.compile(
    r"cuda(MemcpyFromSymbolAsync|GetSymbolSize|GetKernel|FuncGetName|(Graph|Library|UserObject)\w+)"
)
_INCLUDE = re.compile(r'#\s*include\s*[<"]([^">]+)')
_DEVICE_HEADER = re.compile(
    r".*\.cuh|mma\.h|cooperative_groups.*|cuda_(pipeline|awbarrier).*|cuda/(?!std/).*"
)
_TORCH_HEADER = re.compile(r"(torch|ATen|c10|pybind11|THC?)/.*|Python\.h")
_TORCH_DEVICE_HEADER = re.compile(
    r".*\.cuh|c10/util/.*|c10/cuda/CUDAMathCompat\.h|ATen/(AccumulateType|OpMathType)\.h"
)
_HOST_LIBRARY = re.compile(
    r"cu(blas|dnn|sparse|solver|fft)\w*\.h|cuda\.h|iostream|vector|string|stdexcept|sstream"
)


class Split:
    def __init__(self, text: str) -> None:
        self._outline = outline = Outline(text)
        declarations = outline.declarations
        self._kernels = [found for found in declarations if found.is_kernel]
        self.kernel_names = {name for kernel in self._kernels for name in kernel.names}
        self.has_templates = any("template" in kernel.specifiers for kernel in self._kernels)
        self.includes = [found[1] for token in outline.directives if (found := _INCLUDE.match(token.text))]
        self._device_roots = [found for found in declarations if found.has_device_code]
        self._on_device, _ = self._needed_by_device(set())
        self._on_host, self.host_words = self._needed_by_host()
        self._refuse_what_cannot_be_split()

    @property
    def declared_names(self) -> set[str]:
        return {name for found in self._outline.declarations for name in found.names}

    @property
    def names_hidden_from_host(self) -> set[str]:
        return {
            name
            for found in self._outline.declarations
            if id(found) not in self._on_host
            for name in found.names
        }

    @property
    def hides_headers_from_host(self) -> bool:
        return any(map(_DEVICE_HEADER.fullmatch, self.includes))

    @property
    def tested_macros(self) -> set[str]:
        conditions = [token for token in self._outline.directives if re.match(r"#\s*(el)?if", token.text)]
        return {word for token in conditions for word in words_of(inside_directive(token))}

    @property
    def includes_torch_device_code(self) -> bool:
        return any(_TORCH_HEADER.fullmatch(name) and name.endswith(".cuh") for name in self.includes)

    @property
    def uses_namespace_std(self) -> bool:
        return any(found.starts_with("using", "namespace", "std") for found in self._outline.declarations)

    def expand(self, words: set[str]) -> set[str]:
        return self._outline.expand(words)

    def device_words(self, instances: Sequence[str]) -> set[str]:
        return self._needed_by_device(_words_in(instances))[1]

    def host_text(self) -> str:
        outline = self._outline
        edits = [*self._name_namespaces(), *self._drop_includes(_DEVICE_HEADER.fullmatch)]
        host_functions = [
            found for found in outline.declarations if found.is_function and not found.has_device_code
        ]
        overloaded = {name for found in host_functions for name in found.names}
        for code in (*self._host_code(), *outline.macros.values()):
            edits += rewrite_launches(code, self.kernel_names, overloaded)
        for found in outline.declarations:
            edits += sides.for_host(found) if id(found) in self._on_host else [removal(found.tokens)]
        return apply_edits(outline.text, edits, outline.directives)

    def device_text(self, instances: Sequence[str], with_torch: bool) -> str:
        """`instances` are the template kernels that the host names, as `nm -C` prints them."""

        def is_dropped(header: str) -> bool:
            if _TORCH_HEADER.fullmatch(header):
                return not (with_torch and _TORCH_DEVICE_HEADER.fullmatch(header))
            return not with_torch and bool(_HOST_LIBRARY.fullmatch(header))

        needed, _ = self._needed_by_device(_words_in(instances))
        edits = [*self._name_namespaces(), *self._drop_includes(is_dropped)]
        for found in self._outline.declarations:
            if found.starts_with("using", "namespace"):
                keep = not found.words & sides.TORCH_NAMESPACES or (with_torch and len(found.tokens) == 4)
                edits += [] if keep else [removal(found.tokens)]
            else:
                edits += (
                    sides.for_device(found, id(found) in self._on_host)
                    if id(found) in needed
                    else [removal(found.tokens)]
                )
        text = apply_edits(self._outline.text, edits, self._outline.directives).rstrip()
        uses = [_instantiation(number, instance) for number, instance in enumerate(instances)]
        return "\n".join([text, "", '#line 1 "<instances>"', *uses, ""])

    def _needed_by_device(self, words: set[str]) -> tuple[set[int], set[str]]:
        def uses(found: Declaration) -> set[str]:
            return words_of(found.head) if sides.is_host_function(found) else found.words

        candidates = [found for found in self._outline.declarations if sides.may_be_on_device(found)]
        return self._closure(self._device_roots, candidates, words, uses)

    def _needed_by_host(self) -> tuple[set[int], set[str]]:
        """The host gets all that the device does not compile in full, so that every line is checked."""
        declarations = self._outline.declarations
        roots = [
            found
            for found in declarations
            if (found.is_kernel and not sides.is_explicit_instantiation(found))
            or (
                not found.has_device_code
                and (id(found) not in self._on_device or sides.is_host_function(found))
            )
        ]
        candidates = [found for found in declarations if not sides.is_explicit_instantiation(found)]
        candidates = [
            found for found in candidates if not (found.is_device_function and sides.is_member(found))
        ]
        return self._closure(roots, candidates, {"operator"}, sides.words_seen_by_host)

    def _closure(
        self,
        roots: list[Declaration],
        candidates: list[Declaration],
        words: set[str],
        uses: Callable[[Declaration], set[str]],
    ) -> tuple[set[int], set[str]]:
        chosen: set[int] = set()
        while roots:
            chosen |= set(map(id, roots))
            words = self._outline.expand(words.union(*map(uses, roots)))
            roots = [found for found in candidates if id(found) not in chosen and found.names & words]
        return chosen, words

    def _host_code(self) -> Iterator[list[Token]]:
        return (found.tokens for found in self._outline.declarations if not found.has_device_code)

    def _refuse_what_cannot_be_split(self) -> None:
        outline = self._outline
        everything = outline.expand(
            self.tested_macros.union(*(found.words for found in outline.declarations))
        )
        host_functions = [found for found in outline.declarations if sides.is_host_function(found)]
        host = outline.expand(word for found in host_functions for word in found.words)
        doubtful = (host & _NEEDS_NVCC) | set(filter(_OTHER_FORMS.fullmatch, host))
        if found_words := (everything & _UNSUPPORTED) | doubtful:
            raise Fallback(f"{min(found_words)} where only nvcc understands it")
        for body in outline.macros.values():
            texts = {token.text for token in body}
            if "__global__" in texts or {"__device__", "{"} <= texts:
                raise Fallback("a macro that defines device code")
        if any("<<<" in {token.text for token in found.tokens} for found in self._device_roots):
            raise Fallback("a launch beside device code")

    def _name_namespaces(self) -> list[Edit]:
        """What is in an unnamed namespace could not be reached from the other half."""
        named = "inline namespace kernelsweep_unnamed"
        return [Edit(token.start, token.end, named) for token in self._outline.unnamed_namespaces]

    def _drop_includes(self, is_dropped: Callable[[str], object]) -> list[Edit]:
        includes = [(token, _INCLUDE.match(token.text)) for token in self._outline.directives]
        return [removal([token]) for token, found in includes if found and is_dropped(found[1])]


def _instantiation(number: int, instance: str) -> str:
    found = re.fullmatch(r"void (.*>)(\(.*\))", instance)
    if not found:
        raise Fallback(f"the kernel {instance}")
    return f"void* kernelsweep_instance_{number} = (void*)static_cast<void (*){found[2]}>(&{found[1]});"


def _words_in(texts: Iterable[str]) -> set[str]:
    return set(re.findall(r"[^\W\d]\w*", " ".join(texts)))


def rewrite_launches(tokens: Sequence[Token], kernels: Set[str], overloaded: Set[str]) -> list[Edit]:
    """Turns `kernel<<<grid, block>>>(arguments)` into plain C++, as nvcc does.

    g++ cannot tell a kernel from a function, so a use that could be either falls back to nvcc.
    """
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
            raise Fallback(f"a call to {token.text} that is not a launch")
    if launches != sum(token.text == "<<<" for token in tokens):
        raise Fallback("a launch of something other than a kernel's name")
    return edits


def _qualified_start(tokens: Sequence[Token], at: int) -> int:
    while at and tokens[at - 1].text == "::":
        at -= 2 if at > 1 and tokens[at - 2].kind == "word" and tokens[at - 2].text != "else" else 1
    return at


def _launch(tokens: Sequence[Token], start: int, opening: int) -> list[Edit]:
    at = opening + 1
    while [token.text for token in tokens[at : at + 4]] != [">", ">", ">", "("]:
        if at >= len(tokens) or tokens[at].text == ";":
            raise Fallback("a launch without an end")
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
