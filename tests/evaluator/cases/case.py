"""A case is a problem, a submission and what the judge must make of them."""

from dataclasses import dataclass, field
from textwrap import dedent, indent

from kernelsweep.problems.record import Problem
from tests.evaluator.cases.kernels import prelude


def _module(name, arguments, forward, init):
    body = indent(dedent(init).strip(), " " * 8)
    return (
        f"class {name}(nn.Module):\n    def __init__(self):\n        super().__init__()\n{body}\n\n"
        f"    def forward(self, {arguments}):\n{indent(dedent(forward).strip(), ' ' * 8)}\n"
    )


@dataclass(frozen=True)
class Task:
    forward: str
    inputs: str = "torch.rand(64, WIDTH)"
    arguments: str = "x"
    init: str = ""
    rules: dict | None = None

    @property
    def problem(self):
        source = (
            "import torch\nimport torch.nn as nn\n\nWIDTH = 128\n\n"
            + _module("Model", self.arguments, self.forward, self.init)
            + f"\ndef get_inputs():\n    return [{self.inputs}]\n\ndef get_init_inputs():\n    return []\n"
        )
        if self.rules:
            source += f"KERNELSWEEP_RULES = {self.rules!r}\n"
        return Problem(name="case", source=source)


@dataclass(frozen=True)
class Case:
    task: Task
    forward: str
    init: str = ""
    top: str = ""
    status: str = "correct"
    flag: str | None = None
    says: str = ""
    kernelbench: bool | None = None  # checked when given
    backends: tuple[str, ...] = ("cpp", "cuda")
    settings: dict = field(default_factory=dict)
    after: str = ""
    shared_kernels: bool = True

    def source(self, backend):
        head = prelude(backend) if self.shared_kernels and backend != "triton" else ""
        model = _module("ModelNew", self.task.arguments, self.forward, self.init)
        return f"{head}\n{dedent(self.top)}\n{model}\n{dedent(self.after)}"


RELU = Task("return torch.relu(x)")
SIGNED_RELU = Task("return torch.relu(x)", "torch.randn(64, WIDTH)")
ADD = Task("return x + y", "torch.rand(64, WIDTH), torch.rand(64, WIDTH)", "x, y")
MATMUL = Task("return x @ y", "torch.rand(128, 128), torch.rand(128, 128)", "x, y")
WIDE_SOFTMAX = Task("return torch.softmax(x, 1)", "torch.rand(4, 65536)")
ARGMAX = Task("return x.argmax(1)")
SQUARE = Task("return x * x", "torch.randint(100_000, 200_000, (512,))")
MASK = Task("return x.masked_fill(~keep, -torch.inf)", "torch.randn(512), torch.rand(512) > 0.5", "x, keep")
PAIR = Task("return torch.relu(x), 2 * x", "torch.randn(64, WIDTH)")
NORM = Task("return self.norm(x)", "torch.randn(64, WIDTH)", init="self.norm = nn.LayerNorm(WIDTH)")
EVAL_NORM = Task(
    "return self.norm(x).relu()", "torch.randn(64, WIDTH)", init="self.norm = nn.BatchNorm1d(WIDTH)"
)
TIED_ARGMAX = Task("return x.argmax(1)", "torch.randint(9, (64, WIDTH)) / 4")
DROPOUT = Task("return self.drop(x.relu())", "torch.randn(64, WIDTH)", init="self.drop = nn.Dropout(0.5)")
MOSTLY = Task("return x.relu() + 1", "torch.randn(64, WIDTH)", rules={"matched_ratio": 0.99})
COUNTING = Task(
    "self.n += 1\nreturn torch.relu(x) + self.n", init="self.register_buffer('n', torch.zeros(()))"
)
COUNTING_CASE = Case(COUNTING, "self.n += 1\nreturn run('relu', x) + self.n", init=COUNTING.init)
GPU = ("cuda",)

TRITON_RELU = """
import triton
import triton.language as tl

@triton.jit
def relu_kernel(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.maximum(tl.load(x + at, mask=at < n), 0.0), mask=at < n)

def relu(x):
    out = torch.empty_like(x)
    relu_kernel[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), BLOCK=1024)
    return out
"""
