"""What a package needs to add a backend, a problem format, a strategy, a tool or a metric."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kernelsweep.agents.tools.tool import Tool
    from kernelsweep.analysis.stats.metric import Metric
    from kernelsweep.evaluator.backends.backend import Backend
    from kernelsweep.problems.formats.format import ProblemFormat
    from kernelsweep.problems.record import Problem

__all__ = ["Backend", "Metric", "Problem", "ProblemFormat", "Tool"]

# Imported on first use: every runner loads its backend, and should load nothing else.
_HOMES = {
    "Backend": "evaluator.backends.backend",
    "Metric": "analysis.stats.metric",
    "Problem": "problems.record",
    "ProblemFormat": "problems.formats.format",
    "Tool": "agents.tools.tool",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'kernelsweep.plugins' has no attribute {name!r}")
    return getattr(importlib.import_module(f"kernelsweep.{_HOMES[name]}"), name)
