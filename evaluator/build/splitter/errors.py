"""Tells which errors in one half of a split file the stock build would report too.

Each half lacks headers and declarations that the stock build has. An error that such a gap could cause is not
shown to the model: the stock build is run instead.
"""

import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from kernelsweep.evaluator.build.cache import digest
from kernelsweep.evaluator.build.diagnostics import Diagnostic, parse_diagnostics
from kernelsweep.evaluator.build.fast.host import HostCompiler
from kernelsweep.evaluator.build.pool import SETUP, Fallback
from kernelsweep.evaluator.build.splitter.sides import TORCH_NAMESPACES
from kernelsweep.evaluator.build.splitter.split import Split
from kernelsweep.evaluator.build.stock.build import StockFlags
from kernelsweep.evaluator.build.toolchain import Toolchain

_UNDECLARED_ON_HOST = re.compile(
    r"was not declared|is not a member of|has not been declared|does not name a type"
)
_WRONG_ON_HOST = re.compile(
    r"has no member named|cannot convert|invalid conversion|too (few|many) arguments|no matching function"
    r"|redeclaration of|conflicting declaration|redefinition of|assignment of read-only|no match for"
    r"|conversion from .* to non-scalar|request for member|invalid operands|is ambiguous|expected '[;,)]'"
)
_UNDEFINED_ON_DEVICE = re.compile(r'identifier "(\w+)" is undefined$')
_MAY_LACK_A_HEADER = re.compile(
    r"has no member|not a template|followed by|incomplete|not a type name|must be a namespace"
    r"|no storage class|explicit type is missing|#error|No such file|expected a declaration"
)
_MISSING_HEADER = re.compile(r"(\S+): No such file or directory$")
_FOUND_BY_NVCC_ALONE = ("cub/", "cuda/", "nv/", "thrust/")
_ASSEMBLER = re.compile(r"^ptxas .*\berror +:", re.MULTILINE)
_PRELUDE = (
    "#include <torch/types.h>\n#include <cuda.h>\n#include <cuda_runtime.h>\n#include <torch/extension.h>\n"
)
_WORD = re.compile(r"\b[A-Za-z_]\w*")
_FILE_MARK = re.compile(r'^# \d+ "([^"]*)".*$', re.MULTILINE)


@dataclass(frozen=True)
class StockHeaders:
    """What torch's headers give a .cu file in the stock build. The preprocessor is asked once."""

    macros: frozenset[str]
    files: frozenset[str]  # each without the folders up to "include/"
    standard_headers: frozenset[str]
    cuda_only_words: frozenset[str]  # nvcc sees these, and g++ does not
    builtins: frozenset[str]  # functions that nvcc declares by itself


def survey_headers(host: HostCompiler, tools: Toolchain, stock: StockFlags) -> StockHeaders:
    flags = [flag for flag in stock.nvcc if not flag.startswith("-gencode")]
    flags += [flag for flag in stock.nvcc if flag.startswith("-gencode")][:1]

    def preprocess(*argv: str) -> str:
        _, text = host.run(SETUP, [*argv, "-E", "unit.cu", "-o", "out"], {"unit.cu": _PRELUDE}, tools=tools)
        if text is None:
            raise Fallback("torch's headers do not pass the preprocessor")
        return text.decode(errors="replace")

    def make() -> bytes:
        for_nvcc = preprocess(tools.nvcc, *flags, "-Xcompiler=-dD")
        for_gcc = preprocess(tools.cxx, *stock.cxx, "-dD", "-x", "c++")
        return json.dumps(_compare(for_nvcc, for_gcc)).encode()

    return _parsed(host.context.cached(digest("survey", tools.fingerprint, flags, _PRELUDE), make))


