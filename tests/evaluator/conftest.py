import pytest

from kernelsweep.evaluator.local import LocalWorkers
from kernelsweep.evaluator.records.settings import EvalSettings


@pytest.fixture(scope="session")
def workers():
    with LocalWorkers() as shared:
        yield shared


@pytest.fixture(scope="session")
def judge(workers):
    def call(problem, source, action="submit", **settings):
        quick = {"backend": "cpp", "compile_baseline": False, "timing_budget_s": 0.2}
        return workers.call(action, problem, source, EvalSettings(**quick | settings)).verdict

    return call
