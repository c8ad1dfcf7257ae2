"""CUDA C++ with the CUTLASS and CuTe headers."""

import importlib.metadata
import importlib.util
from collections.abc import Sequence
from pathlib import Path

from kernelsweep.evaluator.backends.backend import HeaderLibrary
from kernelsweep.evaluator.backends.built_in import GpuBackend, nvcc_version

_MODULE, _DISTRIBUTION = "cutlass_library", "nvidia-cutlass"


class Cutlass(GpuBackend):
    name = extra = "cutlass"
    packages = {_MODULE: _DISTRIBUTION}  # noqa: RUF012
    needs_nvcc = True
    builds_extensions = True
    companions = ("cuda",)

    def version(self) -> str:
        return f"{super().version()}, {nvcc_version()}"

    def header_libraries(self, arch: str | None) -> Sequence[HeaderLibrary]:
        return cutlass_headers()


def cutlass_headers() -> list[HeaderLibrary]:
    """Empty if they are not installed."""
    spec = importlib.util.find_spec(_MODULE)
    if spec is None or spec.origin is None:
        return []
    source = Path(spec.origin).resolve().parent / "source"
    folders = [source / "include", source / "tools" / "util" / "include"]
    # With their assertions left in, ptxas serialises wgmma instructions.
    return [HeaderLibrary("cutlass", importlib.metadata.version(_DISTRIBUTION), folders, ["-DNDEBUG"])]
