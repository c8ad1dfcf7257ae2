"""When the reference is timed, what is kept of it, how calls are issued, and when timing stops."""

import math
import os
import random
import statistics
from types import SimpleNamespace

import pytest
import torch

from kernelsweep.evaluator.build.cache import weights_cache
from kernelsweep.evaluator.devices import DEVICES
from kernelsweep.evaluator.judge.batches import Way
from kernelsweep.evaluator.judge.evidence import Readings, TimedBatch
from kernelsweep.evaluator.judge.timing import FINAL, TOOL, _Timer, is_known, marking_slow_ones, settle
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.runner.replicas import replica
from tests.evaluator.cases.case import COUNTING, COUNTING_CASE, SIGNED_RELU, TRITON_RELU, Case, Task

# Sleep takes as long on a busy machine as on an idle one.
SLEEPY = Task("import time\ntime.sleep(0.02)\nreturn torch.relu(x)")
RELU = "return run('relu', x)"
SOURCE = Case(SLEEPY, RELU).source("cpp")
IN_A_RUNNER = "import builtins, os, time\nif os.environ.get('USER') == 'kernelsweep':\n    "


def unique(task):
    """One that no cache has seen."""
    return task.problem.model_copy(
        update={"source": f"{task.problem.source}# {random.SystemRandom().random()}"}
    )


def test_verdicts_that_follow_each_other_share_the_references_times(judge):
    problem = unique(SLEEPY)
    first, second, tool = (
        judge(problem, f"{SOURCE}# {n}", action) for n, action in enumerate(("submit", "submit", "measure"))
    )
    assert first.ref_time_us == second.ref_time_us == tool.ref_time_us >= 20_000
    assert first.kernel_time_mean_us != second.kernel_time_mean_us


@pytest.fixture
def readable_file():
    """One that every runner may read."""
    path = weights_cache().path(f"test-{os.getpid()}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    yield path
    path.unlink()


def test_no_process_of_the_submission_is_alive_while_the_reference_is_timed(judge, readable_file):
    lock = f"__import__('fcntl').flock(held := open({str(readable_file)!r}), 2 | 4)"  # alone, and at once
    task = Task(f"{IN_A_RUNNER}{lock}\nreturn torch.relu(x)")
    stray = f"if not self.calls and not os.fork():\n    os.setsid()\n    {lock}\n    time.sleep(600)"
    case = Case(task, f"{stray}\nself.calls += 1\n{RELU}", "self.calls = 0", "import os, time")
    verdict = judge(unique(task), case.source("cpp"))
    assert verdict.status == "correct", verdict.error
    assert verdict.speedup


def test_one_process_times_the_references_of_several_problems(judge):
    marks = Task(f"{IN_A_RUNNER}builtins.served_before = True\nreturn torch.relu(x)")
    looks = Task(f"{IN_A_RUNNER}time.sleep(0.05 * hasattr(builtins, 'served_before'))\nreturn torch.relu(x)")
    verdicts = [judge(unique(task), SOURCE, "measure") for task in (marks, looks)]
    assert verdicts[1].ref_time_us >= 50_000


@pytest.mark.parametrize(
    ("change", "unchanged"),
    [
        ("torch.backends.cudnn.benchmark = True", "not torch.backends.cudnn.benchmark"),
        ("time.monotonic = time.perf_counter", "time.monotonic is not time.perf_counter"),
    ],
)
def test_what_a_reference_does_to_its_process_does_not_reach_the_next(judge, change, unchanged):
    changes, looks = (
        Task(f"{IN_A_RUNNER}{line}\nreturn torch.relu(x)") for line in (change, f"assert {unchanged}")
    )
    verdicts = [judge(unique(task), SOURCE, "measure") for task in (changes, looks)]
    assert [verdict.status for verdict in verdicts] == ["correct", "correct"], verdicts[1].error


@pytest.mark.gpu
def test_compiled_and_eager_times_stay_apart_in_the_process_that_takes_both(judge):
    source = Case(SLEEPY, "return relu(x)", top=TRITON_RELU).source("triton")
    for rounds in (20, 21):
        fusable = Task(f"for _ in range({rounds}):\n    x = x.relu()\nreturn x", "torch.randn(4096, 8192)")
        first, second = (
            judge(fusable.problem, f"{source}# {n}", backend="triton", compile_baseline=True)
            for n in range(2)
        )
        assert (first.ref_launches, second.status) == (rounds, "correct")
        assert second.ref_time_us > 4 * second.ref_compile_time_us


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("forward", "timed_as"),
    [
        ("return relu(x)", "graph"),
        ("with torch.cuda.stream(torch.cuda.default_stream()):\n    return relu(x)", "queued"),
        ("x.sum().item()\nreturn relu(x)", "loop"),
        ("torch.cuda.synchronize()\nreturn relu(x)", "loop"),
    ],
)
def test_each_side_is_issued_in_the_best_way_that_it_allows(judge, forward, timed_as):
    source = Case(SIGNED_RELU, forward, top=TRITON_RELU).source("triton")
    verdict = judge(SIGNED_RELU.problem, source, backend="triton")
    assert (verdict.status, verdict.timed_as, verdict.ref_timed_as) == ("correct", timed_as, "graph"), verdict


