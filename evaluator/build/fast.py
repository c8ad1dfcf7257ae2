"""The fast build: each source in parts that are compiled side by side and cached by content."""

import contextlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from kernelsweep.evaluator.build.cuda import CudaUnit
from kernelsweep.evaluator.build.diagnostics import first_error
from kernelsweep.evaluator.build.flags import HostFlags, cxx_flags, link_flags
from kernelsweep.evaluator.build.host import WHOLE_HEADER, HostCompiler, starts_with_header
from kernelsweep.evaluator.build.lean import LEAN_HEADER
from kernelsweep.evaluator.build.own_headers import flattened, uses_folders
from kernelsweep.evaluator.build.pool import BuildContext, Rejected, Unsure, together
from kernelsweep.evaluator.build.request import ExtensionRequest, is_cuda
from kernelsweep.evaluator.build.stock import StockFlags, stock_flags
from kernelsweep.evaluator.build.survey import survey_headers
from kernelsweep.evaluator.build.toolchain import Toolchain, find_toolchain
from kernelsweep.evaluator.build.whole import WholeUnit

T = TypeVar("T")

_MAX_SOURCES = 8


def build_fast(
    context: BuildContext,
    tools: Toolchain,
    request: ExtensionRequest,
    arch_list: str,
    readable: Sequence[Path] = (),
) -> bytes:
    """Raises Rejected only for an error that the stock build has too, and Unsure for any other trouble."""
    flat = flattened(request)
    try:
        return _build(context, tools, flat, arch_list, readable)
    except Rejected as rejection:
        if request.include_paths or flat != request:
            raise Unsure(f"an error beside headers of its own: {first_error(str(rejection))}") from None
        raise


def _build(
    context: BuildContext,
    tools: Toolchain,
    request: ExtensionRequest,
    arch_list: str,
    readable: Sequence[Path],
) -> bytes:
    if len(request.sources) > _MAX_SOURCES:
        raise Unsure("many sources")
    if not re.fullmatch(r"\w+", request.name, re.ASCII):
        raise Unsure("a name that is not an identifier")
    host = _host_compiler(context)
    stock = stock_flags(context, tools, arch_list)
    linking = [*link_flags(request.ldflags), *stock.link]
    units: list[Unit] = []

    def unit_of(name: str) -> Unit:
        needs_library = uses_folders(request.files[name], request.include_paths)
        if not (is_cuda(name) and request.with_cuda):
            if needs_library:
                raise Unsure(f"{name} includes a library's headers")
            return CppUnit(host, stock, request, name)
        if not needs_library:
            with contextlib.suppress(Unsure):
                return CudaUnit(host, tools, stock, request, name)
        return WholeUnit(host, tools, stock, request, name, readable)

    def check(name: str) -> Callable[[], None]:
        def run() -> None:
            units.append(unit := unit_of(name))
            together(unit.check, unit.compile_ahead)

        return run

    try:
        _gather([check(name) for name in request.sources])
    except Rejected as rejection:
        raise _with_device_errors(rejection, units) from None
    units.sort(key=lambda unit: request.sources.index(unit.name))
    return host.link(
        [made for part in _gather([unit.compile for unit in units]) for made in part], linking, tools
    )


def prepare_fast(context: BuildContext, tools: Toolchain, arch_list: str) -> None:
    """Makes what most builds will need."""
    host = _host_compiler(context)
    stock = stock_flags(context, tools, arch_list)
    together(
        host.binding,
        lambda: host.precompiled(LEAN_HEADER, []),
        lambda: host.precompiled(LEAN_HEADER, HostFlags(code=("-O3",)).for_header),
        lambda: tools.cuda_home and survey_headers(host, tools, stock),
    )


class CppUnit:
    def __init__(self, host: HostCompiler, stock: StockFlags, request: ExtensionRequest, name: str) -> None:
        if not name.endswith((".cpp", ".cc", ".cxx")) or not starts_with_header(
            request.files[name], "extension|torch"
        ):
            raise Unsure(f"{name} does not start with torch/extension.h")
        self.name = name
        self._host = host
        self._text = f'#line 1 "{name}"\n{request.files[name]}'
        self._flags = cxx_flags(request.cflags, host.stock)
        self._extra = [f"-DTORCH_EXTENSION_NAME={request.name}", *stock.cxx]

    def check(self) -> None:
        if errors := self._host.first_errors(self._text, WHOLE_HEADER, self._flags, self._extra):
            raise Rejected(errors)

    def compile_ahead(self) -> None:
        self._host.compile_ahead(self._text, self._flags, self._extra)

    def compile(self) -> list[bytes]:
        return [self._host.compile(self._text, WHOLE_HEADER, self._flags, self._extra, is_whole_file=True)]


Unit = CppUnit | CudaUnit | WholeUnit


def _host_compiler(context: BuildContext) -> HostCompiler:
    tools = find_toolchain(with_cuda=False)
    if not tools.is_gcc:
        raise Unsure("a compiler other than g++")
    return HostCompiler(context, tools, stock_flags(context, tools, "").cxx)


def _gather(tasks: Sequence[Callable[[], T]]) -> list[T]:
    """A sure error in one part settles the build, whatever the doubts about another."""
    troubles: list[Exception] = []

    def attempt(task: Callable[[], T]) -> Callable[[], list[T]]:
        def run() -> list[T]:
            try:
                return [task()]
            except (Rejected, Unsure) as trouble:
                troubles.append(trouble)
                return []

        return run

    results = together(*map(attempt, tasks))
    if errors := sorted(str(trouble) for trouble in troubles if isinstance(trouble, Rejected)):
        raise Rejected("\n".join(errors))
    if troubles:
        raise troubles[0]
    return [result for (result,) in results]


def _with_device_errors(rejection: Rejected, units: Sequence[Unit]) -> Rejected:
    """A second of nvcc may save the model a turn."""
    outputs = [str(rejection)]
    for unit in units:
        try:
            if isinstance(unit, CudaUnit):
                unit.check_device()
        except Rejected as more:
            outputs.insert(0, str(more))
        except Unsure:
            continue
    return Rejected("\n".join(outputs))
