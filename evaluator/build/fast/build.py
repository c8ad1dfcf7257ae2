"""The fast build: each source in parts that are compiled side by side and cached by content."""

import contextlib
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import TypeVar

from kernelsweep.evaluator.build.diagnostics import first_error
from kernelsweep.evaluator.build.fast.flags import HostFlags, cxx_flags, link_flags
from kernelsweep.evaluator.build.fast.host import WHOLE_HEADER, HostCompiler, starts_with_header
from kernelsweep.evaluator.build.fast.lean_header import LEAN_HEADER
from kernelsweep.evaluator.build.fast.unsplit import UnsplitUnit
from kernelsweep.evaluator.build.importing.request import INCLUDED_NAME, ExtensionRequest, is_cuda
from kernelsweep.evaluator.build.pool import BuildContext, CompileFailed, Fallback, together
from kernelsweep.evaluator.build.splitter.errors import survey_headers
from kernelsweep.evaluator.build.splitter.unit import SplitUnit
from kernelsweep.evaluator.build.stock.build import StockFlags, stock_flags
from kernelsweep.evaluator.build.toolchain import Toolchain, find_toolchain

T = TypeVar("T")

_MAX_SOURCES = 8
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]')
_ONCE = re.compile(r"^[ \t]*#[ \t]*pragma[ \t]+once\b.*", re.MULTILINE)
_FOLDER_FLAG = re.compile(r"-I/[\w/+.-]+")
_DEEPEST = 8
_MAX_CHARS = 4 << 20


def build_fast(
    context: BuildContext,
    tools: Toolchain,
    request: ExtensionRequest,
    arch_list: str,
    readable: Sequence[Path] = (),
) -> bytes:
    """Raises CompileFailed only for an error that the stock build has too, and otherwise Fallback."""
    flat = flattened(request)
    try:
        return _build(context, tools, flat, arch_list, readable)
    except CompileFailed as failure:
        if request.include_paths or flat != request:  # the error may come from how we inlined its headers
            raise Fallback(f"an error beside headers of its own: {first_error(str(failure))}") from None
        raise


def _build(
    context: BuildContext,
    tools: Toolchain,
    request: ExtensionRequest,
    arch_list: str,
    readable: Sequence[Path],
) -> bytes:
    if len(request.sources) > _MAX_SOURCES:
        raise Fallback("many sources")
    if not re.fullmatch(r"\w+", request.name, re.ASCII):
        raise Fallback("a name that is not an identifier")
    host = _host_compiler(context)
    stock = stock_flags(context, tools, arch_list)
    linking = [*link_flags(request.ldflags), *stock.link]
    units: list[Unit] = []

    def unit_of(name: str) -> Unit:
        needs_library = uses_folders(request.files[name], request.include_paths)
        if not (is_cuda(name) and request.with_cuda):
            if needs_library:
                raise Fallback(f"{name} includes a library's headers")
            return CppUnit(host, stock, request, name)
        if not needs_library:
            with contextlib.suppress(Fallback):
                return SplitUnit(host, tools, stock, request, name)
        return UnsplitUnit(host, tools, stock, request, name, readable)

    def check(name: str) -> Callable[[], None]:
        def run() -> None:
            units.append(unit := unit_of(name))
            together(unit.check, unit.compile_ahead)

        return run

    try:
        _gather([check(name) for name in request.sources])
    except CompileFailed as failure:
        raise _with_device_errors(failure, units) from None
    units.sort(key=lambda unit: request.sources.index(unit.name))
    return host.link(
        [made for part in _gather([unit.compile for unit in units]) for made in part], linking, tools
    )


