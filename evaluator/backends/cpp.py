"""C++ on the CPU."""

from kernelsweep.evaluator.backends.backend import Backend
from kernelsweep.evaluator.backends.built_in import render_example
from kernelsweep.evaluator.build.toolchain import find_toolchain
from kernelsweep.evaluator.records.settings import EvalSettings


class Cpp(Backend):
    device_type = "cpu"
    builds_extensions = True

    def example(self, settings: EvalSettings) -> str:
        return render_example("cpp", settings)

    def version(self) -> str:
        return find_toolchain(with_cuda=False).cxx_version
