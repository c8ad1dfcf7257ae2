"""Compiles one .cu file as a host object and a device object."""

import re
from collections.abc import Sequence

from kernelsweep.evaluator.build.cache import digest
from kernelsweep.evaluator.build.diagnostics import first_error
from kernelsweep.evaluator.build.fast.flags import nvcc_flags
from kernelsweep.evaluator.build.fast.host import TYPES_HEADER, WHOLE_HEADER, HostCompiler, starts_with_header
from kernelsweep.evaluator.build.fast.tokens import compact
from kernelsweep.evaluator.build.importing.request import ExtensionRequest
from kernelsweep.evaluator.build.pool import OWN_HEADERS, CompileFailed, Fallback, together
from kernelsweep.evaluator.build.splitter.device_object import DeviceCompiler
from kernelsweep.evaluator.build.splitter.errors import ErrorFilter, survey_headers
from kernelsweep.evaluator.build.splitter.sides import TORCH_NAMESPACES
from kernelsweep.evaluator.build.splitter.split import Split
from kernelsweep.evaluator.build.stock.build import LINE_INFO, StockFlags
from kernelsweep.evaluator.build.toolchain import Toolchain

_HOST_PRELUDE = (OWN_HEADERS / "kernelsweep_cuda_host.h").read_text()
_ALWAYS = ("cassert", "cfloat", "climits", "cstdint", "cstdio", "limits", "math.h", "stdlib.h")
_WITH_STD = ("algorithm", "type_traits", "utility")
# Each header, and a pattern for the words that need it. One is used only if the stock build includes it too,
# since it adds overloads that could change what the code means.
_TORCH_FOR_DEVICE = {
    "c10/macros/Macros.h": ".",
    "c10/util/Half.h": ".",
    "c10/util/BFloat16.h": ".",
    "c10/util/BFloat16-math.h": ".",
    "c10/util/complex.h": "complex",
    "ATen/core/TensorAccessor.h": "Accessor",
}
_HALF_HEADERS = {"cuda_fp16.h": r"(?i)half|^(__h|h2)|^__nv_", "cuda_bf16.h": r"(?i)bfloat|^__nv_"}
# From this release on, a template kernel's stub is private to its object unless nvcc is told otherwise.
_PRIVATE_STUBS_SINCE = (12, 8)


