"""Triton."""

from kernelsweep.evaluator.backends.built_in import GpuBackend, render_example
from kernelsweep.evaluator.records.settings import EvalSettings


class Triton(GpuBackend):
    packages = {"triton": "triton"}  # noqa: RUF012

    def example(self, settings: EvalSettings) -> str:
        return render_example("triton", settings)