def prepare_fast(context: BuildContext, tools: Toolchain, arch_list: str) -> None:
    """Makes the precompiled headers and the bindings, which most builds need."""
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
            raise Fallback(f"{name} does not start with torch/extension.h")
        self.name = name
        self._host = host
        self._text = f'#line 1 "{name}"\n{request.files[name]}'
        self._flags = cxx_flags(request.cflags, host.stock)
        self._extra = [f"-DTORCH_EXTENSION_NAME={request.name}", *stock.cxx]

    def check(self) -> None:
        if errors := self._host.first_errors(self._text, WHOLE_HEADER, self._flags, self._extra):
            raise CompileFailed(errors)

    def compile_ahead(self) -> None:
        self._host.compile_ahead(self._text, self._flags, self._extra)

    def compile(self) -> list[bytes]:
        return [self._host.compile(self._text, WHOLE_HEADER, self._flags, self._extra, is_whole_file=True)]


Unit = CppUnit | SplitUnit | UnsplitUnit


def _host_compiler(context: BuildContext) -> HostCompiler:
    tools = find_toolchain(with_cuda=False)
    if not tools.is_gcc:
        raise Fallback("a compiler other than g++")
    return HostCompiler(context, tools, stock_flags(context, tools, "").cxx)


def _gather(tasks: Sequence[Callable[[], T]]) -> list[T]:
    """Runs them side by side. CompileFailed wins over Fallback, since the stock build would fail too."""
    raised: list[Exception] = []

    def attempt(task: Callable[[], T]) -> Callable[[], list[T]]:
        def run() -> list[T]:
            try:
                return [task()]
            except (CompileFailed, Fallback) as error:
                raised.append(error)
                return []

        return run

    results = together(*map(attempt, tasks))
    if errors := sorted(str(error) for error in raised if isinstance(error, CompileFailed)):
        raise CompileFailed("\n".join(errors))
    if raised:
        raise raised[0]
    return [result for (result,) in results]


def _with_device_errors(failure: CompileFailed, units: Sequence[Unit]) -> CompileFailed:
    """Adds the kernels' errors to the host code's. It takes a second, and may save the model a turn."""
    outputs = [str(failure)]
    for unit in units:
        try:
            if isinstance(unit, SplitUnit):
                unit.check_device()
        except CompileFailed as more:
            outputs.insert(0, str(more))
        except Fallback:
            continue
    return CompileFailed("\n".join(outputs))


def flattened(request: ExtensionRequest) -> ExtensionRequest:
    """The submission's own headers are written out where they are included, and -I flags join the folders."""
    files = {name: _expand(request.files, name, set(), 0) for name in request.sources}
    folders = [folder for folder in request.include_paths if os.path.isabs(folder)]
    folders += [flag[2:] for flag in request.cuda_cflags if _FOLDER_FLAG.fullmatch(flag)]
    flags = [flag for flag in request.cuda_cflags if not _FOLDER_FLAG.fullmatch(flag)]
    return request.model_copy(update={"files": files, "include_paths": folders, "cuda_cflags": flags})


def uses_folders(text: str, folders: list[str]) -> bool:
    return any(
        os.path.isfile(f"{folder}/{name}") for folder in folders for name in INCLUDED_NAME.findall(text)
    )


def _expand(files: dict[str, str], name: str, once: set[str], depth: int) -> str:
    if depth > _DEEPEST:
        raise Fallback("headers that include each other")
    if depth and _ONCE.search(files[name]):
        once.add(name)
    lines, room = (_ONCE.sub("", files[name]) if depth else files[name]).split("\n"), _MAX_CHARS
    for at, line in enumerate(lines):
        if found := _INCLUDE.match(line):
            places = (os.path.normpath(PurePosixPath(name).parent / found[1]), os.path.normpath(found[1]))
            if (own := next((place for place in places if place in files), None)) in once:
                lines[at] = ""
            elif own:
                text = _expand(files, own, once, depth + 1)
                lines[at] = f'#line 1 "{own}"\n{text}\n#line {at + 2} "{name}"{line[found.end() :]}'
                if (room := room - len(text)) < 0:
                    raise Fallback("headers that are included too often")
    return "\n".join(lines)
