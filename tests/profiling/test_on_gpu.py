import shutil

import pytest

from kernelsweep.evaluator.local import LocalWorkers
from kernelsweep.evaluator.records.settings import EvalSettings
from tests.profiling.kernels import TRITON_MATMUL, TRITON_OVERRUN, cuda, line_of, problem

pytestmark = pytest.mark.gpu

# The margin that docs/profiling.md states between a profile's time and a verdict's.
MARGIN, MARGIN_US = 0.10, 5


def copying(size):
    return problem("x.clone()", (size,))


def call(workers, action, task, source, options={}, **settings):  # noqa: B006
    backend = "triton" if "triton" in source else "cuda"
    chosen = EvalSettings(backend=backend, compile_baseline=False, timing_budget_s=0.2, trials=1, **settings)
    answer = workers.call(action, task, source, chosen, options)
    print(f"{action} took {answer.gpu_s:.1f} s:", answer.report, answer.verdict, sep="\n")
    if "not installed" in (answer.report or "") or "ERR_NVGPUCTRPERM" in (answer.report or ""):
        pytest.skip(answer.report)
    return answer


@pytest.mark.parametrize(
    "task, source, bottleneck, scores",
    [
        (copying(1 << 26), cuda("coalesced"), "memory", (0.7, 1)),
        (copying(1 << 26), cuda("strided"), "uncoalesced", (0.005, 0.3)),
        (problem("x @ y", (4096, 4096), (4096, 4096)), TRITON_MATMUL, "compute", (0.3, 1)),
        (copying(1024), cuda("coalesced"), "launch", (0, 0.01)),
    ],
    ids=["coalesced", "strided", "matmul", "tiny"],
)
def test_the_profile_names_the_bottleneck_and_agrees_with_the_verdict(
    workers, task, source, bottleneck, scores
):
    answer = call(workers, "submit", task, source, profile_submission=True, measure_energy=True)
    assert answer.verdict.status == "correct" and answer.profile.source == "ncu"
    (kernel,) = answer.profile.kernels
    assert kernel.custom and kernel.bottleneck == bottleneck and kernel.hints
    shares = [getattr(kernel, f"{name}_pct") for name in ("dram", "compute", "l1_hit", "l2_hit", "occupancy")]
    assert all(0 <= share <= 100 for share in (*shares, kernel.roofline_pct))
    assert len(kernel.stalls) == 5 and 0 < sum(stall.share_pct for stall in kernel.stalls) <= 100
    timed = answer.verdict.kernel_time_us
    assert abs(answer.profile.time_us - timed) <= MARGIN * timed + MARGIN_US
    assert scores[0] < answer.verdict.sol_score <= scores[1]
    if bottleneck != "launch":
        assert 20 < answer.verdict.energy_j / (timed * 1e-6) < 2000  # watts


def test_many_launches_are_grouped_and_library_kernels_told_apart(workers):
    source = cuda("piecewise").replace('extension.copy(x, "piecewise")', 'extension.copy(x, "piecewise") * 1')
    profile = call(workers, "profile", copying(1 << 16), source).profile
    assert [(kernel.custom, kernel.launches) for kernel in profile.kernels] == [(True, 64), (False, 1)]
    assert all(kernel.registers for kernel in profile.kernels)
    assert "64 times" in profile.kernels[0].hints[0]


def test_without_permission_it_falls_back_and_says_why(tmp_path, monkeypatch):
    refusing = tmp_path / "bin" / "ncu"
    refusing.parent.mkdir()
    refusing.write_text("#!/bin/sh\necho '==ERROR== ERR_NVGPUCTRPERM - no permission'\nexit 1\n")
    refusing.chmod(0o755)
    monkeypatch.setenv("PATH", str(refusing.parent), prepend=":")
    assert shutil.which("ncu") == str(refusing)
    with LocalWorkers() as workers:
        profile = workers.call(
            "profile", copying(1000), TRITON_OVERRUN, EvalSettings(backend="triton")
        ).profile
    (kernel,) = profile.kernels
    assert (profile.source, kernel.custom, kernel.dram_pct) == ("torch", True, None)
    assert kernel.time_us > 0 and "may not read" in profile.missing


@pytest.mark.parametrize("source", [cuda("overrun"), TRITON_OVERRUN], ids=["cuda", "triton"])
def test_the_sanitizer_finds_a_write_that_the_check_misses(workers, source):
    assert call(workers, "check", copying(1000), source).verdict.status == "correct"
    report = call(workers, "sanitize", copying(1000), source).report
    assert "Invalid __global__ write" in report
    assert f"submission.py:{line_of(source, 'one past the end')}" in report


def test_the_sanitizer_finds_a_race(workers):
    report = call(workers, "sanitize", copying(256), cuda("racy"), {"tool": "racecheck"}).report
    assert f"submission.py:{line_of(cuda('racy'), 'no barrier')}" in report


def test_the_sanitizer_passes_a_sound_kernel(workers):
    assert "found no" in call(workers, "sanitize", copying(1024), cuda("coalesced")).report


@pytest.mark.parametrize("source", [cuda("spilling"), TRITON_OVERRUN], ids=["cuda", "triton"])
def test_both_backends_disassemble(workers, source):
    sass, ptx = (
        call(workers, "disassemble", copying(256), source, {"format": f}).report for f in ("sass", "ptx")
    )
    assert "STG" in sass and "registers: " in sass and "st.global" in ptx
    assert ("(STL)" in sass) == ("spilling" in source)


def test_the_measured_ceilings_fit_the_specs(workers):
    specs = workers.station("cuda").info().specs
    assert specs["warp_size"] == 32 and specs["max_threads_per_block"] == 1024
    report = call(workers, "roofline", copying(1024), "").report
    measured = float(report.split("memory bandwidth: ")[1].split()[0].replace(",", ""))
    assert 0.6 < measured / specs["peak_bandwidth_gb_s"] < 1.05 and "tf32" in report
