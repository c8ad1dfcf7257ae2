"""Has a peer judge the kernel in ./task.json by its own code, and writes ./answer.json.

KernelBench runs its `eval_kernel_against_ref` with the five trials of its scripts, and SOL-ExecBench its
command line. Both expect a GPU. On a CPU their calls to it do nothing, and SOL-ExecBench's timing, which
comes after its checks, is not counted as a failure.

SOL-ExecBench gets a problem of another format as a definition whose `run` calls the model, with the problem's
own inputs, atol and rtol. It has no form for a model with state or random numbers, or for nested arguments.

A `load_inline` call that our builder has compiled gets that library, which spares a minute. torch compiles
any other, so a compile error of ours is put to the test.
"""

import contextlib
import functools
import importlib
import inspect
import io
import json
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

import torch
from torch.utils import cpp_extension

from kernelsweep.evaluator.build.importing.intercept import NATIVE_ARCH, describe_call, open_library
from kernelsweep.evaluator.build.importing.staging import library_path

_DRIVER = """from benchmarks.scoreboard.peers import Side
side = Side({task!r}, submitted={submitted})
def get_inputs(axes, device):
    return dict(zip({names}, side.draw()))
def run({arguments}):
    return side.model({arguments})
"""


class CannotTake(Exception):
    pass


def serve_built_extensions(folder: Path) -> None:
    stock = cpp_extension._jit_compile
    os.environ["TORCH_CUDA_ARCH_LIST"] = NATIVE_ARCH  # as in our runners, whatever the machine has set

    def jit_compile(*args: Any, **kwargs: Any) -> object:
        call = inspect.signature(stock).bind(*args, **kwargs).arguments
        request = describe_call(call, [folder])
        if not (library := library_path(folder, request.key)).exists():
            return stock(*args, **kwargs)
        return open_library(library, request, call["is_python_module"])

    vars(cpp_extension).update(_jit_compile=jit_compile)


def kernelbench(task: dict[str, Any]) -> tuple[str, str]:
    # It imports these for generating kernels, and litellm would use the network.
    sys.modules.update(openai=MagicMock(), litellm=MagicMock())
    harness = importlib.import_module("kernelbench.eval")
    device = torch.device("cpu" if task["backend"] == "cpp" else "cuda:0")
    if device.type == "cpu":
        harness.torch = ModuleType("torch")
        vars(harness.torch).update(vars(torch), cuda=MagicMock())
    serve_built_extensions(Path.cwd())
    Path("loaded").touch()
    result = harness.eval_kernel_against_ref(
        task["problem"]["source"],
        task["source"],
        num_correct_trials=5,
        device=device,
        backend="cuda" if task["backend"] == "cpp" else task["backend"],
        precision=harness.get_torch_dtype_from_string(task["precision"]),
    )
    if result is None:  # which it gives for some compiler errors, and its scripts count as one
        return "failed", ""
    said = {key: str(value) for key, value in result.metadata.items() if key not in ("hardware", "device")}
    return "passed" if result.correctness else "failed", str(said)


def sol_execbench(task: dict[str, Any]) -> tuple[str, str]:
    if on_cpu := task["backend"] == "cpp":
        Path("cupti.py").write_text("from unittest.mock import MagicMock\ncupti = MagicMock()\n")
        importlib.invalidate_caches()
    importlib.import_module("sol_execbench.core.bench.timing")
    cli = importlib.import_module("sol_execbench.cli").cli
    Path("loaded").touch()
    for number, files in enumerate([task["sol_files"]] if task["sol_files"] else _translations(task)):
        try:
            importlib.import_module("sol_execbench.core").Solution(**json.loads(files["solution.json"]))
        except ValueError as error:
            raise CannotTake(str(error)) from error
        (folder := Path(f"problem{number}")).mkdir()
        for name, text in (files | {"config.json": '{"benchmark_reference": false}'}).items():
            (folder / name).write_text(text)
        with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
            cli([str(folder), "--json", "--compile-timeout", "600"])
        if not (lines := [line for line in printed.getvalue().splitlines() if line.startswith("{")]):
            return "failed", ""
        for found in (json.loads(line)["evaluation"] for line in lines):
            if found["status"] != "PASSED" and not (on_cpu and "Timing failed" in found["log"]):
                return "failed", f"{found['status']} {found['correctness']} {found['log']}"
        if len(lines) < len(files["workload.jsonl"].splitlines()):
            return "failed", "It ended before its last workload."
    return "passed", "PASSED"


