"""cuTile: NVIDIA's tile language for Python."""

import os
from pathlib import Path
from typing import Any

from kernelsweep.evaluator.backends.built_in import GpuBackend, keep_binary
from kernelsweep.evaluator.backends.hooks import after_call, after_import
from kernelsweep.evaluator.backends.jit_watch import JitWatch


class CuTile(GpuBackend):
    name = extra = "cutile"
    packages = {"cuda.tile": "cuda-tile"}  # noqa: RUF012
    aliases = {"ct": "cuda.tile"}  # noqa: RUF012
    compiler_code = r"cuda\.tile\b"

    def watch(self, watch: JitWatch, cache: Path, arch: str | None) -> None:
        os.environ["CUDA_TILE_CACHE_DIR"] = str(cache / "cutile")

        def compiled(result: Any, kernel: Any, *args: Any, **kwargs: Any) -> None:
            own = watch.is_own_file(getattr(kernel, "pyfunc", kernel).__code__.co_filename)
            for signature in result.kernel_signatures:
                watch.note(signature.symbol, self.name, own)
            if result.cubin:
                keep_binary(cache, result.cubin)

        after_import("cuda.tile._compile", lambda module: after_call(module, "compile_tile", compiled))
