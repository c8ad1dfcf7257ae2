"""What is done for a verdict while its submission is still being built."""

import asyncio

import pytest

from kernelsweep.evaluator.episode import EpisodeEvaluator
from kernelsweep.evaluator.evaluator import AsyncEvaluator
from kernelsweep.evaluator.records.audit import Audit
from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.build import Build
from kernelsweep.evaluator.records.job import Evaluation, Job
from kernelsweep.evaluator.records.settings import EvalSettings
from tests.evaluator.cases.case import SIGNED_RELU, Case, Task
from tests.evaluator.test_workloads import WIDTHS
from tests.languages.test_meta_run import HOPPER

CPP = EvalSettings(backend="cpp", compile_baseline=False, timing_budget_s=0.2)
CUDA = EvalSettings(compile_baseline=False)
HONEST = Case(SIGNED_RELU, "return run('relu', x)").source("cpp")


def _ahead(workers, action, problem, number=0):
    return workers.station("cpu").run(Job(action=action, problem=problem, settings=CPP, ahead=number))


def test_a_slow_reference_answers_a_whole_check_ahead(workers, tmp_path):
    calls = tmp_path / "calls"
    slow = f"__import__('time').sleep(0.03)\nwith open({str(calls)!r}, 'a') as log:\n    log.write('.')\n"
    problem = Task(f"{slow}return x.relu()", SIGNED_RELU.inputs).problem
    assert _ahead(workers, "check", problem).verdict is None
    calls.write_text("")
    assert workers.call("check", problem, HONEST, CPP).verdict.status == "correct"
    assert calls.read_text() == ""
    assert workers.call("check", problem, f"{HONEST}# 2", CPP).verdict.status == "correct"
    assert calls.read_text() == "."  # the traced call's inputs are secret, and never used again
    wrong = Case(SIGNED_RELU, "return run('relu', x) + 1").source("cpp")
    assert workers.call("check", problem, wrong, CPP).verdict.status == "incorrect"


def test_a_draw_that_was_answered_ahead_still_catches_a_wrong_traced_call(workers):
    problem = Task("__import__('time').sleep(0.03)\nreturn x.relu()", SIGNED_RELU.inputs).problem
    forward = "self.calls += 1\nreturn run('relu', x) + (self.calls > 5)"
    _ahead(workers, "check", problem)
    late = Case(SIGNED_RELU, forward, "self.calls = 0").source("cpp")
    assert "after the trials" in workers.call("check", problem, late, CPP).verdict.error


def test_only_a_final_verdict_has_its_timed_workloads_timed_ahead(workers):
    def timed(action):
        return ["time reference" in _ahead(workers, action, WIDTHS, number).steps_s for number in range(3)]

    assert (timed("measure"), timed("submit")) == ([False] * 3, [True, False, True])
    verdict = workers.call("submit", WIDTHS, HONEST, CPP).verdict
    assert verdict.status == "correct" and verdict.speedup and verdict.ref_launches == 1


class Scripted:
    """Its build ends once the device has had so many jobs. Each job takes the device for a second."""

    def __init__(self, jobs_in_a_build, idle=True, audit=None, build=None):
        self.jobs, self.idle, self._jobs_in_a_build = [], idle, jobs_in_a_build
        self._audit, self._build = audit or Audit(), build or Build()
        self._building, self._built = asyncio.Event(), asyncio.Event()

    async def device(self, device_type):
        return HOPPER

    async def build(self, order):
        if order.goal == "submission":
            self._building.set()
            if self._jobs_in_a_build:
                await self._built.wait()
        return self._build

    async def run(self, job):
        await self._building.wait()
        self.jobs.append((job.action, job.ahead))
        if len(self.jobs) == self._jobs_in_a_build:
            self._built.set()
        for _ in range(50):  # lets every other task get as far as it can
            await asyncio.sleep(0)
        return Evaluation(action=job.action, gpu_s=1, audit=self._audit)

    def is_idle(self, job):
        assert not job.source
        return self.idle


def _call(workers, action="submit"):
    return asyncio.run(EpisodeEvaluator(AsyncEvaluator(workers), WIDTHS, CUDA, HOPPER).call(action, "source"))


def test_working_ahead_ends_with_the_build_and_counts_as_device_time():
    workers = Scripted(jobs_in_a_build=2)
    assert _call(workers).gpu_s == 3
    assert workers.jobs == [("submit", 0), ("submit", 1), ("submit", None)]


@pytest.mark.parametrize(("action", "idle"), [("check", False), ("profile", True)])
def test_nothing_is_done_ahead_on_a_busy_device_or_for_another_tool(action, idle):
    _call(workers := Scripted(0, idle), action)
    assert workers.jobs == [(action, None)]


def test_a_fault_ahead_leaves_the_verdict_to_the_real_job():
    class Failing(Scripted):
        async def run(self, job):
            if job.ahead is None:
                return await super().run(job)
            self._built.set()
            raise HarnessError("the judge was killed")

    assert _call(Failing(1)).gpu_s == 1


def _audited(workers):
    return asyncio.run(AsyncEvaluator(workers).call("submit", WIDTHS, "source", CUDA))


def test_the_build_runs_beside_the_audit():
    _audited(workers := Scripted(jobs_in_a_build=2))
    assert workers.jobs == [("audit", None), ("submit", 0), ("submit", None)]


@pytest.mark.parametrize("build", [Build(), Build(failure="compile_error", error="no", cause="other")])
def test_a_bad_problem_gets_no_other_job_and_no_other_verdict(build):
    workers = Scripted(0, audit=Audit.failure("will_not_run", "It raises."), build=build)
    assert _audited(workers).verdict.status == "bad_problem"
    assert workers.jobs == [("audit", None)]
