"""TileLang."""

import os
import re
from pathlib import Path
from typing import Any

from kernelsweep.evaluator.backends.built_in import GpuBackend, nvcc_version, quote_line
from kernelsweep.evaluator.backends.hooks import after_call, after_import
from kernelsweep.evaluator.backends.jit_watch import JitWatch
from kernelsweep.evaluator.build.toolchain import gpu_code

_KERNEL = re.compile(r"__global__ void (?:__launch_bounds__\([^)]*\) )?(\w+)\(")
_NVCC_ERROR = re.compile(r"^(\S+)\((\d+)\): (?:catastrophic )?error.*", re.MULTILINE)
_MAX_ERRORS = 5


class TileLang(GpuBackend):
    name = extra = "tilelang"
    packages = {"tilelang": "tilelang"}  # noqa: RUF012
    aliases = {"T": "tilelang.language"}  # noqa: RUF012
    needs_nvcc = True
    compiler_code = r"(tilelang|tvm)\b"
    launcher_code = r"tilelang\.jit\.kernel\.__call__"

    def version(self) -> str:
        return f"{super().version()}, {nvcc_version()}"

    def watch(self, watch: JitWatch, cache: Path, arch: str | None) -> None:
        os.environ["TILELANG_CACHE_DIR"] = str(cache / "tilelang")
        os.environ["TILELANG_PRINT_ON_COMPILATION"] = "0"
        # nvcc's errors then name the submission's lines, not those of the generated code.
        os.environ["TILELANG_EMIT_LINE_DIRECTIVES"] = "1"

        def ready(_: None, kernel: Any, adapter: object) -> None:
            """Both for a kernel that was just compiled and for one from the cache."""
            span = kernel.prim_func.span  # where it was written; one that was built by calls has none
            own = span is None or watch.is_own_file(span.source_name.name)
            for name in _KERNEL.findall(kernel.get_kernel_source()):
                watch.note(name, self.name, own)

        after_import(
            "tilelang.jit.kernel", lambda module: after_call(module.JITKernel, "_set_adapter", ready)
        )
        if arch:
            after_import("tilelang.cuda.target", lambda module: _set_target(module, gpu_code(arch)))

    def explain(self, error: BaseException, watch: JitWatch) -> str | None:
        if (message := super().explain(error, watch)) is None:
            return None
        # nvcc's errors come after the whole generated source, which would fill the model's context.
        found = list(_NVCC_ERROR.finditer(message))[:_MAX_ERRORS]
        errors = [
            f"{each[0].partition(': ')[2]}\n{quote_line(each[1], int(each[2]))}"
            if each[1].endswith(".py")
            else each[0]
            for each in found
        ]
        return "\n".join(errors) or message


def _set_target(targets: Any, code: str) -> None:
    """TileLang would ask the card, which the builder lacks. One fixed target makes their cache keys match."""

    def card() -> Any:
        return targets.Target({"kind": "cuda", "arch": code})

    def named(target: object) -> Any:
        return card() if isinstance(target, str) and target.strip() == "cuda" else None

    targets.register_target_detector("cuda", card, override=True)
    targets.register_target_normalizer("cuda", named, override=True)
