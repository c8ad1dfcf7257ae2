"""The CuTe DSL: CUTLASS's layouts and tensors, in Python."""

import ast
import os
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelsweep.evaluator.backends.built_in import GpuBackend, exception_chain, keep_binary, quote_line
from kernelsweep.evaluator.backends.hooks import after_call, after_import
from kernelsweep.evaluator.backends.jit_watch import JitWatch
from kernelsweep.evaluator.build.toolchain import gpu_code

_BINARY_STARTS = (b"\x7fELF", b"\x50\xed\x55\xba")  # a cubin, or a fatbin


class Cute(GpuBackend):
    name = extra = "cute"
    packages = {"cutlass": "nvidia-cutlass-dsl"}  # noqa: RUF012
    aliases = {"cute": "cutlass.cute"}  # noqa: RUF012
    compiler_code = r"cutlass\b(?!\.cute\.runtime)"
    launcher_code = r"cutlass\..*executor"

    def watch(self, watch: JitWatch, cache: Path, arch: str | None) -> None:
        os.environ["CUTE_DSL_CACHE_DIR"] = str(cache / "cute")
        if arch:
            os.environ["CUTE_DSL_ARCH"] = gpu_code(arch)

        def traced(_: object, dsl: object, function: Any, name: str, *args: Any, **kwargs: Any) -> None:
            watch.note(name, self.name, watch.is_own_file(function.__code__.co_filename))

        def compiled(function: Any, *args: Any, **kwargs: Any) -> None:
            # The DSL can write its binaries out itself, but then it compiles anew at every call.
            for operation in function.ir_module.body.operations:
                value = operation.attributes["value"] if "value" in operation.attributes else None  # noqa: SIM401
                if (data := getattr(value, "value_bytes", b"")).startswith(_BINARY_STARTS):
                    keep_binary(cache, data)

        def hook(module: Any) -> None:
            after_call(module.BaseDSL, "generate_kernel_operands_and_types", traced)
            after_call(module.BaseDSL, "compile_and_cache", compiled)

        after_import("cutlass.base_dsl.dsl", hook)

    def explain(self, error: BaseException, watch: JitWatch) -> str | None:
        """The DSL catches some of a kernel's exceptions, and raises one of its own that names no line."""
        if (message := super().explain(error, watch)) is None:
            return None
        message = message.removeprefix(f"{type(error).__name__}: ")
        own = [
            place
            for place in _hidden_places(error)
            if os.path.isfile(place[0]) and watch.is_own_file(place[0])
        ]
        return f"{message}\n{quote_line(*own[-1])}" if own else message


def _hidden_places(error: BaseException) -> Iterator[tuple[str, int]]:
    """Files and lines that an error's own traceback does not show, the most exact last."""
    for earlier in exception_chain(error)[1:]:
        for frame, line in traceback.walk_tb(earlier.__traceback__):
            yield frame.f_code.co_filename, line
    # Before a kernel is traced, its syntax is checked. That names the file, and only quotes the statement.
    if file := getattr(error, "filename", None):
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if isinstance(node := frame.f_locals.get("node"), ast.stmt):
                yield str(file), node.lineno
