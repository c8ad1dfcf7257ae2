"""What torch's headers would have given a .cu file, learnt once from the preprocessor."""

import functools
import json
import re
from dataclasses import dataclass

from kernelsweep.evaluator.build.cache import digest
from kernelsweep.evaluator.build.host import HostCompiler
from kernelsweep.evaluator.build.pool import SETUP, Unsure
from kernelsweep.evaluator.build.stock import StockFlags
from kernelsweep.evaluator.build.toolchain import Toolchain

_PRELUDE = (
    "#include <torch/types.h>\n#include <cuda.h>\n#include <cuda_runtime.h>\n#include <torch/extension.h>\n"
)
_WORD = re.compile(r"\b[A-Za-z_]\w*")
_FILE_MARK = re.compile(r'^# \d+ "([^"]*)".*$', re.MULTILINE)


@dataclass(frozen=True)
class Survey:
    macros: frozenset[str]
    files: frozenset[str]  # each without the folders up to "include/"
    standard_headers: frozenset[str]
    cuda_only_words: frozenset[str]  # nvcc sees these, and g++ does not
    builtins: frozenset[str]  # functions that nvcc declares by itself


def survey_headers(host: HostCompiler, tools: Toolchain, stock: StockFlags) -> Survey:
    flags = [flag for flag in stock.nvcc if not flag.startswith("-gencode")]
    flags += [flag for flag in stock.nvcc if flag.startswith("-gencode")][:1]

    def preprocess(*argv: str) -> str:
        _, text = host.run(SETUP, [*argv, "-E", "unit.cu", "-o", "out"], {"unit.cu": _PRELUDE}, tools=tools)
        if text is None:
            raise Unsure("torch's headers do not pass the preprocessor")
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
def _parsed(stored: bytes) -> Survey:
    return Survey(**{name: frozenset(values) for name, values in json.loads(stored).items()})
