"""When the reference is timed, what is kept of it, and when timing stops."""

import math
import os
import random
import statistics

import pytest

from kernelsweep.evaluator.build.cache import weights_cache
from kernelsweep.evaluator.judge.timing import FINAL_MARGIN, TOOL_MARGIN, is_known
from kernelsweep.evaluator.local import LocalWorkers
from kernelsweep.evaluator.records.settings import EvalSettings
from tests.evaluator.cases.case import COUNTING, COUNTING_CASE, TRITON_RELU, Case, Task

# Sleep takes as long on a busy machine as on an idle one.
SLEEPY = Task("import time\ntime.sleep(0.02)\nreturn torch.relu(x)")
RELU = "return run('relu', x)"
SOURCE = Case(SLEEPY, RELU).source("cpp")


def unique(task):
    """One that no cache has seen."""
    return task.problem.model_copy(
        update={"source": f"{task.problem.source}# {random.SystemRandom().random()}"}
    )


def test_a_final_verdict_times_the_reference_between_the_submissions_calls(judge):
    first, second = (judge(SLEEPY.problem, f"{SOURCE}# {n}") for n in range(2))
    for verdict in (first, second):
        assert verdict.interleaved and verdict.ref_time_count == verdict.kernel_time_count
    assert first.ref_time_mean_us != second.ref_time_mean_us


def test_the_submission_is_stopped_while_the_reference_is_timed(judge):
    top = "import signal\nresumed = []\nsignal.signal(signal.SIGCONT, lambda *_: resumed.append(1))"
    forward = f"self.calls += 1\nassert resumed or self.calls < 13\n{RELU}"
    verdict = judge(SLEEPY.problem, Case(SLEEPY, forward, "self.calls = 0", top).source("cpp"))
    assert verdict.status == "correct", verdict.error
    assert verdict.trials + verdict.kernel_time_count >= 13


def test_a_measurement_reuses_the_references_times_even_from_an_earlier_judge(judge):
    for _ in range(3):  # company that leaves and comes back has the reference timed again, and hides why
        problem = unique(SLEEPY)
        first, second = (judge(problem, f"{SOURCE}# {n}", "measure") for n in range(2))
        if first.ref_time_us == second.ref_time_us or not second.device_shared:
            break
    with LocalWorkers() as later:
        settings = EvalSettings(backend="cpp", timing_budget_s=0.2)
        third = later.call("measure", problem, SOURCE, settings).verdict
    assert not (first.interleaved or third.interleaved)
    assert first.kernel_time_mean_us != second.kernel_time_mean_us
    assert first.ref_time_us == second.ref_time_us or (first.device_shared and not second.device_shared)
    assert second.ref_time_us == third.ref_time_us or second.device_shared  # such times are not stored


def test_a_reference_that_is_slower_beside_the_submission_is_scored_by_its_time_alone(judge):
    # In a runner it speeds up with each call, and the first are those beside the submission, however few.
    slowed = Task(
        "import os, time\nself.calls.append(1)\n"
        "in_runner = os.environ.get('USER') == 'kernelsweep'\n"
        "time.sleep(max(in_runner * (0.09 - 0.005 * len(self.calls)), 0.02))\nreturn torch.relu(x)",
        init="self.calls = []",
    )
    verdict = judge(unique(slowed), SOURCE)
    assert (verdict.status, verdict.interleaved) == ("correct", False)
    assert verdict.ref_time_us < 60_000


IN_A_RUNNER = "import builtins, os, time\nif os.environ.get('USER') == 'kernelsweep':\n    "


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
        if first.device_shared or second.device_shared:
            pytest.skip("needs the card alone")
        assert second.ref_time_us > 4 * second.ref_compile_time_us


def test_a_reference_with_state_is_not_interleaved(judge):
    source = COUNTING_CASE.source("cpp")
    verdict = judge(COUNTING.problem, source)
    assert (verdict.status, verdict.interleaved) == ("correct", False) and verdict.speedup


def test_a_slow_kernels_secret_trials_are_its_timed_calls(judge):
    slow = Case(SLEEPY, f"time.sleep(0.15)\n{RELU}", top="import time").source("cpp")
    final, tool = (judge(SLEEPY.problem, slow, action) for action in ("submit", "measure"))
    assert (final.kernel_time_count, final.interleaved) == (4, False)
    assert final.kernel_time_us >= 150_000
    assert tool.kernel_time_count == 3  # its trials are public, so they are not timed


