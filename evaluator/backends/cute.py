"""The CuTe DSL: CUTLASS's layouts and tensors, in Python."""

import os
import traceback
from pathlib import Path
from typing import Any

from kernelsweep.evaluator.backends.built_in import GpuBackend, chain_of, keep_binary, own_line
from kernelsweep.evaluator.backends.hooks import after_call, after_import
from kernelsweep.evaluator.backends.jit_watch import JitWatch
from kernelsweep.evaluator.build.arch import gpu_code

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
        frames = [frame for each in chain_of(error)[1:] for frame in traceback.extract_tb(each.__traceback__)]
        own = [
            frame for frame in frames if frame.filename.endswith(".py") and watch.is_own_file(frame.filename)
        ]
        message = message.removeprefix(f"{type(error).__name__}: ")
        return f"{message}\n{own_line(own[-1].filename, own[-1].lineno or 0)}" if own else message
