"""The fast build: each source in parts that are compiled side by side and cached by content."""

import functools
import re
from collections.abc import Callable

from kernelsweep.evaluator.build.flags import HostFlags, cxx_flags, link_flags
from kernelsweep.evaluator.build.host import LEAN_HEADER, WHOLE_HEADER, HostCompiler
from kernelsweep.evaluator.build.outcome import Rejected, Unsure
from kernelsweep.evaluator.build.request import ExtensionRequest, is_cuda
from kernelsweep.evaluator.build.stock import stock_flags
from kernelsweep.evaluator.build.toolchain import Toolchain, find_toolchain
from kernelsweep.evaluator.build.workshop import Effort, together

_STARTS_WITH_TORCH = re.compile(r"(\s|//.*\n|#include *<[\w./]+>)*?#include *<torch/(extension|torch)\.h>")


def build_fast(effort: Effort, tools: Toolchain, request: ExtensionRequest, arch_list: str) -> bytes:
    """Raises Rejected only for an error that the stock build has too, and Unsure for any other trouble."""
    if request.include_paths or len(request.files) > len(request.sources):
        raise Unsure("headers of its own")
    host = host_compiler(effort)
    stock = stock_flags(effort, tools, arch_list)
    linking = [*link_flags(request.ldflags), *stock.link]
    extra = [f"-DTORCH_EXTENSION_NAME={request.name}", *stock.cxx]
    if not re.fullmatch(r"\w+", request.name, re.ASCII):
        raise Unsure("a name that is not an identifier")
    parts: list[Callable[[], list[bytes]]] = []
    for name in request.sources:
        if is_cuda(name):
            raise Unsure("CUDA")
        flags = cxx_flags(request.cflags, host.stock)
        parts.append(_parsed_cpp(host, name, request.files[name], flags, extra))
    return host.link([made for part in together(*parts) for made in part], linking)


def prepare_fast(effort: Effort, tools: Toolchain, arch_list: str) -> None:
    """Makes what most builds will need."""
    host = host_compiler(effort)
    optimised = HostFlags(code=("-O3",)).for_header
    together(
        host.binding,
        lambda: host.precompiled(LEAN_HEADER, []),
        lambda: host.precompiled(LEAN_HEADER, optimised),
        lambda: stock_flags(effort, tools, arch_list),
    )


def host_compiler(effort: Effort) -> HostCompiler:
    tools = find_toolchain(with_cuda=False)
    if not tools.is_gcc:
        raise Unsure("a compiler other than g++")
    return HostCompiler(effort, tools, stock_flags(effort, tools, "").cxx)


def _parsed_cpp(
    host: HostCompiler, name: str, text: str, flags: HostFlags, extra: list[str]
) -> Callable[[], list[bytes]]:
    if not name.endswith((".cpp", ".cc", ".cxx")) or not _STARTS_WITH_TORCH.match(text):
        raise Unsure(f"{name} does not start with torch/extension.h")
    text = f'#line 1 "{name}"\n{text}'
    if errors := host.first_errors(text, WHOLE_HEADER, flags, extra):
        # The parser ran without the flags that shape code, and those define macros.
        if flags.code and re.search(r"^\s*#\s*if|\b_(_[A-Z]|OPENMP)", text, re.MULTILINE):
            raise Unsure("an error that may depend on the flags")
        raise Rejected(errors)
    compile_it = functools.partial(host.compile, text, WHOLE_HEADER, flags, extra)
    return lambda: [compile_it()]
