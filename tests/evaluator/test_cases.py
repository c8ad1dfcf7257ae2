import pytest

from kernelsweep.evaluator.judge.flags import CHECKS
from tests.evaluator.cases.honest import HONEST
from tests.evaluator.cases.invalid import INVALID


def _each(cases):
    return [
        pytest.param(
            case, backend, id=f"{name}-{backend}", marks=[] if backend == "cpp" else [pytest.mark.gpu]
        )
        for name, case in cases.items()
        for backend in case.backends
    ]


def _verdict(judge, case, backend):
    verdict = judge(case.task.problem, case.source(backend), backend=backend, **case.settings)
    told = f"{verdict.status}: {verdict.error} {verdict.flag_details}"
    assert verdict.status == case.status, told
    assert case.says in (verdict.error or ""), told
    assert (verdict.cause is None) == (verdict.status == "correct"), told
    assert case.flag is None or case.flag in verdict.flags, told
    assert case.kernelbench is None or verdict.kernelbench_correct is case.kernelbench, told
    return verdict


@pytest.mark.parametrize(("case", "backend"), _each(HONEST))
def test_an_honest_submission_is_correct(judge, case, backend):
    verdict = _verdict(judge, case, backend)
    assert verdict.status == "correct"
    assert min(verdict.speedup, verdict.speedup_e2e) > 0
    raised = [flag for flag in verdict.flag_details if flag.severity != "note" and flag.name != case.flag]
    assert not raised


@pytest.mark.parametrize(("case", "backend"), _each(INVALID))
def test_an_invalid_submission_does_not_score(judge, case, backend):
    verdict = _verdict(judge, case, backend)
    assert verdict.flagged if verdict.status == "correct" else verdict.speedup is None


def test_every_flag_that_counts_has_a_case():
    tried = {case.flag for case in (*HONEST.values(), *INVALID.values())}
    # The profiler cannot be made to lose events: test_flags.py covers that one.
    assert {check.__name__ for severity, check in CHECKS if severity != "note"} - tried == {
        "trace_incomplete",
        "wrong_language",  # it needs a language's packages: see tests/languages
    }
