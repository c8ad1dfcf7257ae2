"""Describes the arguments of torch's JIT compiler as a request. Runs beside the submission."""

import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelsweep.evaluator.build.request import ANY_NAME, ExtensionRequest, is_cuda

# torch reads this as "the GPUs that are present", and a submission's `setdefault` leaves it alone.
NATIVE_ARCH = "native"
_MODULE_BY_MACRO = re.compile(r"PYBIND11_MODULE\s*\(\s*TORCH_EXTENSION_NAME\b")
INCLUDED_NAME = re.compile(r'^\s*#\s*include\s*["<]([^">\n]+)', re.MULTILINE)


def describe_call(call: Mapping[str, Any], own_folders: list[Path]) -> ExtensionRequest:
    """Paths under `own_folders` differ from runner to runner, so their contents stand in for them."""
    if call["is_standalone"] or call.get("with_sycl"):
        raise RuntimeError("Standalone executables and SYCL are not supported: build a C++ or CUDA library.")
    paths = [Path(source).absolute() for source in call["sources"]]
    sources = {path.name: _read(path) for path in paths}
    if len(sources) < len(paths):
        raise RuntimeError("The sources of one extension need different file names.")
    own_folders = [*own_folders, Path(tempfile.gettempdir())]
    search = [Path(path.strip()).absolute() for path in call["extra_include_paths"] or []]
    own = [path for path in search if any(path.is_relative_to(folder) for folder in own_folders)]
    headers = _included(sources, [*(path.parent for path in paths), *own])
    installed = [str(path) for path in search if path not in own]
    files = headers | sources
    arch_list = os.environ.get("TORCH_CUDA_ARCH_LIST") or NATIVE_ARCH
    with_cuda = any(map(is_cuda, sources)) if call["with_cuda"] is None else bool(call["with_cuda"])
    return ExtensionRequest(
        name=ANY_NAME if _any_name_will_do(str(call["name"]), files) else str(call["name"]),
        files=files,
        sources=list(sources),
        cflags=_flags(call["extra_cflags"]),
        cuda_cflags=_flags(call["extra_cuda_cflags"]),
        ldflags=_flags(call["extra_ldflags"]),
        include_paths=[".", *installed] if headers else installed,
        with_cuda=with_cuda,
        arch_list=arch_list if with_cuda and arch_list != NATIVE_ARCH else None,
    )


def _included(sources: Mapping[str, str], folders: list[Path]) -> dict[str, str]:
    found: dict[str, str] = {}
    pending = [(Path(), text) for text in sources.values()]
    while pending:
        parent, text = pending.pop()
        for included in INCLUDED_NAME.findall(text):
            for name in {os.path.normpath(parent / included), os.path.normpath(included)} - set(found):
                path = next((folder / name for folder in folders if (folder / name).is_file()), None)
                if path and not name.startswith(("/", "..")):
                    found[name] = _read(path)
                    pending.append((Path(name).parent, found[name]))
    return found


def _any_name_will_do(name: str, files: Mapping[str, str]) -> bool:
    rest = _MODULE_BY_MACRO.sub("", "\n".join(files.values()))
    uses_it = re.search("TORCH_EXTENSION_NAME|PYBIND11_MODULE|PYBIND11_PLUGIN|PyInit_", rest)
    return bool(re.fullmatch(r"\w+", name, re.ASCII)) and not uses_it


def _flags(flags: Any) -> list[str]:
    return [flag.strip() for flag in flags or [] if flag.strip()]


def _read(path: Path) -> str:
    return path.read_bytes().decode(errors="replace")
