"""Workloads and passes that a KernelBench file declares, in names that KernelBench itself ignores.

KERNELSWEEP_WORKLOADS = {"decode": {"tokens": 1}, "prefill": {"tokens": 8192, "on_cpu": {"tokens": 64}}}
KERNELSWEEP_PASSES = ["forward", "backward"]
"""

import re
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, JsonValue

from kernelsweep.problems.formats.expressions import assignment, constants
from kernelsweep.problems.formats.files import malformed, parse_python, validated
from kernelsweep.problems.record import Problem
from kernelsweep.problems.workloads import Workload

_WORKLOADS = "KERNELSWEEP_WORKLOADS"
_ON_CPU = "on_cpu"


class _Declarations(BaseModel):
    KERNELSWEEP_WORKLOADS: dict[str, dict[str, JsonValue]] = {}
    KERNELSWEEP_PASSES: list[Literal["forward", "backward"]] = []


def with_declarations(problem: Problem, path: Path, device_type: str) -> Problem:
    """The list of workloads leaves the source, where a model would read those that are held back."""
    if not re.search(rf"^({'|'.join(_Declarations.model_fields)})\b", problem.source, re.M):
        return problem
    tree = parse_python(problem.source, path)
    statements = {found[0]: node for node in tree.body if (found := assignment(node))}
    known = constants(tree)
    for name in _Declarations.model_fields.keys() & statements.keys() - known.keys():
        raise malformed(path, name, "it is read and not run, so write it out in literals and arithmetic")
    declared = validated(_Declarations, known, path)
    workloads = []
    for name, sizes in declared.KERNELSWEEP_WORKLOADS.items():
        on_cpu = sizes.pop(_ON_CPU, {})
        if not isinstance(on_cpu, dict):
            raise malformed(path, f"{_WORKLOADS}.{name}.{_ON_CPU}", "it must be a dict of sizes")
        if unknown := [key for key in (*sizes, *on_cpu) if key not in statements]:
            raise malformed(path, f"{_WORKLOADS}.{name}.{unknown[0]}", "the file sets no such name")
        workloads.append(Workload(name=name, sizes=sizes | on_cpu if device_type == "cpu" else sizes))
    lines = problem.source.split("\n")
    if listed := statements.get(_WORKLOADS):
        cut = range(listed.lineno - 1, listed.end_lineno or listed.lineno)
        lines = ["" if number in cut else line for number, line in enumerate(lines)]
    changes = {
        "source": "\n".join(lines).rstrip() + "\n",
        "workloads": tuple(workloads),
        "passes": tuple(declared.KERNELSWEEP_PASSES),
    }
    return problem.model_copy(update=changes)
