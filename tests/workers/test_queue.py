import asyncio

import pytest

from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.job import Job
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.station import queue
from kernelsweep.evaluator.workers import WorkersUnusable
from kernelsweep.problems.record import Problem


def job(problem, action="submit", confined=True, **fields):
    settings = EvalSettings(backend="cpp", confine_problem=confined)
    return Job(action=action, problem=Problem(name=problem, source=problem), settings=settings, **fields)


class Stations:
    """Each job holds its station until every other task has got as far as it can."""

    def __init__(self, names="1"):
        self.queue, self.order = queue.StationQueue(), ""
        for name in names:
            self.queue.add(name)

    async def run(self, job, fail=False):
        async with self.queue.lease(job) as station:
            self.order += job.problem.name
            for _ in range(20):
                await asyncio.sleep(0)
            if fail:
                raise HarnessError(station)
            return station


def order_of(jobs):
    async def play():
        await asyncio.gather(*map(stations.run, jobs))

    stations = Stations()
    asyncio.run(play())
    return stations.order


def test_a_confined_problems_jobs_go_together_and_others_in_turn():
    assert order_of(map(job, "abcabcab")) == "aaabbbcc"
    assert order_of(job(name, confined=False) for name in "abcabcab") == "abcabcab"


def test_no_job_is_passed_over_for_longer_than_the_limit(monkeypatch):
    monkeypatch.setattr(queue, "JUMPING_S", 0)
    assert order_of(map(job, "abaab")) == "abaab"


def test_jobs_that_waited_for_an_audit_follow_it_before_the_next_problems_audit(monkeypatch):
    async def problem(name):
        await stations.run(job(name, "audit"))
        await asyncio.gather(stations.run(job(name)), stations.run(job(name)))

    async def play():
        await asyncio.gather(*map(problem, "ab"))

    monkeypatch.setattr(queue, "AFTER_AUDIT_S", 600)
    stations = Stations()
    asyncio.run(play())
    assert stations.order == "aaabbb"


def test_an_audit_that_no_job_follows_holds_up_nothing():
    assert order_of([job("a", "audit"), job("b", "audit"), job("c")]) == "abc"


def test_a_failed_job_is_tried_on_another_station_if_there_is_one():
    async def places(stations):
        first = await stations.run(job("a"))
        with pytest.raises(HarnessError, match=first):
            await stations.run(job("a"), fail=True)
        return {first, await stations.run(job("a"))}

    assert asyncio.run(places(Stations("12"))) == {"1", "2"}
    assert asyncio.run(places(Stations("1"))) == {"1"}


@pytest.mark.parametrize("steps", range(1, 30, 2))
def test_a_job_that_is_cancelled_at_any_point_gives_its_station_back(steps):
    async def play():
        stations = Stations()
        first, second = (asyncio.ensure_future(stations.run(job(name))) for name in "ab")
        for _ in range(steps):
            await asyncio.sleep(0)
        assert not stations.queue.is_idle(job("c"))
        second.cancel()
        await asyncio.wait([first, second])
        return stations.queue.is_idle(job("c"))

    assert asyncio.run(play())


def test_a_pinned_station_serves_only_its_episode():
    async def play():
        stations = Stations()
        async with stations.queue.pinned(job("a", pinned_by="one")):
            other = asyncio.ensure_future(stations.run(job("b")))
            for _ in range(2):
                await stations.run(job("a", pinned_by="one"))
        await other
        return stations.order

    assert asyncio.run(play()) == "aab"


def test_closing_answers_whoever_waits():
    async def play():
        stations = Stations("")
        waiting = asyncio.ensure_future(stations.run(job("a")))
        await asyncio.sleep(0)
        stations.queue.close("no GPU is usable")
        for call in (waiting, stations.run(job("b"))):
            with pytest.raises(WorkersUnusable, match="no GPU is usable"):
                await call

    asyncio.run(play())
