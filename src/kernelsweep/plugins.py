"""What a package needs to add a backend, a problem format, a strategy, a tool or a metric."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kernelsweep.agents.context import Context
    from kernelsweep.agents.kernels import Kernel
    from kernelsweep.agents.strategies.strategy import Strategy
    from kernelsweep.agents.tools.tool import Tool, ToolInput, ToolOutput
    from kernelsweep.analysis.stats.metric import Metric
    from kernelsweep.evaluator.backends.backend import Backend, HeaderLibrary
    from kernelsweep.problems.formats.format import ProblemFormat
    from kernelsweep.problems.record import Problem
    from kernelsweep.problems.workloads import Tolerance, Workload

__all__ = [
    "Backend",
    "Context",
    "HeaderLibrary",
    "Kernel",
    "Metric",
    "Problem",
    "ProblemFormat",
    "Strategy",
    "Tolerance",
    "Tool",
    "ToolInput",
    "ToolOutput",
    "Workload",
]

# Imported on first use: every runner loads its backend, and should load nothing else.
_HOMES = {
    "Backend": "evaluator.backends.backend",
    "Context": "agents.context",
    "HeaderLibrary": "evaluator.backends.backend",
    "Kernel": "agents.kernels",
    "Metric": "analysis.stats.metric",
    "Problem": "problems.record",
    "ProblemFormat": "problems.formats.format",
    "Strategy": "agents.strategies.strategy",
    "Tolerance": "problems.workloads",
    "Tool": "agents.tools.tool",
    "ToolInput": "agents.tools.tool",
    "ToolOutput": "agents.tools.tool",
    "Workload": "problems.workloads",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'kernelsweep.plugins' has no attribute {name!r}")
    return getattr(importlib.import_module(f"kernelsweep.{_HOMES[name]}"), name)
