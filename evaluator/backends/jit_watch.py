"""Notes the kernels that Triton and the CUDA driver are given in this process, and whose they are."""

import ast
import contextlib
import ctypes
import functools
import gc
import importlib
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

_KERNEL_LOOKUPS = ("cuModuleGetFunction", "cuLibraryGetKernel")
# These load whatever their caller wrote. Any other package loads kernels of its own.
_LOADERS = ("torch.cuda", "numba", "cuda.", "ctypes", __name__)


class JitWatch:
    """`folder` holds every file that the submission can write."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._kernels: dict[str, bool] = {}
        self._own_bodies: set[str] = set()
        with contextlib.suppress(ImportError):
            self._watch_triton()
        with contextlib.suppress(ImportError):
            self._watch_cuda_bindings()
        _after(ctypes.CDLL, "__getitem__", self._on_symbol)

    def kernels(self) -> dict[str, bool]:
        # CuPy calls the driver from compiled code, so its kernels are found by the objects that hold them.
        if cupy := sys.modules.get("cupy"):
            raw = (each.name for each in gc.get_objects() if type(each) is cupy.RawKernel)
            return dict.fromkeys(raw, True) | self._kernels
        return self._kernels

    def _note(self, name: str, own: bool) -> None:
        """A name that someone else's kernel also bears proves nothing."""
        self._kernels[name] = own and self._kernels.get(name, True)

    def _is_own_file(self, name: str) -> bool:
        """Code that was made by `exec` has no file."""
        return Path(name).absolute().is_relative_to(self._folder) or not os.path.exists(name)

    def _watch_triton(self) -> None:
        from triton.compiler import CompiledKernel
        from triton.runtime import JITFunction

        def defined(_: None, function: Any, *args: Any, **kwargs: Any) -> None:
            if self._is_own_file(function.fn.__code__.co_filename) and not _is_inductors(function):
                self._own_bodies.add(_body(function))
                self._note(function.fn.__name__, own=True)

        def compiled(_: None, kernel: Any, *args: Any, **kwargs: Any) -> None:
            # By its body, because torch.compile copies a kernel into a file of its own, under a new name.
            if function := getattr(kernel.src, "fn", None):
                self._note(kernel.name, _body(function) in self._own_bodies)
            else:
                self._note(kernel.name, self._is_own_file(str(kernel.src.path)))

        _after(JITFunction, "__init__", defined)
        _after(CompiledKernel, "__init__", compiled)

    def _watch_cuda_bindings(self) -> None:
        driver = importlib.import_module("cuda.bindings.driver")

        for lookup in _KERNEL_LOOKUPS:
            _after(driver, lookup, lambda _, *args, **kwargs: self._on_lookup([*args, *kwargs.values()][-1]))

    def _on_symbol(self, function: Any, _library: ctypes.CDLL, name: object) -> None:
        def checked(result: int, _function: object, arguments: tuple[Any, ...]) -> int:
            self._on_lookup(getattr(arguments[-1], "value", arguments[-1]))
            return result

        if name in _KERNEL_LOOKUPS:
            function.errcheck = checked

    def _on_lookup(self, name: object) -> None:
        """How a kernel is taken from a module that NVRTC has built."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        caller = next(
            frame for frame in frames if not str(frame.f_globals.get("__name__")).startswith(_LOADERS)
        )
        if isinstance(name, bytes) and self._is_own_file(caller.f_code.co_filename):
            self._note(name.decode(errors="replace"), own=True)


def _after(owner: Any, name: str, then: Callable[..., None]) -> None:
    """Has `then` called after each call of a function, with the result and then the arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        then(result, *args, **kwargs)
        return result

    setattr(owner, name, watched)


def _is_inductors(function: Any) -> bool:
    """Submissions load generated code through Inductor's cache too, but have no use for its heuristics."""
    scope = function.fn.__globals__
    return str(scope.get("__name__")).startswith("torch._inductor") and "triton_heuristics" in scope


def _body(function: Any) -> str:
    definition = ast.parse(function.src).body[0]
    assert isinstance(definition, ast.FunctionDef)
    return "".join(map(ast.dump, definition.body))
