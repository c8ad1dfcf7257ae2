"""Each installed language, judged on a GPU."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernelsweep.evaluator.local import LocalWorkers
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.problems.record import Problem
from tests.languages import cases, hopper_kernels

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def workers():
    with LocalWorkers() as started:
        yield started


def call(workers, action, backend, source, problem=None, **settings):
    chosen = EvalSettings(backend=backend, compile_baseline=False, timing_budget_s=0.1, trials=2, **settings)
    task = Problem(name="product", source=problem or cases.problem())
    answer = workers.call(action, task, source, chosen)
    verdict = answer.verdict and answer.verdict.model_dump(exclude_none=True)
    print(f"{action} for {backend} held the card for {answer.gpu_s:.1f} s:", answer.report, verdict, sep="\n")
    return answer


def need_hopper(workers):
    if workers.station("cuda").info().arch != "9.0":
        pytest.skip("needs a Hopper card")


@pytest.mark.parametrize("language", cases.LANGUAGES)
def test_each_kind_of_submission_gets_its_verdict(workers, language):
    broken = cases.broken(language)
    sources = [cases.honest(language), cases.wrong(language), broken, cases.only_torch(language)]
    with ThreadPoolExecutor() as pool:  # so that they are built side by side
        half = pool.submit(call, workers, "check", language, cases.honest(language, "bf16"), precision="bf16")
        verdicts = list(pool.map(lambda source: call(workers, "submit", language, source).verdict, sources))
    honest, _, unbuilt, wrapper = verdicts
    assert [each.status for each in verdicts] == ["correct", "incorrect", "compile_error", "rejected"]
    assert (honest.kernel_launches, honest.custom_time_share, honest.language) == (1, 1, language)
    assert honest.speedup and not honest.flagged and re.search(r"\d", honest.backend_version)
    line = cases.line_of("no_such_thing", broken)
    assert re.search(rf"submission.py(:|\"?, line ){line}\b", unbuilt.error)
    assert wrapper.cause == "no_custom_kernel"
    assert half.result().verdict.status == "correct"


@pytest.mark.parametrize("language", cases.LANGUAGES)
def test_the_profiler_and_the_disassembler_see_the_kernel(workers, language):
    source = cases.honest(language)
    assert "STG" in call(workers, "disassemble", language, source).report
    profile = call(workers, "profile", language, source).profile
    assert [kernel.custom for kernel in profile.kernels] == [True]
    assert profile.source == "ncu" or re.search("not installed|ERR_NVGPUCTRPERM", profile.missing)


@pytest.mark.parametrize(
    "backend, written_in, status, flags",
    [
        ("gluon", "triton", "rejected", ["wrong_language"]),
        ("cutlass", "cuda", "rejected", ["wrong_language"]),
        ("triton", "tilelang", "correct", ["other_language"]),
        ("cuda", "cutlass", "correct", []),
        ("any", "cute", "correct", []),
        ("any", "thunderkittens", "correct", []),
    ],
)
def test_a_verdict_names_the_language_that_ran(workers, backend, written_in, status, flags):
    cases.need(backend)
    verdict = call(workers, "check", backend, cases.honest(written_in)).verdict
    assert (verdict.status, verdict.language, verdict.flags) == (status, written_in, flags)


def test_an_instantiated_cutlass_gemm_is_the_submission_s_own(workers):
    need_hopper(workers)
    source, problem = hopper_kernels.collective_gemm(), hopper_kernels.MATMUL_PROBLEM
    verdict = call(workers, "check", "cutlass", source, problem, precision="bf16").verdict
    assert (verdict.status, verdict.language, verdict.custom_time_share) == ("correct", "cutlass", 1)


def test_thunderkittens_can_copy_with_tma(workers):
    need_hopper(workers)
    assert call(workers, "check", "thunderkittens", hopper_kernels.tma_product()).verdict.status == "correct"
