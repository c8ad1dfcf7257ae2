"""Imports a submission in a runner, and serves its extensions without compiling anything.

torch's own `load_inline` and `load` still check their arguments and write their sources. Only
the step that would run the compilers is replaced.
"""

import importlib.util
import inspect
import os
import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.utils import cpp_extension

from kernelsweep.evaluator.build.causes import compiler_cause
from kernelsweep.evaluator.build.importing.request import ANY_NAME, INCLUDED_NAME, ExtensionRequest, is_cuda
from kernelsweep.evaluator.build.importing.staging import error_path, library_path
from kernelsweep.evaluator.devices.torch_internals import demangle
from kernelsweep.evaluator.records.atomic_files import write_atomically
from kernelsweep.evaluator.records.verdict import Cause

SUBMISSION_FILE = "submission.py"
_MAX_MESSAGE_CHARS = 6000
_MAX_FRAMES = 6
_JIT_SIGNATURE = inspect.signature(cpp_extension._jit_compile)

OnMissing = Callable[[dict[str, Any]], object]
OnLoaded = Callable[[ModuleType], None]
# torch reads this as "the GPUs that are present", and a submission's `setdefault` leaves it alone.
NATIVE_ARCH = "native"
_MODULE_BY_MACRO = re.compile(r"PYBIND11_MODULE\s*\(\s*TORCH_EXTENSION_NAME\b")


@dataclass
class ExtensionCalls:
    """What this process's calls of `load_inline` and `load` have loaded or raised."""

    folder: Path | None = None  # the submission's
    loaded: dict[str, ModuleType | str] = field(default_factory=dict)
    failures: dict[Exception, Cause] = field(default_factory=dict)


extension_calls = ExtensionCalls()


def import_submission(
    source: str,
    namespace: Mapping[str, Any],
    folder: Path,
    on_missing: OnMissing,
    on_loaded: OnLoaded | None = None,
) -> ModuleType:
    """`on_missing` gets the request for an extension that is not built. It must stage that, or not return."""
    extension_calls.folder = folder
    _replace_compiler(folder, on_missing, on_loaded)
    path = folder / SUBMISSION_FILE
    # Triton reads a kernel's text from its file, which all of a job's ranks write at once.
    write_atomically(path, source.encode(), sync=False)
    module = ModuleType(path.stem)
    vars(module).update({name: value for name, value in namespace.items() if not name.startswith("__")})
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    return module


def loaded_module_names() -> set[str]:
    """The `__module__` of every function that the submission's extensions define."""
    return {module.__name__ for module in extension_calls.loaded.values() if isinstance(module, ModuleType)}


def describe_exception(error: BaseException, compiler_said: str | None = None) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_own_file(frame.filename)]
    places = [
        (frame.filename, frame.lineno, f", in {frame.name}", frame.line) for frame in frames[-_MAX_FRAMES:]
    ]
    message = str(error)
    if isinstance(error, SyntaxError) and is_own_file(error.filename or ""):
        places.append((error.filename or "", error.lineno, "", error.text))
        message = error.msg
    lines = [
        f"{_own_name(file)}, line {number}{scope}\n    {(text or '').strip()[:200]}"
        for file, number, scope, text in places
    ]
    if isinstance(error.__cause__, Exception) and not message.strip().endswith(str(error.__cause__).strip()):
        message += f"\nCaused by {type(error.__cause__).__name__}: {error.__cause__}"
    message = compiler_said or message
    lines.append(f"{type(error).__name__}: {message[:_MAX_MESSAGE_CHARS]}".removesuffix(": "))
    return "\n".join(lines).encode(errors="replace").decode()


def is_own_file(name: str) -> bool:
    """Whether it is the submission, or a module that the submission wrote beside itself."""
    return _own_name(name) is not None


def _own_name(name: str) -> str | None:
    path = Path(name)
    return (
        str(path.relative_to(extension_calls.folder))
        if extension_calls.folder and path.is_relative_to(extension_calls.folder)
        else None
    )


def _replace_compiler(folder: Path, on_missing: OnMissing, on_loaded: OnLoaded | None) -> None:
    own_folders = [folder, Path.cwd(), Path.home()]

    def jit_compile(*args: Any, **kwargs: Any) -> ModuleType | str:
        call = _JIT_SIGNATURE.bind(*args, **kwargs).arguments
        try:
            request = describe_call(call, own_folders)
            if request.key not in extension_calls.loaded:
                loaded = extension_calls.loaded[request.key] = _load(request, call, folder, on_missing)
                if on_loaded and isinstance(loaded, ModuleType):
                    on_loaded(loaded)
        except Exception as error:
            unlinked = isinstance(error, ImportError | OSError)
            extension_calls.failures[error] = "link error" if unlinked else compiler_cause(str(error))
            raise
        return extension_calls.loaded[request.key]

    os.environ["TORCH_EXTENSIONS_DIR"] = str(folder / "sources")
    os.environ["TORCH_CUDA_ARCH_LIST"] = NATIVE_ARCH
    vars(cpp_extension).update(
        _jit_compile=jit_compile,
        # Both would write into torch's installation.
        _check_and_build_extension_h_precompiler_headers=lambda *_, **__: None,
        remove_extension_h_precompiler_headers=lambda: None,
    )


def _load(
    request: ExtensionRequest, call: Mapping[str, Any], folder: Path, on_missing: OnMissing
) -> ModuleType | str:
    library, error = library_path(folder, request.key), error_path(folder, request.key)
    if not library.exists() and not error.exists():
        on_missing(request.model_dump())
    if error.exists():
        said = error.read_text(encoding="utf-8").replace(ANY_NAME, str(call["name"]))
        raise RuntimeError(f"Error building extension '{call['name']}':\n{said}")
    try:
        return open_library(library, request, call["is_python_module"])
    except (ImportError, OSError) as failure:
        raise type(failure)(_explain_loading(failure, library, call["name"])) from None


def _explain_loading(failure: Exception, library: Path, name: str) -> str:
    said = f"{failure}: {failure.__cause__}" if failure.__cause__ else str(failure)
    if undefined := re.search(r"undefined symbol: (\w+)", said):
        symbol = demangle(undefined[1])
        return f"Error loading extension '{name}': {symbol} is declared but never defined."
    if "module export function" in said:
        advice = "Pass `functions`, or write PYBIND11_MODULE(TORCH_EXTENSION_NAME, m)."
        return f"Extension '{name}' defines no Python module of that name. {advice}"
    return said.replace(str(library), name)


def open_library(library: Path, request: ExtensionRequest, is_python_module: bool) -> ModuleType | str:
    if not is_python_module:
        torch.ops.load_library(str(library))
        return str(library)
    # Python finds the entry point by the last part of the name. The first keeps extensions apart.
    spec = importlib.util.spec_from_file_location(f"extension_{request.key[:8]}.{request.name}", library)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def describe_call(call: Mapping[str, Any], own_folders: list[Path]) -> ExtensionRequest:
    """Paths under `own_folders` differ between runners, so the request holds those files' contents."""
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