class SplitUnit:
    def __init__(
        self, host: HostCompiler, tools: Toolchain, stock: StockFlags, request: ExtensionRequest, name: str
    ) -> None:
        text = request.files[name]
        if not starts_with_header(text, "types|extension|torch"):
            raise Fallback(f"{name} does not start with torch's headers")
        self._host, self.name = host, name
        self._header = WHOLE_HEADER if starts_with_header(text, "extension|torch") else TYPES_HEADER
        nvcc, self._flags = nvcc_flags(request.cuda_cflags, stock.nvcc)
        named = f"-DTORCH_EXTENSION_NAME={request.name}"
        nvcc += [named, LINE_INFO]
        if tools.cuda_version >= _PRIVATE_STUBS_SINCE:
            nvcc.append("-static-global-template-stub=false")
        self._device = DeviceCompiler(host, tools, nvcc)
        self._extra = [named, *stock.cxx, *(flag for flag in stock.nvcc if flag.startswith("-D"))]
        self._split = Split(text)
        self._stock_headers = survey_headers(host, tools, stock)
        self._errors = ErrorFilter(name, text, self._split, self._stock_headers, self._is_declared)
        self._host_prelude = _HOST_PRELUDE + _includes(_half_headers(self._split.host_words))
        self._host_text = self._split.host_text()
        self._host_source = self._host_prelude + compact(self._host_text)

    def check(self) -> None:
        # The host half lacks device-only names. Declaring them shows a clash with torch's headers.
        clashes = [
            f"void {name}(struct kernelsweep_probe);"
            for name in sorted(self._split.names_hidden_from_host - {"operator"})
        ]
        if errors := self._parse("\n".join(clashes)):
            real = self._errors.of_host(errors)
            raise (
                CompileFailed(real)
                if real
                else Fallback(f"g++ fails on the host half: {first_error(errors)}")
            )

    def check_device(self) -> None:
        self._device_object([])

    def compile_ahead(self) -> None:
        self._host.compile_ahead(self._host_source, self._flags, self._extra)

    def compile(self) -> list[bytes]:
        if not self._split.has_templates:
            return together(self._host_object, lambda: self._device_object([]))
        host_object = self._host_object()
        # The device object goes first: the linker keeps the first definition, and the host's is a stand-in.
        return [self._device_object(self._instances(host_object)), host_object]

    def _parse(self, ending: str) -> str | None:
        text = f'{self._host_prelude}#line 1 "{self.name}"\n{self._host_text}\n\n#line 1 "<probe>"\n{ending}'
        return self._host.first_errors(text, self._header, self._flags, self._extra)

    def _is_declared(self, name: str) -> bool:
        errors = (
            self._parse(f"#ifndef {name}\nnamespace kernelsweep_probe {{ using ::{name}; }}\n#endif") or ""
        )
        return not re.search(rf"^<probe>:.*'(::)?{name}' has not been declared", errors, re.MULTILINE)

    def _host_object(self) -> bytes:
        return self._host.compile(self._host_source, self._header, self._flags, self._extra)

    def _instances(self, host_object: bytes) -> list[str]:
        """The instances of template kernels that the host code uses, which nvcc must then compile."""

        def list_symbols() -> bytes:
            argv = ["sh", "-c", "nm --demangle a.o > out"]  # a tool's own output is cut when it is long
            _, listed = self._host.run("symbols", argv, {"a.o": host_object})
            if listed is None:
                raise Fallback("nm failed")
            return listed

        symbols = self._host.context.cached(digest("all symbols", host_object.hex()), list_symbols).decode()
        found = re.findall(r"^[\da-f ]+ [UW] (void (?:\w+::)*(\w+)<.*)$", symbols, re.MULTILINE)
        return sorted(symbol for symbol, name in found if name in self._split.kernel_names)

    def _device_object(self, instances: Sequence[str]) -> bytes:
        """Starts with the fewest headers that could do, since they are most of nvcc's time."""
        words = self._split.device_words(instances)
        needs_torch = words & TORCH_NAMESPACES or self._split.includes_torch_device_code
        levels = ["all"] if self._split.uses_namespace_std else ["torch" if needs_torch else "plain", "all"]
        for level in levels:
            try:
                return self._device.compile(self._device_text(words, instances, level))
            except CompileFailed as failure:
                output = str(failure)
            if real := self._errors.of_device(output, has_all_of_std=level == "all"):
                raise CompileFailed(real)
        raise Fallback(f"nvcc fails on the device half: {first_error(output)}")

    def _device_text(self, words: set[str], instances: Sequence[str], level: str) -> str:
        headers = [*_ALWAYS, *_WITH_STD * ("std" in words), *_half_headers(words)]
        aliases = ""
        if level == "all":
            headers += [*sorted(self._stock_headers.standard_headers), *_HALF_HEADERS, "cuda.h"]
        if level != "plain":
            for header, hint in _TORCH_FOR_DEVICE.items():
                if header in self._stock_headers.files and (
                    level == "all" or re.search(hint, " ".join(words))
                ):
                    headers.append(header)
            aliases = "namespace at { using namespace c10; }\nnamespace torch { using namespace at; }\n"
        body = self._split.device_text(instances, with_torch=level != "plain")
        tested = self._require_macros(self._split.tested_macros)
        return (
            f'{_includes(headers)}{aliases}{tested}#line 1 "{self.name}"\n{body}{self._require_macros(words)}'
        )

    def _require_macros(self, words: set[str]) -> str:
        """A word that is a macro in the stock build must be one here too."""
        names = sorted(words & self._stock_headers.macros - {"__CUDA_ARCH__"})
        return "".join(f"#ifndef {name}\n#error kernelsweep lacks {name}\n#endif\n" for name in names)


def _half_headers(words: set[str]) -> list[str]:
    return [header for header, hint in _HALF_HEADERS.items() if any(re.search(hint, word) for word in words)]


def _includes(headers: Sequence[str]) -> str:
    return "".join(f"#include <{header}>\n" for header in dict.fromkeys(headers))
