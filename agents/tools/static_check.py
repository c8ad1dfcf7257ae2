"""Advice from a submission's syntax tree. It informs the model, and never decides a verdict."""

import ast
from collections.abc import Iterator, Mapping, Sequence

from kernelsweep.agents.tools.tool import Tool, ToolInput, ToolOutput
from kernelsweep.evaluator.backends.backend import BACKENDS, Backend
from kernelsweep.evaluator.records.settings import EvalSettings

Advice = tuple[int, str]  # a line (0 for the whole module), and what to do about it

_STREAMS = "work on other streams or threads is flagged; use the current stream"
_LOWERED = "this lowers the precision, which is rejected under fp32"
_WAITS = "this waits for the device on every call, which is slow"
_ANYWHERE = {
    **dict.fromkeys(("Stream", "Thread", "ThreadPoolExecutor"), _STREAMS),
    **dict.fromkeys(("lru_cache", "cache"), "results must not be reused between calls"),
}
_UNDER_FP32 = dict.fromkeys(("half", "bfloat16", "autocast", "set_float32_matmul_precision"), _LOWERED)
_IN_FORWARD = {"load_inline": "build at the top of the module, not in forward"}
_IN_FORWARD_ON_GPU = dict.fromkeys(("item", "tolist", "cpu", "numpy", "synchronize"), _WAITS)


def advise(source: str, settings: EvalSettings, entry_points: Sequence[str] = ("ModelNew",)) -> list[str]:
    try:
        tree = ast.parse(source)
    except SyntaxError as error:
        return [f"line {error.lineno or 1}: syntax error: {error.msg}"]
    except (ValueError, RecursionError, MemoryError) as error:
        return [f"Python cannot parse this module: {error}"]
    found = {*_structure(tree, BACKENDS[settings.backend], entry_points), *_calls(tree, _ANYWHERE)}
    if settings.precision == "fp32":
        found.update(_calls(tree, _UNDER_FP32))
    in_forward = _IN_FORWARD | _IN_FORWARD_ON_GPU if settings.device_kind.is_gpu else _IN_FORWARD
    for forward in _forwards(tree, entry_points):
        found.update(_calls(forward, in_forward))
        found.update(_mutations(forward))
    return [f"line {line}: {text}" if line else text for line, text in sorted(found)]


def _structure(tree: ast.Module, backend: Backend, entry_points: Sequence[str]) -> Iterator[Advice]:
    nodes = list(ast.walk(tree))
    defined = {node.name for node in nodes if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    defined |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    yield from ((0, f"the module does not define {name}") for name in entry_points if name not in defined)
    loads = any(isinstance(node, ast.Call) and _name(node) in ("load_inline", "load") for node in nodes)
    if "triton" in backend.packages:
        yield from _triton_kernels(nodes)
    elif backend.builds_extensions and not loads:
        yield 0, "nothing calls load_inline, and a custom kernel must run"


def _triton_kernels(nodes: list[ast.AST]) -> Iterator[Advice]:
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    kernels = [node for node in functions if "jit" in map(_name, node.decorator_list)]
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    if not kernels:
        yield 0, "no function is marked @triton.jit, and a custom kernel must run"
    for kernel in kernels:
        if kernel.name not in used:
            yield kernel.lineno, f"{kernel.name} is never launched"


def _forwards(tree: ast.Module, entry_points: Sequence[str]) -> Iterator[ast.FunctionDef]:
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef) and node.name in entry_points:
            yield from (f for f in node.body if isinstance(f, ast.FunctionDef) and f.name == "forward")


def _calls(scope: ast.AST, advice: Mapping[str, str]) -> Iterator[Advice]:
    for node in ast.walk(scope):
        used = [node] if isinstance(node, ast.Call) else getattr(node, "decorator_list", [])
        for call in used:
            if (name := _name(call)) in advice:
                yield call.lineno, f"{name}: {advice[name]}"


def _mutations(forward: ast.FunctionDef) -> Iterator[Advice]:
    """In-place changes to an argument, up to the line where its name is bound to something else."""
    nodes = list(ast.walk(forward))
    rebound: dict[str, int] = {}
    for node in nodes:
        if isinstance(node, ast.Assign):
            for target in node.targets:
                if isinstance(target, ast.Name):
                    rebound[target.id] = min(node.lineno, rebound.get(target.id, node.lineno))
    inputs = {argument.arg for argument in forward.args.args[1:]}
    for node in nodes:
        changed = _changed(node)
        if not isinstance(changed, ast.Name) or changed.id not in inputs:
            continue
        if changed.lineno <= rebound.get(changed.id, changed.lineno):
            yield (
                changed.lineno,
                f"this changes the input {changed.id}: rejected unless the reference does too",
            )


def _changed(node: ast.AST) -> ast.expr | None:
    if isinstance(node, ast.AugAssign):
        return node.target
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        return node.value
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        in_place = node.func.attr.endswith("_") and not node.func.attr.endswith("__")
        return node.func.value if in_place else None
    return None


def _name(node: ast.expr) -> str:
    """The last part of a dotted name, called or not."""
    if isinstance(node, ast.Call):
        node = node.func
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


async def _check(given: ToolInput) -> ToolOutput:
    advice = advise(given.code, given.evaluator.settings, given.evaluator.problem.entry_points)
    return ToolOutput("\n".join(advice) or "Nothing to remark on. Only run_correctness shows that it works.")


STATIC_CHECK = Tool(
    "static_check",
    "Instant advice on the module's Python, without building or running it. It does not decide the verdict.",
    _check,
)
