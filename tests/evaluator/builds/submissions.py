"""Orders for the builder. A submission's own asserts run when it is imported, which tests the library."""

import textwrap
import uuid

from kernelsweep.evaluator.records.build import BuildOrder
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.problems.record import Problem

PROBLEM = Problem(
    name="double",
    source="""
import torch
WIDTH = 4
class Model(torch.nn.Module):
    def forward(self, x):
        return x * 2
def get_inputs():
    return [torch.randn(WIDTH)]
def get_init_inputs():
    return [WIDTH]
""",
)
DOUBLE = "torch::Tensor twice(torch::Tensor x) { return x + x; }"
_IMPORT = "from torch.utils.cpp_extension import load, load_inline\n"
_MODEL = "\nclass ModelNew(torch.nn.Module):\n    pass\n"


def order(body, backend="cpp", late=(), **settings):
    source = _IMPORT + textwrap.dedent(body)
    return BuildOrder(
        problem=PROBLEM,
        source=source if "ModelNew" in source else source + _MODEL,
        settings=EvalSettings(backend=backend, **settings),
        arch=None if backend == "cpp" else "9.0",
        late_requests=list(late),
    )


def cpp_order(code, functions=("twice",), then="", options="", **settings):
    call = f'ext = load_inline("ext", r"""{code}""", functions={list(functions)}, {options})\n'
    return order(call + textwrap.dedent(then), **settings)


def cuda_order(code, options="", **settings):
    declared = "torch::Tensor run(torch::Tensor x);"
    call = f'ext = load_inline("ext", "{declared}", r"""{code}""", functions=["run"], {options})\n'
    return order(call, backend="cuda", **settings)


def unique():
    """Digits that no cache has seen."""
    return str(uuid.uuid4().int % 10**9 + 1)


def line_of(order, text):
    return next(number for number, line in enumerate(order.source.split("\n"), 1) if text in line)
