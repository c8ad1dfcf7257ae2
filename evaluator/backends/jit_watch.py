"""Notes the kernels that are compiled in this process, whose they are and in which language.

Triton and the CUDA driver are watched here. Each other compiler is watched by its backend's `watch`.
"""

import ast
import contextlib
import ctypes
import gc
import importlib
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from kernelsweep.evaluator.backends import hooks
from kernelsweep.evaluator.backends.hooks import after_call

_KERNEL_LOOKUPS = ("cuModuleGetFunction", "cuLibraryGetKernel")
# These modules load a kernel on their caller's behalf, so they are skipped to find who owns it.
_LOADERS = ("torch.cuda", "numba", "cuda.", "ctypes", __name__, hooks.__name__)


class JitWatch:
    """`folder` holds every file that the submission can write."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._kernels: dict[str, bool] = {}
        self._own_bodies: dict[str, str] = {}  # of Triton functions, with the language of each
        self.languages: dict[str, str] = {}
        #: Triton functions in the submission's files, by their source text.
        self.triton_functions: dict[str, Any] = {}
        #: Each package that generates Triton code, and its language.
        self.triton_generators: dict[str, str] = {}
        with contextlib.suppress(ImportError):
            self._watch_triton()
        with contextlib.suppress(ImportError):
            self._watch_cuda_bindings()
        after_call(ctypes.CDLL, "__getitem__", self._on_symbol)

    def kernels(self) -> dict[str, bool]:
        # CuPy calls the driver from compiled code, so its kernels are found by the objects that hold them.
        if cupy := sys.modules.get("cupy"):
            for name in {each.name for each in gc.get_objects() if type(each) is cupy.RawKernel}:
                self.note(name, "cuda", own=True)
        return self._kernels

    def note(self, name: str, language: str, own: bool) -> None:
        """A name is the submission's only if no other kernel has it, since a trace gives only names."""
        self._kernels[name] = own and self._kernels.get(name, True)
        self.languages.setdefault(name, language)  # the driver notes it again later, as cuda

    def is_own_file(self, name: str) -> bool:
        """Code that `exec` made has no file, and counts as the submission's."""
        return Path(name).absolute().is_relative_to(self._folder) or not os.path.exists(name)

    def _watch_triton(self) -> None:
        from triton.compiler import CompiledKernel
        from triton.runtime import JITFunction

        def defined(_: None, function: Any, *args: Any, **kwargs: Any) -> None:
            if self.is_own_file(function.fn.__code__.co_filename) and not _is_inductors(function):
                self.triton_functions[function.src] = function
                language = self._own_bodies[_body(function)] = self._language_of(function)
                self.note(function.fn.__name__, language, own=True)

        def compiled(_: None, kernel: Any, *args: Any, **kwargs: Any) -> None:
            # By its body, because torch.compile copies a kernel into a file of its own, under a new name.
            if function := getattr(kernel.src, "fn", None):
                language = self._own_bodies.get(_body(function))
                self.note(kernel.name, language or "triton", own=language is not None)
            else:
                self.note(kernel.name, "triton", self.is_own_file(str(kernel.src.path)))

        after_call(JITFunction, "__init__", defined)
        after_call(CompiledKernel, "__init__", compiled)

    def _language_of(self, function: Any) -> str:
        """Called while the function is being defined, so a package that generated it is on the stack."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package in self.triton_generators:
                return self.triton_generators[package]
        return "gluon" if function.is_gluon() else "triton"

    def _watch_cuda_bindings(self) -> None:
        driver = importlib.import_module("cuda.bindings.driver")

        for lookup in _KERNEL_LOOKUPS:
            after_call(
                driver, lookup, lambda _, *args, **kwargs: self._on_lookup([*args, *kwargs.values()][-1])
            )

    def _on_symbol(self, function: Any, _library: ctypes.CDLL, name: object) -> None:
        def checked(result: int, _function: object, arguments: tuple[Any, ...]) -> int:
            self._on_lookup(getattr(arguments[-1], "value", arguments[-1]))
            return result

        if name in _KERNEL_LOOKUPS:
            function.errcheck = checked

    def _on_lookup(self, name: object) -> None:
        """Notes a kernel that is looked up by name in the driver, as those built by NVRTC are."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        caller = next(
            frame for frame in frames if not str(frame.f_globals.get("__name__")).startswith(_LOADERS)
        )
        if isinstance(name, bytes) and self.is_own_file(caller.f_code.co_filename):
            self.note(name.decode(errors="replace"), "cuda", own=True)


def _is_inductors(function: Any) -> bool:
    """Told by its import of Inductor's heuristics, since submissions may use Inductor's code cache too."""
    scope = function.fn.__globals__
    return str(scope.get("__name__")).startswith("torch._inductor") and "triton_heuristics" in scope


def _body(function: Any) -> str:
    definition = ast.parse(function.src).body[0]
    assert isinstance(definition, ast.FunctionDef)
    return "".join(map(ast.dump, definition.body))