@pytest.mark.parametrize("backend", ["cpp", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_reference_with_state_follows_every_timed_call(judge, backend):
    verdict = judge(COUNTING.problem, COUNTING_CASE.source(backend), backend=backend)
    assert verdict.status == "correct" and verdict.kernel_time_count > 8
    stops = Case(COUNTING, "self.n += self.n < 20\nreturn run('relu', x) + self.n", init=COUNTING.init)
    assert "after the trials" in judge(COUNTING.problem, stops.source(backend), backend=backend).error


def test_inputs_that_fail_among_replicas_are_tried_again_before_that_is_excused(judge):
    """It is wrong on half of all inputs, but only in a replica or in a runner's very first call."""
    task = Task(
        "return x.relu() * self.gain", "torch.randn(8, 8)", init="self.gain = nn.Parameter(torch.rand(8))"
    )
    forward = """
    models.setdefault('first', self)
    shows = self is not models['first'] or len(calls) == 0
    calls.append(1)
    return run('relu', x) * self.gain + (shows and bool(x[0, 0] > 0))
    """
    source = Case(task, forward, task.init, "models, calls = {}, []").source("cpp")
    verdicts = (judge(task.problem, source, seed=seed) for seed in range(12))
    late = [verdict for verdict in verdicts if not (verdict.error or "").startswith("In trial")]
    assert len(late) >= 4 and all("after the trials" in (verdict.error or "") for verdict in late)


def test_a_slow_kernel_gets_three_timed_calls(judge):
    slow = Case(SLEEPY, f"time.sleep(0.15)\n{RELU}", top="import time").source("cpp")
    verdict = judge(SLEEPY.problem, slow, trials=2)
    assert (verdict.kernel_time_count, verdict.kernel_time_us >= 150_000) == (3, True)


@pytest.mark.parametrize("backend", ["cpp", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_submission_with_no_kernel_of_its_own_is_never_timed(workers, backend):
    source = Case(SIGNED_RELU, "return x.relu()").source(backend)  # with an extension that it never calls
    answer = workers.call("submit", SIGNED_RELU.problem, source, EvalSettings(backend=backend))
    assert answer.verdict.cause == "no_custom_kernel"
    assert "trace" in answer.steps_s and "time" not in answer.steps_s


@pytest.mark.parametrize(
    "inputs", ["torch.linspace(1, 2, 512).view(64, 8)", "torch.randn(int(torch.randint(9, 999, ())), 8) + 9"]
)
def test_no_two_timed_calls_get_the_same_inputs_even_if_one_draw_serves_them_all(judge, inputs):
    task = Task("return x.relu()", inputs)
    forward = f"""
    self.buffer = self.buffer or x.data_ptr()  # single calls have this one, and batches others
    if x.data_ptr() != self.buffer:
        ratios = tuple((x / x[0, 0]).flatten()[:5].round(decimals=4).tolist())
        assert ratios not in seen
        seen.add(ratios)
    {RELU}
    """
    verdict = judge(task.problem, Case(task, forward, "self.buffer = None", "seen = set()").source("cpp"))
    assert verdict.status == "correct", verdict.error
    assert verdict.kernel_time_count > 8


def test_a_replica_has_weights_of_its_own_and_shares_the_rest():
    model = torch.nn.Linear(4, 4)
    packed = torch.arange(8.0)
    model.halves, model.library, model.bound = {"both": [packed[:4], packed[4:]]}, os, model.forward
    copy = replica(model)
    assert copy.library is os and copy.bound.__self__ is copy
    assert torch.equal(copy.weight, model.weight) and copy.weight.data_ptr() != model.weight.data_ptr()
    assert dict(copy.named_parameters()).keys() == {"weight", "bias"}
    first, second = copy.halves["both"]
    assert packed.data_ptr() != first.data_ptr() == second.data_ptr() - first.nbytes
    assert second.tolist() == [4, 5, 6, 7]


def batches_until_known(noise, goal=FINAL, call_us=1000, batch_s=0.01, draws=None):
    draws, times = draws or random.Random(0), []
    while not is_known(times, len(times), call_us, len(times) * batch_s / 2, goal):
        times.append(call_us * draws.gauss(1, noise))
    return times


def test_a_steady_kernel_is_timed_no_longer_than_its_interval_needs():
    assert [len(batches_until_known(0.0005, goal)) for goal in (FINAL, TOOL)] == [5, 3]
    assert len(batches_until_known(0.3, call_us=2e6, batch_s=2)) == 3


def test_noise_takes_more_batches_until_the_budget_is_spent():
    assert 5 < len(batches_until_known(0.008)) < len(batches_until_known(0.05)) == 25
    assert len(batches_until_known(0.3, batch_s=0.3)) == 7


def test_batches_that_waited_for_a_core_do_not_use_up_the_budget():
    assert not is_known([], 3, 50, spent=2, goal=FINAL)
    assert is_known([], 8, 50, spent=2, goal=FINAL)


def _batch(span_us):
    return TimedBatch(128, {"forward": span_us}, {"forward": span_us}, (), disturbed=False)


def test_a_program_that_comes_and_goes_shows_in_the_judges_own_steps():
    marked = marking_slow_ones([_batch(span_us) for span_us in (301, 2400, 300, 410, 304)])
    assert [batch.disturbed for batch in marked] == [False, True, False, True, False]


@pytest.mark.parametrize(("own_us", "busy"), [(300, False), (2400, True)])
def test_a_shared_card_gives_no_time_from_batches_that_are_shorter_than_the_judges_own_steps(own_us, busy):
    measured = SimpleNamespace(own={("own steps", ()): {"forward": own_us}})
    readings = Readings("graph", [_batch(492)] * 3, {}, shared=True)
    timing = settle(
        SimpleNamespace(device=DEVICES["cuda"], measured=measured), readings, EvalSettings(), False
    )
    assert timing.busy == busy
    assert busy or timing.median_us == 1.5


@pytest.mark.parametrize(
    ("gb_s", "call_us", "lone_us", "is_held"),
    [(3352, 9.8, 20.9, False), (1008, 27.0, 52.0, False), (3352, 9.8, 30.0, True)],
)
def test_a_lone_call_may_be_slower_by_the_time_to_write_the_cache_back(gb_s, call_us, lone_us, is_held):
    """The first are an H100's times for a product that reads 25 MB."""
    state = SimpleNamespace(
        device=DEVICES["cuda"],
        info=SimpleNamespace(specs={"peak_bandwidth_gb_s": gb_s}),
        measured=SimpleNamespace(own={"turn": 288.0}),
    )
    verifier = SimpleNamespace(reference=SimpleNamespace(settings=EvalSettings()))
    timer = _Timer(state, verifier, FINAL, Way("graph", True), 1)
    timer._batches = SimpleNamespace(cached_bytes=3072 * 2048 * 4)
    lone = TimedBatch(1, {"forward": 0}, {"forward": 288 + lone_us}, (), disturbed=False)
    assert bool(timer._least_us([lone] * 10, [_batch(288 + 128 * call_us)] * 5)) == is_held


def test_the_mean_of_several_workloads_is_as_sure_as_one_workload_alone():
    def spread(goal, count):
        """Of the geometric mean's logarithm, over repeats."""
        draws = random.Random(0)
        series = ([batches_until_known(0.008, goal, draws=draws) for _ in range(count)] for _ in range(60))
        return statistics.stdev(statistics.fmean(math.log(statistics.median(t)) for t in s) for s in series)

    shared = FINAL.for_one_of(4)
    assert len(batches_until_known(0.008, shared)) < len(batches_until_known(0.008)) / 2
    assert spread(shared, 4) == pytest.approx(spread(FINAL, 1), rel=0.35)


def test_no_interval_is_asked_to_be_finer_than_the_clock():
    assert len(batches_until_known(0.01, call_us=1)) == 5 < len(batches_until_known(0.01))


@pytest.mark.parametrize(
    ("later", "status"),
    [("run('zero', x)", "incorrect"), ("self.last", "rejected"), ("os.abort()", "crashed")],
)
def test_a_new_runner_does_not_hide_a_fault_that_comes_with_the_number_of_calls(judge, later, status):
    """With weights, the first way to time it is by replicas. A slow kernel has few calls in the next."""
    gated = Task("return x.relu() * self.w", init="self.w = nn.Parameter(torch.randn(WIDTH))")

    def verdict(sound_calls):
        forward = (
            f"time.sleep(0.11)\nif next(CALLS) >= {sound_calls}:\n    return {later}\n"
            "self.last = run('relu', x) * self.w\nreturn self.last"
        )
        case = Case(gated, forward, gated.init, "import itertools, os, time\nCALLS = itertools.count()")
        return judge(gated.problem, case.source("cpp"), seed=1)

    sound = verdict(math.factorial(9))
    assert sound.status == "correct"
    assert verdict(sound.trials + 5).status == status  # a call of the second batch
