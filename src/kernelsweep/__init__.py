"""kernelsweep measures how well language models write GPU kernels.

The names in `__all__` are the whole public API. Every submodule is internal.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kernelsweep.analysis.api import analyze, read_episodes
    from kernelsweep.evaluator.local import evaluate
    from kernelsweep.evaluator.records.base import HarnessError
    from kernelsweep.evaluator.records.verdict import Verdict

__version__ = "0.1.0"
__all__ = ["HarnessError", "Verdict", "analyze", "evaluate", "read_episodes"]

# Imported on first use, so that the command line starts at once.
_HOMES = {
    "HarnessError": "evaluator.records.base",
    "Verdict": "evaluator.records.verdict",
    "analyze": "analysis.api",
    "evaluate": "evaluator.local",
    "read_episodes": "analysis.api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'kernelsweep' has no attribute {name!r}")
    return getattr(importlib.import_module(f"kernelsweep.{_HOMES[name]}"), name)