def _compare(for_nvcc: str, for_gcc: str) -> dict[str, list[str]]:
    _, *pieces = _FILE_MARK.split(for_nvcc)
    paths, texts = pieces[::2], pieces[1::2]
    built_in = "".join(text for path, text in zip(paths, texts, strict=True) if "/crt/" in path)
    macros: set[str] = set()
    for verb, name in re.findall(r"^#(define|undef) (\w+)", for_nvcc, re.MULTILINE):
        (macros.add if verb == "define" else macros.discard)(name)
    found = {
        "macros": macros,
        "files": {path.rpartition("include/")[2] for path in paths},
        "standard_headers": {
            name[1] for path in paths if (name := re.search(r"/c\+\+/(?:[\d.]+/)?(\w+)$", path))
        },
        "cuda_only_words": set(_WORD.findall("".join(texts))) - set(_WORD.findall(for_gcc)),
        "builtins": set(re.findall(r"(\w+)\(", built_in)),
    }
    return {name: sorted(values) for name, values in found.items()}


@functools.lru_cache(maxsize=4)
def _parsed(stored: bytes) -> StockHeaders:
    return StockHeaders(**{name: frozenset(values) for name, values in json.loads(stored).items()})


@dataclass(frozen=True)
class ErrorFilter:
    """`of_host` and `of_device` give the real errors in a compiler's output, or None if it has none."""

    name: str
    text: str
    split: Split
    stock_headers: StockHeaders
    is_declared: Callable[[str], bool]  # by the real headers, at global scope

    def of_host(self, output: str) -> str | None:
        return self._real_part(output, self._is_real_on_host)

    def of_device(self, output: str, has_all_of_std: bool) -> str | None:
        if _ASSEMBLER.search(output):
            return output  # it got as far as ptxas, so no missing header is to blame
        return self._real_part(output, lambda error: self._is_real_on_device(error, has_all_of_std))

    def _real_part(self, output: str, is_real: Callable[[Diagnostic], bool]) -> str | None:
        """The output up to the first doubtful error, from which the later ones might follow."""
        kept, errors = [], 0
        for line in output.splitlines():
            error = next((found for found in parse_diagnostics(line) if found.kind == "error"), None)
            if error and not (error.file == self.name and is_real(error)):
                break
            errors += bool(error)
            kept.append(line)
        return "\n".join(kept) if errors else None

    def _is_real_on_host(self, error: Diagnostic) -> bool:
        if missing := _MISSING_HEADER.match(error.text):
            return not missing[1].startswith(_FOUND_BY_NVCC_ALONE)
        if "(*)(" in error.text:
            return False  # a kernel as an argument, which the runtime accepts in more ways under nvcc
        said = _words(error.text)
        subject = re.search(r"'(?:\w+::)*(\w+)", error.text)
        if (said | self._words_at(error)) & self.stock_headers.cuda_only_words or "kernelsweep" in error.text:
            return False
        if said & {"__half", "__half2", "__nv_bfloat16", "__cudaPushCallConfiguration"}:
            return False
        name = subject[1] if subject else ""
        if name in self.stock_headers.builtins - {"int", "float", "void", "const", "double", "long"}:
            return False
        if _UNDECLARED_ON_HOST.search(error.text):
            return not self.split.hides_headers_from_host and name not in self.split.names_hidden_from_host
        return bool(_WRONG_ON_HOST.search(error.text))

    def _is_real_on_device(self, error: Diagnostic, has_all_of_std: bool) -> bool:
        words = self._words_at(error) | _words(error.text)
        if words & {*TORCH_NAMESPACES, "thrust"} or "kernelsweep" in error.text:
            return False
        if undefined := _UNDEFINED_ON_DEVICE.match(error.text):
            name = undefined[1]
            known = self.stock_headers.cuda_only_words | self.stock_headers.macros | self.split.declared_names
            return name not in known and not self.is_declared(name)
        if "std" in words:
            return has_all_of_std
        return not _MAY_LACK_A_HEADER.search(error.text)

    def _words_at(self, error: Diagnostic) -> set[str]:
        return self.split.expand(
            _words("".join(self.text.split("\n")[error.line - 1 : error.line]).split("//")[0])
        )


def _words(text: str) -> set[str]:
    return set(re.findall(r"\b[A-Za-z_]\w*", text))
