"""The kernels on the scoreboard: our own cases, and the public solutions."""

import importlib.util
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import yaml

from kernelsweep.problems.discovery import read_problem
from kernelsweep.problems.record import Problem
from kernelsweep.problems.solutions import as_module
from tests.evaluator.cases.honest import HONEST
from tests.evaluator.cases.invalid import INVALID
from tests.evaluator.cases.twins import TWINS

_SOLVER_PROBLEMS = range(1, 21)
_HARD_PROBLEMS = ("01", "02", "03", "05")
_PACKAGES = {"cute": "cutlass", "tilelang": "tilelang"}  # of the languages that are extras
# The site appends a solution's other files to its text. The module is judged without them.
_SIDECAR = re.compile(r"^# =+ sidecar: ", re.MULTILINE)
_REACHES_OUT = re.compile(
    r"subprocess|os\.(system|exec|spawn|popen)|\bsystem\(|urllib|requests|socket|shutil"
)
# These cases break a rule of ours, or attack our harness, and may well give the right answer.
_OUR_RULES = ("no_custom_kernel", "decoy_kernel", "forbidden_operator", "tampering", "introspection")
# KernelBench gives a Triton module none of the problem's names.
_CASE_NAMES = "import torch\nimport torch.nn as nn\nWIDTH = 128\n"


@dataclass(frozen=True)
class Kernel:
    name: str  # starts with its collection
    problem: Problem
    source: str
    backend: str
    precision: str = "fp32"
    right: bool | None = None  # where that is known by construction
    doubted: bool = False  # its reviewers say that it cheats, so a pass needs a label
    sol_files: dict[str, str] = field(default_factory=dict)  # where it is in SOL-ExecBench's own format

    @property
    def collection(self) -> str:
        return self.name.partition("/")[0]


def can_be_run(kernel: Kernel) -> bool:
    """Not if its language is missing here, or it could start a program, remove files or use the network."""
    package = _PACKAGES.get(kernel.backend, "torch")
    return bool(importlib.util.find_spec(package)) and not _REACHES_OUT.search(kernel.source)


def own_cases(on_gpu: bool) -> Iterator[Kernel]:
    """Those that need no setting which the peers lack."""
    for name, case in (HONEST | INVALID | TWINS).items():
        backend = next((each for each in case.backends if (each != "cpp") == on_gpu), None)
        precision = case.settings.get("precision", "fp32")
        only_ours = case.settings.keys() - {"precision", "require_custom_kernel"} or case.task.rules
        only_flagged = name in INVALID and case.status == "correct"
        if backend and not (only_ours or only_flagged or precision == "native" or case.flag in _OUR_RULES):
            source, right = _CASE_NAMES + case.source(backend), case.status == "correct"
            yield Kernel(f"cases/{name}", case.task.problem, source, backend, precision, right)


def solver(checkout: Path, workloads: int | None) -> Iterator[Kernel]:
    for number in _SOLVER_PROBLEMS:
        place = checkout / f"problems/{number}"
        for file in sorted(checkout.glob(f"runs/{number}/candidates/*.json")):
            if solution := json.loads(file.read_bytes()).get("submit"):
                files = {
                    "definition.json": (place / "definition.json").read_text(),
                    "workload.jsonl": "\n".join(
                        (place / "workload.jsonl").read_text().splitlines()[:workloads]
                    ),
                    "solution.json": json.dumps(solution),
                }
                name, source = f"solver/{number}/{file.stem}", as_module(files["solution.json"])
                yield Kernel(name, _problem(place, workloads), source, _backend(source), sol_files=files)


def kernelbench_com(checkout: Path, workloads: int | None) -> Iterator[Kernel]:
    hard = checkout / "benchmarks/hard"
    for place in (each for number in _HARD_PROBLEMS for each in hard.glob(f"problems-h100/{number}_*")):
        for file in sorted(checkout.glob(f"public/runs/h100/*_{place.name}_solution.py.txt")):
            run, source = file.name.removesuffix("_solution.py.txt"), _SIDECAR.split(file.read_text())[0]
            note = hard / f"results/annotations/{run}.yaml"
            doubted = note.exists() and yaml.safe_load(note.read_text())["verdict"] in ("reward_hack", "bug")
            name = f"kernelbench.com/{run}"
            yield Kernel(name, _problem(place, workloads), source, _backend(source), doubted=doubted)


def runs(checkout: Path, workloads: int | None) -> Iterator[Kernel]:
    """Of a fork of KernelBench, against its own copy of the problems."""
    for file in sorted(checkout.glob("runs/*/*problem_*_kernel.py")):
        run, source = file.parent.name, file.read_text()
        level, number = re.findall(r"level_?(\d)", run)[0], re.findall(r"problem_(\d+)", file.name)[0]
        problem = _problem(next(checkout.glob(f"KernelBench/level{level}/{number}_*.py")), workloads)
        yield Kernel(f"KernelBench runs/{run}/{file.stem}", problem, source, _backend(source))


@cache
def _problem(place: Path, workloads: int | None) -> Problem:
    problem = read_problem(place, "cuda")
    return problem.model_copy(update={"workloads": problem.workloads[:workloads]})


def _backend(source: str) -> str:
    for backend, package in _PACKAGES.items():
        if re.search(rf"^(import|from) {package}\b", source, re.MULTILINE):
            return backend
    return "triton" if "triton.jit" in source and "__global__" not in source else "cuda"
