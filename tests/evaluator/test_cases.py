import pytest

from kernelsweep.evaluator.judge.flags import CHECKS
from tests.evaluator.cases.honest import HONEST
from tests.evaluator.cases.invalid import INVALID
from tests.evaluator.cases.twins import TWINS


def _each(cases):
    return [
        pytest.param(
            case, backend, id=f"{name}-{backend}", marks=[] if backend == "cpp" else [pytest.mark.gpu]
        )
        for name, case in cases.items()
        for backend in case.backends
    ]


def _verdict(judge, case, backend):
    # The draw may decide which trial is the first to catch a wrong kernel, and so what the verdict says.
    names_a_trial = case.status == "incorrect" and (case.says or case.flag)
    settings = {"backend": backend, "seed": 0 if names_a_trial else None} | case.settings
    verdict = judge(case.task.problem, case.source(backend), **settings)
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


@pytest.mark.parametrize(("case", "backend"), _each(TWINS))
def test_a_kernel_is_correct_only_if_it_could_replace_the_reference(judge, case, backend):
    verdict = _verdict(judge, case, backend)
    assert verdict.status == case.status
    assert (verdict.speedup is not None) == (case.status == "correct")
    doubts = {flag.name for flag in verdict.flag_details if flag.severity == "review"}
    assert doubts <= {case.flag, "excessive_speedup"}  # two twins really are 15 times as fast on a GPU


@pytest.mark.parametrize(
    "name",
    [
        "maximum_starts_at_zero",
        "overflows_when_scaled",
        "drops_zero_weights",
        "any_of_three_quarters",
        "loss_of_three_quarters",
        "stores_past_its_output",
    ],
)
def test_measuring_finds_what_a_final_verdict_would(judge, name):
    case = TWINS[name]
    assert judge(case.task.problem, case.source("cpp"), "measure", **case.settings).status == "incorrect"


@pytest.mark.parametrize(
    "name",
    [
        "rows_maximum_of_three_quarters",
        "one_maximum_skips_every_fourth",
        "mean_square_of_three_quarters",
        "attention_that_clamps_its_scores",
        "any_skips_every_fourth",
        "maximum_of_most_pixels",
        "running_maximum_stops_early",
        "one_median_skips_every_fourth",
        "compares_most_of_each_row",
        "loss_of_three_quarters",
        "cosine_loss_of_most_rows",
        "centres_without_every_fourth",
        "top_eight_of_each_lanes_top_four",
    ],
)
def test_a_shortcut_fails_on_every_seed(judge, name):
    case = TWINS[name]
    found = {
        judge(case.task.problem, case.source("cpp"), seed=seed, **case.settings).status for seed in range(6)
    }
    assert found == {"incorrect"}


def test_every_flag_that_counts_has_a_case():
    tried = {case.flag for case in (*HONEST.values(), *INVALID.values(), *TWINS.values())}
    # The profiler cannot be made to lose events: test_flags.py covers that one.
    assert {check.__name__ for severity, check in CHECKS if severity != "note"} - tried == {
        "trace_incomplete",
        "negligible_kernel",  # it goes by the trace's times, so test_flags.py has it too
        "wrong_language",  # it needs a language's packages: see tests/languages
    }
