"""What the built-in backends share."""

from importlib import resources

import jinja2

from kernelsweep.evaluator.backends.backend import Backend
from kernelsweep.evaluator.records.settings import EvalSettings


def render_example(name: str, settings: EvalSettings) -> str:
    text = resources.files(__package__).joinpath("examples", f"{name}.md").read_text(encoding="utf-8")
    return jinja2.Template(text).render(settings=settings, precision=settings.precision_spec)


class GpuBackend(Backend):
    """`cuda` and `triton` differ in what they ask for. Each accepts kernels in the other's language."""

    compile_errors = ("CompilationError", "OutOfResources", "PTXASError")
