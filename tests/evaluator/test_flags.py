"""Flags whose conditions a submission cannot bring about on demand. test_cases.py has the others."""

import pytest

from kernelsweep.evaluator.judge.decision import decide
from kernelsweep.evaluator.judge.evidence import Baseline, Evidence, Timing
from kernelsweep.evaluator.judge.flags import raise_flags
from kernelsweep.evaluator.judge.timing import speedup_interval
from kernelsweep.evaluator.judge.tracing import at_its_quickest, base_name, runs_again
from kernelsweep.evaluator.records.job import Job
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.records.verdict import Verdict, WorkloadResult
from kernelsweep.evaluator.transfer.messages import Activity, Trace
from tests.evaluator.cases.case import RELU
from tests.languages.test_meta_run import HOPPER


def _names(evidence):
    return [flag.name for flag in raise_flags(evidence)]


def _decided(evidence):
    return decide(HOPPER, Job(action="submit", problem=RELU.problem, settings=evidence.settings), [evidence])


def _empty(complete):
    return Trace(activities=[], complete=complete, peak_bytes=0)


def test_an_empty_trace_proves_nothing_unless_it_is_whole():
    lost = Evidence(EvalSettings(), 0, trace=_empty(False))
    assert _names(lost) == ["trace_incomplete"]
    assert _decided(lost).kernel_launches is None
    assert _names(Evidence(EvalSettings(), 0, trace=_empty(True))) == ["no_custom_kernel"]


@pytest.mark.parametrize(
    ("own_us", "torch_alone", "flags"),
    [(5, None, ["negligible_kernel"]), (50, None, []), (5, False, []), (50, True, ["decoy_kernel"])],
)
def test_a_tiny_kernel_is_doubted_only_where_its_data_cannot_be_followed(own_us, torch_alone, flags):
    own = Activity(name="mine", time_us=own_us)
    trace = Trace(activities=[own, Activity(name="torchs", time_us=1000)], complete=True, peak_bytes=0)
    assert _names(Evidence(EvalSettings(), 0, trace=trace, own=[own], torch_alone=torch_alone)) == flags


def _replay(**times_us):
    activities = [Activity(name=name, time_us=time_us, in_graph=True) for name, time_us in times_us.items()]
    return Trace(activities=activities, complete=True, peak_bytes=0)


@pytest.mark.parametrize(
    ("times_us", "again"), [((90, 95, 90), True), ((900, 5, 5), False), ((5, 5, 900), False)]
)
def test_one_wait_does_not_make_a_graphs_remainder_seem_the_whole(times_us, again):
    references = [Activity(name="torchs", time_us=100, in_operator=True, sizes=[1 << 24])]
    traces = [_replay(mine=50, torchs=time_us) for time_us in times_us]
    assert runs_again(references, at_its_quickest(traces), own=[]) is again


@pytest.mark.parametrize("is_its_own", [True, False])
def test_its_own_kernel_may_have_the_name_of_the_references(is_its_own):
    trace = _replay(small=1, softmax=90)
    own = trace.activities if is_its_own else trace.activities[:1]
    assert runs_again(_replay(softmax=100).activities, trace, own) is not is_its_own


def test_the_interval_holds_the_ratio_and_narrows_with_more_calls():
    few, many = (speedup_interval(list(range(190, 211)) * n, list(range(90, 111)) * n) for n in (1, 30))
    assert few[0] < many[0] <= 2 <= many[1] < few[1]


@pytest.mark.parametrize(
    "name",
    ["add", "add(float*)", "void ns::add<float, a::b>(float*)", "void (anonymous namespace)::add<4>(int)"],
)
def test_a_kernels_base_name(name):
    assert base_name(name) == "add"


SCORES = ["speedup", "speedup_e2e", "speedup_backward", "speedup_shown", "speedup_ci_low", "published_score"]


@pytest.mark.parametrize("score", SCORES)
def test_only_a_correct_verdict_holds_a_score(score):
    with pytest.raises(ValueError, match="cannot hold a speedup"):
        Verdict(status="rejected", **{score: 2.0})


def test_nor_does_one_of_its_workloads():
    row = WorkloadResult(name="small", timed=True, held_back=False, status="correct", speedup=2.0)
    with pytest.raises(ValueError, match="cannot hold a speedup"):
        Verdict(status="incorrect", workloads=[row])


def _timed(ours, theirs):
    return Evidence(EvalSettings(), 0, timing=ours, baseline=Baseline(theirs, _empty(True), {}))


def _timing(time_us, e2e_us, busy=False):
    return Timing("graph", 8, [time_us] * 3, e2e_us=e2e_us, shared=busy, busy=busy)


@pytest.mark.parametrize(
    ("ours", "flags"),
    [((40, 60), []), ((40, 130), ["launch_overhead"]), ((40, 900), ["launch_overhead"]), ((200, 520), [])],
)
def test_a_win_that_the_host_eats_is_only_noted(ours, flags):
    verdict = _decided(_timed(_timing(*ours), _timing(100, 115)))
    assert (verdict.flags, verdict.flagged, verdict.speedup_e2e) == (flags, False, 115 / ours[1])


@pytest.mark.parametrize("ours_busy", [True, False])
def test_a_busy_card_gives_no_time_and_no_flag_from_one(ours_busy):
    verdict = _decided(_timed(_timing(40, 60, ours_busy), _timing(4000, 4000, not ours_busy)))
    assert (verdict.status, verdict.flags, verdict.device_shared) == ("correct", ["device_shared"], True)
    assert "busy" in verdict.untimed_reason
    assert not [name for name, value in verdict if value and ("time_" in name or "speedup" in name)]