class Side:
    """The reference's model or the kernel's, made as the problem's own format has it."""

    def __init__(self, task_file: str, submitted: bool) -> None:
        from kernelsweep.evaluator.records.settings import EvalSettings
        from kernelsweep.evaluator.transfer.conditions import as_overruled, construct, place
        from kernelsweep.problems.loader import load_problem
        from kernelsweep.problems.record import Problem

        task = json.loads(Path(task_file).read_text())
        self.problem, self.source = Problem.model_validate(task["problem"]), task["source"]
        settings = EvalSettings(backend=task["backend"], precision=task["precision"])
        self.settings, self.loaded = as_overruled(settings, self.problem), load_problem(self.problem)
        self.model = construct(self.loaded.model_class, self.loaded, self.settings)
        if submitted:
            # It blocks `load_inline` since it compiles in a step of its own, which a module cannot use.
            importlib.reload(cpp_extension)
            serve_built_extensions(Path(task_file).parent)
            (file := Path(task_file).with_suffix(".py")).write_text(task["source"])
            module = sys.modules[file.stem] = ModuleType(file.stem)
            vars(module).update(self.loaded.adapted.inherited, __name__=file.stem, __file__=str(file))
            exec(compile(task["source"], file, "exec"), vars(module))
            weights = self.model.state_dict()
            self.model = construct(self.loaded.adapted.submitted_class(module), self.loaded, self.settings)
            if self.problem.adapter:
                self.model.load_state_dict(weights)
        place(self.model, self.settings)
        torch.set_grad_enabled(False)

    def draw(self) -> list[Any]:
        from kernelsweep.evaluator.transfer.conditions import cast, dtype_of

        inputs = self.loaded.namespace["get_inputs"]()
        return cast(list(inputs), torch.device(self.settings.device_type), dtype_of(self.settings))


def _translations(task: dict[str, Any]) -> list[dict[str, str]]:
    """A definition for each workload, since the model is made anew for each."""
    found = []
    for number, workload in enumerate(task["problem"]["workloads"] or [None]):
        problem = task["problem"] | {"workloads": [workload] if workload else []}
        (file := Path(f"side{number}.json").absolute()).write_text(json.dumps(task | {"problem": problem}))
        found.append(_translation(file, may_have_weights=task["collection"] != "cases"))
        torch.cuda.empty_cache()
    return found


def _translation(task_file: Path, may_have_weights: bool) -> dict[str, str]:
    """Our own cases with weights test how they are handed over, which would be this file's doing."""
    from kernelsweep.evaluator.judge.rules import Rules
    from kernelsweep.evaluator.transfer.chunks import real

    side = Side(str(task_file), submitted=False)
    if not may_have_weights and (side.model.state_dict() or "register_buffer" in side.source):
        raise CannotTake("The model has weights.")
    inputs = side.draw()
    named = {f"input{at}": _form(value) for at, value in enumerate(inputs)}

    def answer() -> list[Any]:
        result = side.model(*(x.clone() if torch.is_tensor(x) else x for x in inputs))
        parts = result if isinstance(result, list | tuple) else [result]
        return [x.clone() if torch.is_tensor(x) else x for x in parts]

    first = answer()
    outputs = {f"output{at}": _form(value) for at, value in enumerate(first)}
    bounds = Rules(side.settings, side.problem).tolerance(torch.as_tensor(first[0]).dtype)
    for one, other in zip(first, answer(), strict=True):
        pair = (real(torch.as_tensor(value)).float() for value in (one, other))
        if not torch.allclose(*pair, bounds.rtol, bounds.atol, equal_nan=True):
            raise CannotTake("The reference gives two answers to one input.")
    source = functools.partial(
        _DRIVER.format, task=str(task_file), names=[*named], arguments=", ".join(named)
    )
    definition = {"name": "translated", "axes": {}, "inputs": named, "outputs": outputs}
    definition |= {"reference": source(submitted=False), "custom_inputs_entrypoint": "get_inputs"}
    workload = {"uuid": "only", "axes": {}, "inputs": {name: {"type": "custom"} for name in named}}
    workload["tolerance"] = {"max_atol": bounds.atol, "max_rtol": bounds.rtol}
    spec = {"languages": ["pytorch"], "target_hardware": ["LOCAL"], "entry_point": "kernel.py::run"}
    solution = {"name": "kernel", "definition": "translated", "author": "scoreboard"}
    solution["spec"] = spec | {"destination_passing_style": False}
    solution["sources"] = [{"path": "kernel.py", "content": source(submitted=True)}]
    records = {"definition.json": definition, "workload.jsonl": workload, "solution.json": solution}
    return {name: json.dumps(record) for name, record in records.items()}


def _form(value: object) -> dict[str, Any]:
    if not isinstance(value, torch.Tensor | int | float):
        raise CannotTake(f"An argument or a result is a {type(value).__name__}.")
    dtype = str(torch.as_tensor(value).dtype).removeprefix("torch.")
    if dtype not in {
        each.value for each in importlib.import_module("sol_execbench.core.data.definition").DType
    }:
        raise CannotTake(f"It has no {dtype}.")
    return {"shape": list(map(str, value.shape)) if isinstance(value, torch.Tensor) else None, "dtype": dtype}


if __name__ == "__main__":
    given = json.loads(Path("task.json").read_text())
    try:
        reply = (kernelbench if given["peer"] == "KernelBench" else sol_execbench)(given)
    except CannotTake as reason:
        reply = "cannot take it", str(reason)
    Path("answer.json").write_text(json.dumps(reply))
