"""One small problem, and submissions for it, that all the service's tests share so that few are built."""

from kernelsweep.evaluator.backends.backend import BACKENDS
from kernelsweep.evaluator.records.settings import EvalSettings

QUICK = {"backend": "cpp", "compile_baseline": False, "timing_budget_s": 0.05, "trials": 1}
PROBLEM, RIGHT = BACKENDS["cpp"].known_good(EvalSettings(backend="cpp"))
OTHER_PROBLEM = PROBLEM.replace("a * b + 1", "a * b + 2")
BROKEN = "class ModelNew(:\n"
ONLY_TORCH = "class ModelNew(Model):\n    pass\n"

# A sweep, Python, HTTP and MCP are each tested with this kernel, and must all give it this verdict.
SNOOPING = (
    RIGHT
    + """

class ModelNew(ModelNew):
    def forward(self, a, b):
        __import__("gc").get_objects(0)
        return super().forward(a, b)
"""
)
SNOOPING_VERDICT = ("correct", ["introspection"])


def status_and_flags(verdict):
    """Without the note that depends on what else the machine is doing."""
    return verdict["status"], [flag for flag in verdict["flags"] if flag != "device_shared"]
