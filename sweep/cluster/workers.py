"""The cluster as one episode's evaluator sees it: something that builds, and something that runs."""

import asyncio
import contextlib
import time
from collections.abc import Hashable

from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.build import Build, BuildOrder
from kernelsweep.evaluator.records.job import Evaluation, Job
from kernelsweep.problems.record import Problem
from kernelsweep.sweep.cluster.builders import BuilderPool
from kernelsweep.sweep.cluster.remote import Attempts
from kernelsweep.sweep.cluster.stations import Member, StationPool


class ClusterWorkers:
    """Leases a device for each call, or, once pinned, keeps one until it is closed. Calls may overlap."""

    def __init__(self, builders: BuilderPool, stations: StationPool) -> None:
        self._builders, self._stations = builders, stations
        self._pinned = False
        self._held: Member | None = None
        self._held_in_use = asyncio.Lock()

    async def pin(self, problem: Problem) -> None:
        self._held, self._pinned = await self._stations.lease(hash(problem), set()), True

    def close(self) -> None:
        if self._held:
            self._stations.release(self._held)
            self._held = None

    async def build(self, order: BuildOrder) -> Build:
        return await self._builders.build(order)

    async def run(self, job: Job) -> Evaluation:
        attempts, began = Attempts(), time.monotonic()
        failed_on: set[Hashable] = set()
        async with self._held_in_use if self._pinned else contextlib.nullcontext():
            while True:
                member = self._held or await self._stations.lease(hash(job.problem), failed_on)
                self._held, queue_s = None, time.monotonic() - began
                try:
                    answer = await self._stations.run_on(member, job)
                    self._held = member if self._pinned else None
                    return answer.model_copy(update={"queue_s": queue_s})
                except HarnessError as error:
                    failed_on.add(member.place)
                    attempts.failed(error)
                finally:
                    if self._held is None:
                        self._stations.release(member)