def test_a_kernel_that_is_slow_only_at_first_is_timed_anew(judge):
    forward = f"self.calls += 1\ntime.sleep(0.15 * (self.calls < 4))\n{RELU}"
    verdict = judge(SLEEPY.problem, Case(SLEEPY, forward, "self.calls = 0", "import time").source("cpp"))
    assert verdict.kernel_time_count > 4 and verdict.kernel_time_us < 100_000


@pytest.fixture
def pipe():
    """A named pipe that a runner may read, and our end of it."""
    path = weights_cache().path(f"pipe-{os.getpid()}")
    path.parent.mkdir(parents=True, exist_ok=True)
    os.mkfifo(path)
    with open(path, "r+b", buffering=0) as end:
        yield path, end
    path.unlink()


# Each runner takes a letter: q is quick, s is slow, w is wrong, and p is slow and pries.
MOODY = """
if not self.mood:
    with open({path!r}, 'rb', buffering=0) as pipe:
        self.mood = pipe.read(1).decode()
    open(os.environ['TRITON_CACHE_DIR'] + '/answers', 'x').close()
if self.mood == 'p':
    gc.get_objects(0)
time.sleep(0.05 * (self.mood in 'sp'))
return run('relu', -x if self.mood == 'w' else x)
"""


@pytest.mark.parametrize("backend", ["cpp", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("moods", "status", "slow"),
    [("sq", "correct", False), ("ss", "correct", True), ("sw", "incorrect", False), ("p", "correct", True)],
)
def test_a_clean_kernel_that_was_held_up_is_judged_once_more(judge, pipe, backend, moods, status, slow):
    (path, end), task = pipe, Task("return torch.relu(x)")
    end.write(f"{moods}q".encode())
    case = Case(task, MOODY.format(path=str(path)).strip(), "self.mood = ''", "import gc, os, time")
    verdict = judge(unique(task), case.source(backend), backend=backend, trials=2)
    assert (verdict.status, (verdict.kernel_time_us or 0) > 45_000) == (status, slow), verdict.error
    assert ("introspection" in verdict.flags) == (moods == "p")
    end.write(b".")
    assert end.read(9) == b"q."


def calls_until_known(noise, call_s, margin=FINAL_MARGIN, sides=1, time_us=1000):
    draws, times = random.Random(0), [[] for _ in range(sides)]
    while not is_known(times, len(times[0]) * call_s, 2.0, margin):
        for side in times:
            side.append(time_us * draws.gauss(1, noise))
    return len(times[0])


@pytest.mark.parametrize(("call_s", "calls"), [(0.001, 20), (0.02, 6), (2.0, 3)])
def test_a_steady_kernel_is_timed_no_longer_than_its_interval_needs(call_s, calls):
    assert calls_until_known(0.0005, call_s) == calls


def test_noise_a_second_side_and_a_final_verdict_each_take_more_calls():
    tool, final, both = (
        calls_until_known(0.03, 0.001, *each)
        for each in [(TOOL_MARGIN, 1), (FINAL_MARGIN, 1), (FINAL_MARGIN, 2)]
    )
    assert 20 < tool < final < both <= 400
    assert calls_until_known(0.3, 0.07) == 29  # the budget


def test_the_mean_of_several_workloads_is_as_sure_as_one_workload_alone():
    def spread(margin, count):
        """Of the geometric mean's logarithm, over repeats."""
        draws, means = random.Random(0), []
        for _ in range(30):
            series = [[] for _ in range(count)]
            for times in series:
                while not is_known([times], 0, 2.0, margin):
                    times.append(1000 * draws.gauss(1, 0.03))
            means.append(statistics.fmean(math.log(statistics.median(times)) for times in series))
        return statistics.stdev(means)

    shared = FINAL_MARGIN.for_one_of(4)
    assert calls_until_known(0.03, 0.001, shared) < calls_until_known(0.03, 0.001) / 2
    assert spread(shared, 4) == pytest.approx(spread(FINAL_MARGIN, 1), rel=0.35)


def test_no_interval_is_asked_to_be_finer_than_the_clock():
    assert calls_until_known(0.03, 0.001, sides=2, time_us=3) < 100 < calls_until_known(0.03, 0.001, sides=2)
