import asyncio
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import kernelsweep
from kernelsweep.evaluator.backends.backend import BACKENDS
from kernelsweep.evaluator.records.settings import EvalSettings
from tests.evaluator.cases.case import COUNTING, COUNTING_CASE
from tests.sweep import harness
from tests.sweep.loopback_cluster import LoopbackCluster

QUICK = {"backend": "cpp", "compile_baseline": False, "timing_budget_s": 0.05, "trials": 1}
PROBLEM, RIGHT = BACKENDS["cpp"].known_good(EvalSettings(backend="cpp"))
OTHER_PROBLEM = PROBLEM.replace("a * b + 1", "a * b + 2")
ALWAYS_ZERO = PROBLEM.replace("a * b + 1", "a * b * 0")
BROKEN = "class ModelNew(:\n"


@pytest.fixture(scope="module")
def judge():
    with kernelsweep.Evaluator(**QUICK) as held:
        yield held


def test_paths_and_text_get_the_same_verdict(judge, tmp_path):
    (tmp_path / "a problem.py").write_text(PROBLEM)
    (tmp_path / "kernel.py").write_text(RIGHT)
    text = judge.evaluate(PROBLEM, RIGHT)
    files = judge.evaluate(str(tmp_path / "a problem.py"), tmp_path / "kernel.py")
    assert (text.status, files.status) == ("correct", "correct")
    assert text.seed != files.seed and text.kernel_time_us != files.kernel_time_us


def test_a_reference_with_state_is_timed_once(judge):
    source = COUNTING_CASE.source("cpp")
    first, second = (judge.evaluate(COUNTING.problem.source, source) for _ in range(2))
    assert (first.status, second.status) == ("correct", "correct")
    assert first.kernel_time_mean_us != second.kernel_time_mean_us
    assert first.ref_time_us == second.ref_time_us


def test_a_check_has_no_times_and_a_call_can_override_settings(judge):
    verdict = judge.check(PROBLEM, RIGHT, trials=2)
    assert (verdict.status, verdict.trials, verdict.speedup) == ("correct", 2, None)


def test_a_batch_comes_back_in_order(judge):
    pairs = [
        (OTHER_PROBLEM, RIGHT),
        (PROBLEM, BROKEN),
        (PROBLEM, RIGHT),
        (PROBLEM, "I give up."),
        (PROBLEM, ""),
    ]
    statuses = [verdict.status for verdict in judge.evaluate_many(iter(pairs))]
    assert statuses == ["incorrect", "compile_error", "correct", "compile_error", "compile_error"]


def test_it_works_inside_a_running_event_loop(judge):
    async def main():
        awaited = await asyncio.gather(judge.aevaluate(PROBLEM, RIGHT), judge.acheck(OTHER_PROBLEM, RIGHT))
        return [verdict.status for verdict in (*awaited, judge.check(PROBLEM, RIGHT))]

    assert asyncio.run(main()) == ["correct", "incorrect", "correct"]


def test_200_callers_at_once_all_get_their_own_answer(judge):
    together = threading.Barrier(200)

    def call(number):
        together.wait()
        if number % 20:
            return judge.check(PROBLEM, f"raise KeyError({number % 4})\n").error
        return judge.check(PROBLEM, RIGHT).status

    with ThreadPoolExecutor(200) as pool:
        for number, answer in enumerate(pool.map(call, range(200))):
            assert (f"KeyError: {number % 4}" if number % 20 else "correct") in answer


def test_every_door_audits(judge, tmp_path):
    (tmp_path / "problem.py").write_text(ALWAYS_ZERO)
    (tmp_path / "kernel.py").write_text(RIGHT)
    files = (tmp_path / "problem.py", tmp_path / "kernel.py")
    printed = json.loads(harness.kernelsweep("eval", *files, "--backend", "cpp", "--json"))
    verdicts = [judge.check(*files), judge.evaluate(*files), kernelsweep.evaluate(*files, **QUICK)]
    assert {(each.status, each.error) for each in verdicts} == {("bad_problem", printed["error"])}


def test_mistakes_are_named(judge):
    with pytest.raises(ValueError, match=r"cannot read .*kernal\.py"):
        judge.check(PROBLEM, "my kernal.py")
    with pytest.raises(ValueError, match="precision must be one of"):
        judge.check(PROBLEM, RIGHT, precision="fp7")
    with pytest.raises(TypeError, match="no setting 'trails'"):
        kernelsweep.Evaluator(trails=1)


def test_closing_answers_whoever_waits_and_leaves_no_judge():
    def judges():
        children = harness.alive(psutil.Process().children())
        return {
            child for child in children if "kernelsweep.evaluator.station.judge_process" in child.cmdline()
        }

    before, judge = judges(), kernelsweep.Evaluator(**QUICK)
    assert judge.check(PROBLEM, BROKEN).status == "compile_error" and judges() - before

    async def main():
        waiting = asyncio.ensure_future(judge.acheck(PROBLEM, "import time\ntime.sleep(100)\n"))
        await asyncio.sleep(0.5)
        judge.close()
        await waiting

    with pytest.raises(kernelsweep.HarnessError):
        asyncio.run(main())
    with pytest.raises(kernelsweep.HarnessError, match="closed"):
        judge.check(PROBLEM, RIGHT)
    assert judges() <= before


ON_A_CLUSTER = """
import json, sys, kernelsweep
address, settings, pairs = json.load(sys.stdin)
with kernelsweep.Evaluator(address=address, **settings) as judge:
    print(json.dumps([verdict.status for verdict in judge.evaluate_many(pairs)]))
"""


@pytest.mark.slow
def test_it_judges_on_a_ray_cluster(monkeypatch):
    pairs = [(PROBLEM, RIGHT), (OTHER_PROBLEM, RIGHT), (ALWAYS_ZERO, RIGHT)]
    with LoopbackCluster() as cluster:
        for name, value in cluster.env.items():
            monkeypatch.setenv(name, value)
        order = json.dumps([cluster.address, QUICK, pairs])
        done = subprocess.run(
            [sys.executable, "-c", ON_A_CLUSTER], input=order, capture_output=True, text=True
        )
    assert done.stdout.strip() == '["correct", "incorrect", "bad_problem"]', done.stderr
