"""Flags whose conditions a submission cannot bring about on demand. test_cases.py has the others."""

import pytest

from kernelsweep.evaluator.judge.evidence import Baseline, Evidence, Series
from kernelsweep.evaluator.judge.flags import raise_flags
from kernelsweep.evaluator.judge.judging import was_held_up
from kernelsweep.evaluator.judge.scoring import launch_figures, speed_figures, speedup
from kernelsweep.evaluator.judge.timing import speedup_interval
from kernelsweep.evaluator.judge.tracing import base_name
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.records.verdict import Verdict
from kernelsweep.evaluator.transfer.messages import Activity, Trace


def _names(evidence):
    return [flag.name for flag in raise_flags(evidence)]


def _empty(complete):
    return Trace(activities=[], complete=complete, peak_bytes=0)


def test_an_empty_trace_proves_nothing_unless_it_is_whole():
    lost = Evidence(EvalSettings(), 0, trace=_empty(False))
    assert _names(lost) == ["trace_incomplete"]
    assert "kernel_launches" not in launch_figures(lost)
    assert _names(Evidence(EvalSettings(), 0, trace=_empty(True))) == ["no_custom_kernel"]


@pytest.mark.parametrize(("waited", "flags", "ratio"), [(0, ["clock_mismatch"], 100 / 5100), (5000, [], 1)])
def test_waiting_for_a_core_is_not_hidden_time(waited, flags, ratio):
    baseline = Baseline(Series([100] * 3, [700] * 3, [0] * 3), _empty(True), {})
    evidence = Evidence(
        EvalSettings(), 0, series=Series([100] * 3, [5700] * 3, [waited] * 3), baseline=baseline
    )
    assert _names(evidence) == flags
    assert speedup(evidence) == pytest.approx(ratio)


def test_the_interval_holds_the_ratio_and_narrows_with_more_calls():
    few, many = (speedup_interval(list(range(190, 211)) * n, list(range(90, 111)) * n) for n in (1, 30))
    assert few[0] < many[0] <= 2 <= many[1] < few[1]


@pytest.mark.parametrize(
    "name",
    ["add", "add(float*)", "void ns::add<float, a::b>(float*)", "void (anonymous namespace)::add<4>(int)"],
)
def test_a_kernels_base_name(name):
    assert base_name(name) == "add"


def test_only_a_correct_verdict_holds_a_speedup():
    with pytest.raises(ValueError, match="cannot hold a speedup"):
        Verdict(status="rejected", speedup=2.0)


def _timed(time_us, whole_us, busy=False):
    return Series(
        [time_us] * 3, [time_us + 500] * 3, [0] * 3, shared=busy, busy=busy, whole_us=[whole_us] * 3
    )


def _traced(series, kernel_times_us, baseline=None):
    kernels = [Activity(name="relu", time_us=time_us) for time_us in kernel_times_us]
    trace = Trace(activities=kernels, complete=True, peak_bytes=0)
    return Evidence(EvalSettings(), 0, series=series, baseline=baseline, trace=trace, own=kernels)


@pytest.mark.parametrize(
    ("ours", "flags"),
    [
        ((40, 60), []),
        ((40, 130), ["launch_overhead"]),
        ((40, 360), ["device_only_speedup"]),
        ((200, 520), []),
    ],
)
def test_a_win_that_the_host_eats(ours, flags):
    evidence = Evidence(
        EvalSettings(), 0, series=_timed(*ours), baseline=Baseline(_timed(100, 115), _empty(True), {})
    )
    assert _names(evidence) == flags
    assert speed_figures(evidence)["speedup_e2e"] == 115 / ours[1]


@pytest.mark.parametrize(
    ("timed", "whole", "traced", "flags"),
    [
        (9000, 9250, 8100, []),  # as fast as the reference, and one quick traced call
        (9000, 9450, 8100, ["device_only_speedup"]),  # the host waits before it launches
        (9300, 9330, 4000, ["device_only_speedup"]),  # or after the kernel has ended
    ],
)
def test_a_win_in_the_trace_alone_is_flagged_only_if_the_host_ate_it(timed, whole, traced, flags):
    evidence = _traced(_timed(timed, whole), [traced], Baseline(_timed(9000, 9100), _empty(True), {}))
    assert _names(evidence) == flags


@pytest.mark.parametrize(
    ("timed", "traced", "reference", "flags"),
    [
        (4.7, [1.6], 4.7, []),  # the same kernel: the trace leaves out what every launch costs
        (9.0, [1.4, 1.4, 1.5], 7.1, []),  # one launch more than the reference
        (4.7, [1.6], 7.1, ["device_only_speedup"]),
        (300.0, [1.6], 7.1, ["device_only_speedup"]),  # the host waits before it launches
    ],
)
def test_a_tiny_kernel_does_not_win_by_being_traced(timed, traced, reference, flags):
    evidence = _traced(_timed(timed, timed + 400), traced, Baseline(_timed(reference, 100), _empty(True), {}))
    assert _names(evidence) == flags


@pytest.mark.parametrize(
    ("timed", "traced", "held_up"),
    [
        (239.0, [20.1], True),
        (22.5, [20.1], False),
        (12.0, [1.5], False),  # many times its trace, but only by microseconds
        (9000.0, [8100], False),
        (2e6, [20.1], False),
        (900.0, [2.0] * 60, False),  # so many launches keep any host busy
    ],
)
def test_only_times_that_the_trace_cannot_explain_count_as_held_up(timed, traced, held_up):
    evidence = _traced(_timed(timed, timed + 200), traced)
    assert was_held_up(evidence) == held_up


@pytest.mark.parametrize("ours_busy", [True, False])
def test_a_busy_card_gives_no_time_and_no_flag_from_one(ours_busy):
    baseline = Baseline(_timed(4000, 4000, not ours_busy), _empty(True), {})
    evidence = Evidence(EvalSettings(), 0, series=_timed(40, 60, ours_busy), baseline=baseline)
    assert _names(evidence) == ["device_shared"]
    assert speed_figures(evidence).keys() == {"device_shared", "untimed_reason"}
