"""CUDA C++."""

from kernelsweep.evaluator.backends.built_in import GpuBackend, render_example
from kernelsweep.evaluator.build.toolchain import find_toolchain
from kernelsweep.evaluator.records.settings import EvalSettings


class Cuda(GpuBackend):
    needs_nvcc = True
    builds_extensions = True

    def example(self, settings: EvalSettings) -> str:
        return render_example("cuda", settings)

    def version(self) -> str:
        return f"nvcc {'.'.join(map(str, find_toolchain(with_cuda=True).cuda_version))}"
