"""The cluster as one episode's evaluator sees it: something that builds, and something that runs."""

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
    """Leases a device for each call, or, once pinned, keeps one until it is closed."""

    def __init__(self, builders: BuilderPool, stations: StationPool) -> None:
        self._builders, self._stations = builders, stations
        self._pinned = False
        self._held: Member | None = None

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
        while True:
            member = self._held = self._held or await self._stations.lease(hash(job.problem), failed_on)
            queue_s = time.monotonic() - began
            try:
                answer = await self._stations.run_on(member, job)
            except HarnessError as error:
                failed_on.add(member.place)
                self.close()
                attempts.failed(error)
            else:
                return answer.model_copy(update={"queue_s": queue_s})
            finally:
                if not self._pinned:
                    self.close()
