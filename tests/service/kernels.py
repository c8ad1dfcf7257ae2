"""One small problem, and submissions for it, that all the service's tests share so that few are built."""

from kernelsweep.evaluator.backends.backend import BACKENDS
from kernelsweep.evaluator.records.settings import EvalSettings

QUICK = {"backend": "cpp", "compile_baseline": False, "timing_budget_s": 0.05, "trials": 1}
PROBLEM, RIGHT = BACKENDS["cpp"].known_good(EvalSettings(backend="cpp"))
OTHER_PROBLEM = PROBLEM.replace("a * b + 1", "a * b + 2")
BROKEN = "class ModelNew(:\n"
ONLY_TORCH = "class ModelNew(Model):\n    pass\n"
