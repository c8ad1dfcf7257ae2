"""A .cu file that cannot be split: nvcc takes it whole, with only those of torch's headers that it uses."""

import re
from collections.abc import Sequence
from pathlib import Path

from kernelsweep.evaluator.build.diagnostics import first_error
from kernelsweep.evaluator.build.fast.flags import nvcc_flags
from kernelsweep.evaluator.build.fast.host import HostCompiler
from kernelsweep.evaluator.build.fast.lean_header import LEAN_HEADER, UMBRELLA, leanest_version
from kernelsweep.evaluator.build.importing.request import ExtensionRequest
from kernelsweep.evaluator.build.pool import OWN_HEADERS, Fallback
from kernelsweep.evaluator.build.stock.build import LINE_INFO, StockFlags
from kernelsweep.evaluator.build.toolchain import Toolchain

_OPERATOR = re.compile(r"\b(?:torch|at)\s*::\s*(\w+?)(?:_outf?)?\s*\(")
_WITH_PYTHON = re.compile(r"torch/extension\.h")


class UnsplitUnit:
    """Its errors are left to the stock build, since they may come from a header that was left out."""

    def __init__(
        self,
        host: HostCompiler,
        tools: Toolchain,
        stock: StockFlags,
        request: ExtensionRequest,
        name: str,
        readable: Sequence[Path],
    ) -> None:
        self._host, self._tools, self.name, self._readable = host, tools, name, readable
        self._text = _with_few_headers(request.files[name])
        flags, _ = nvcc_flags(request.cuda_cflags, stock.nvcc)
        search = [f"-I{folder}" for folder in (*request.include_paths, OWN_HEADERS)]
        self._flags = [f"-DTORCH_EXTENSION_NAME={request.name}", *search, *flags, LINE_INFO]

    def check(self) -> None:
        """There is no quick check, because g++ cannot parse the file."""

    def compile_ahead(self) -> None:
        """With no check to overlap, nothing is gained by starting early."""

    def compile(self) -> list[bytes]:
        argv = [self._tools.nvcc, *self._flags, "-c", self.name, "-o", "out"]
        ended, made = self._host.run("whole file", argv, {self.name: self._text}, self._readable, self._tools)
        if made is None:
            raise Fallback(f"nvcc fails on {self.name} with few headers: {first_error(ended.output)}")
        return [made]


def _with_few_headers(text: str) -> str:
    if not UMBRELLA.search(text):
        return text
    if (lean := leanest_version(text, numbered=True)) is None:
        raise Fallback("a file that needs both nvcc and all of torch's headers")
    operators = "".join(
        f"#if __has_include(<ATen/ops/{name}.h>)\n#include <ATen/ops/{name}.h>\n#endif\n"
        for name in sorted(set(_OPERATOR.findall(text)))
    )
    python = "" if _WITH_PYTHON.search(text) else "#define KERNELSWEEP_NO_PYTHON\n"
    return f"#define AT_PER_OPERATOR_HEADERS\n{python}#include <{LEAN_HEADER}>\n{operators}{lean}"
