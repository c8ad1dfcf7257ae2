"""CUDA C++."""

from collections.abc import Collection, Sequence

from kernelsweep.evaluator.backends.backend import HeaderLibrary
from kernelsweep.evaluator.backends.built_in import GpuBackend, nvcc_version
from kernelsweep.evaluator.backends.cutlass import cutlass_headers


class Cuda(GpuBackend):
    name = "cuda"
    needs_nvcc = True
    builds_extensions = True
    strict_language = False

    def version(self) -> str:
        return nvcc_version()

    def header_libraries(self, arch: str | None) -> Sequence[HeaderLibrary]:
        return cutlass_headers()

    def accepts(self, languages: Collection[str]) -> bool:
        return set(languages) <= {"cuda", "cutlass"}
