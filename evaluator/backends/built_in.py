"""What the built-in backends share."""

import os
from collections.abc import Mapping
from importlib import resources
from pathlib import Path

import jinja2

from kernelsweep.evaluator.backends.backend import Backend
from kernelsweep.evaluator.backends.jit_watch import JitWatch
from kernelsweep.evaluator.records.settings import EvalSettings


def render_example(name: str, settings: EvalSettings) -> str:
    text = resources.files(__package__).joinpath("examples", f"{name}.md").read_text(encoding="utf-8")
    return jinja2.Template(text).render(settings=settings, precision=settings.precision_spec)


class GpuBackend(Backend):
    """`cuda` and `triton` differ in what they ask for. Each accepts kernels in the other's language."""

    compile_errors = ("CompilationError", "OutOfResources", "PTXASError")

    def prepare(self, cache: Path, arch: str | None) -> None:
        os.environ["TRITON_CACHE_DIR"] = str(cache)
        self._watch = JitWatch(Path.cwd())

    def compiled_kernels(self) -> Mapping[str, bool]:
        return self._watch.kernels()
