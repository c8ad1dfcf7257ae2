"""Triton. Gluon and Helion go through its compiler, so its cache and its errors serve them too."""

import os
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelsweep.evaluator.backends.backend import Backend
from kernelsweep.evaluator.backends.built_in import GpuBackend, quote_line
from kernelsweep.evaluator.backends.jit_watch import JitWatch


class Triton(GpuBackend):
    name = "triton"
    packages = {"triton": "triton"}  # noqa: RUF012
    aliases = {"tl": "triton.language"}  # noqa: RUF012
    strict_language = False
    compile_errors = ("CompilationError", "OutOfResources", "PTXASError")

    def watch(self, watch: JitWatch, cache: Path, arch: str | None) -> None:
        os.environ["TRITON_CACHE_DIR"] = str(cache)

    def explain(self, error: BaseException, watch: JitWatch) -> str | None:
        """Triton counts lines from a kernel's `def`, and nests one error in another for each call."""
        places, message = _missing_name(error), str(error)
        if not places:
            if Backend.compile_error(self, error) is None:
                return None
            for each in _causes(error):
                places.append((getattr(each, "src", None), getattr(each, "node", None)))
                message = getattr(each, "error_message", None) or f"{type(each).__name__}: {each}"
        lines = [
            _line_in(watch.triton_functions[source], node)
            for source, node in places
            if source in watch.triton_functions and hasattr(node, "lineno")
        ]
        return "\n".join([message, *lines]) if lines else str(error)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _missing_name(error: BaseException) -> list[tuple[Any, Any]]:
    """A name such as `tl.tanh` fails before the compiler starts, while the kernel is hashed for the cache."""
    source = node = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__") == "triton.runtime.jit":
            if frame.f_code.co_name == "cache_key":
                source = frame.f_locals["self"].src
            node = frame.f_locals.get("node", node)
    return [(source, node)] if source else []


def _line_in(function: Any, node: Any) -> str:
    decorators = next(at for at, line in enumerate(function.raw_src) if line.lstrip().startswith("def "))
    number = function.starting_line_number + decorators + node.lineno - 1
    return quote_line(function.fn.__code__.co_filename, number)
