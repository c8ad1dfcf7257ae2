"""A real resume of a run that was merged and regraded, and that a busy device left untimed in part."""

import asyncio

import pytest

from kernelsweep.agents.events import Finished, Started
from kernelsweep.evaluator.records.build import BuildOrder
from kernelsweep.evaluator.records.job import Job
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.problems.record import Problem
from kernelsweep.sweep.driver.activity import WatchedWorkers
from kernelsweep.sweep.driver.display import Display, plain_console
from kernelsweep.sweep.store.directory import RunDirectory, open_run
from kernelsweep.sweep.store.state import read_state
from tests.analysis.journals import CARD, correct, reply, result
from tests.exchange.runs import column, command, kernel, planned_run, rows
from tests.sweep.harness import kernelsweep

CODE = kernel("x * x + 1")


def submitted(verdict, ended=True):
    tools = [{"type": "function", "function": {"name": "submit_kernel"}}]
    events = [
        Started(messages=[{"role": "system", "content": ""}, {"role": "user", "content": ""}], tools=tools),
        reply(1, ("submit_kernel", {"kernel_code": CODE})),
        result(1, "submit", CODE, verdict),
    ]
    return (
        [*events, Finished(stop_reason="submitted", kernel_code=CODE, judged_in="1.1")] if ended else events
    )


@pytest.mark.slow
def test_a_resume_times_what_was_left_untimed_and_goes_on_with_a_regrades_settings(tmp_path):
    busy = correct(None, untimed_reason="Another program kept the device busy.", device_shared=True)
    runs = [
        planned_run(tmp_path / "timed", lambda: submitted(correct(2.0))),
        planned_run(tmp_path / "untimed earlier", lambda: submitted(busy)),
        planned_run(tmp_path / "untimed now", lambda: submitted(busy, ended=False)),
    ]
    assert command("regrade", runs[0], "atol=0.01") == 0
    for run in runs[1:]:
        with open_run(run) as stored:  # as if they had been planned so
            stored.replan(RunDirectory(runs[0]).plan)
    run = tmp_path / "merged"
    assert command("merge", *runs, "-o", run) == 0
    said = kernelsweep("resume", run, "samples=4", env={"CUDA_VISIBLE_DEVICES": ""})
    assert "left untimed: 2" in said and "different settings" not in said
    assert column(run, "status") == ["correct", "correct", "correct", "no_submission"]
    assert all(row["speedup"] > 0 and not row["untimed_reason"] for row in rows(run)[:3])
    assert all('"atol": 0.01' in settings for settings in column(run, "settings"))


def test_a_failure_stays_with_its_device_when_the_run_goes_on_elsewhere(tmp_path):
    ended = [Started(messages=[], tools=[]), Finished(stop_reason="done")]
    run = planned_run(tmp_path / "run", lambda: ended)
    for name in ("First CPU", "Second CPU"):
        with open_run(run) as stored:
            stored.save_device("cpu", CARD.model_copy(update={"type": "cpu", "name": name}))
    kernelsweep("resume", run, "samples=2", env={"CUDA_VISIBLE_DEVICES": ""})
    here = RunDirectory(run).device("cpu").name
    assert column(run, "status") == ["no_submission"] * 2
    assert column(run, "device") == ["First CPU", here] and here != "Second CPU"


def test_progress_names_what_is_being_built_and_timed(tmp_path, capsys, monkeypatch):
    class Slow:
        async def build(self, order):
            await asyncio.sleep(0 if order.problem.name == "quick" else 60)

        async def run(self, job):
            await asyncio.sleep(60)

    async def watch(display):
        workers, of = WatchedWorkers(Slow()), {"settings": EvalSettings(), "source": "k"}
        problems = [Problem(name=name, source="") for name in ("quick", "relu", "relu", "gelu", "tanh")]
        calls = [workers.build(BuildOrder(problem=problem, arch=None, **of)) for problem in problems]
        calls.append(workers.run(Job(action="measure", problem=problems[0], **of)))
        tasks = list(map(asyncio.ensure_future, calls))
        await tasks[0]
        display.update(1, workers.activity)

    monkeypatch.setattr("kernelsweep.sweep.driver.display.LINE_EVERY_S", 0)
    run = RunDirectory(planned_run(tmp_path / "run", list))
    asyncio.run(watch(Display(plain_console(), run.plan, read_state(run), todo=1)))
    said = capsys.readouterr().out
    assert "0/1 done" in said and "building relu, gelu and 2 more; timing quick; so far 1 built" in said
