"""What the service tells Prometheus."""

import time
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from kernelsweep.evaluator.audited import Machines
from kernelsweep.evaluator.records.build import Build, BuildOrder
from kernelsweep.evaluator.records.device import DeviceInfo
from kernelsweep.evaluator.records.job import Evaluation, Job

_SECONDS = (0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        ours: dict[str, Any] = {"namespace": "kernelsweep", "registry": self.registry}
        self._jobs = Counter("jobs", "Answered jobs", ["action", "outcome"], **ours)
        self._job_s = Histogram("job_seconds", "From acceptance to the answer", buckets=_SECONDS, **ours)
        self.refusals = Counter("refusals", "Requests that were not taken", ["code"], **ours)
        self.unanswered = Gauge("unanswered_jobs", "Accepted, and not yet answered", **ours)
        self.built = Gauge("built_jobs", "On a device, or waiting for one", **ours)
        self.build_s = Counter("build_seconds", "Spent building", **ours)
        self.device_s = Counter("device_busy_seconds", "Spent judging, over all devices", **ours)
        self.wanted_s = Counter("device_wanted_seconds", "While any built job was unfinished", **ours)

    def answered(self, action: str, outcome: str, seconds: float) -> None:
        self._jobs.labels("evaluate" if action == "submit" else action, outcome).inc()
        self._job_s.observe(seconds)


class MeteredMachines:
    def __init__(self, machines: Machines, metrics: Metrics) -> None:
        self._machines, self._metrics = machines, metrics
        self._built, self._since = 0, 0.0

    async def device(self, device_type: str) -> DeviceInfo:
        return await self._machines.device(device_type)

    async def build(self, order: BuildOrder) -> Build:
        build = await self._machines.build(order)
        self._metrics.build_s.inc(max(build.build_s, 0))
        return build

    async def run(self, job: Job) -> Evaluation:
        self._count(+1)
        try:
            answer = await self._machines.run(job)
        finally:
            self._count(-1)
        self._metrics.device_s.inc(answer.gpu_s)
        return answer

    def _count(self, change: int) -> None:
        now = time.monotonic()
        if self._built:
            self._metrics.wanted_s.inc(now - self._since)
        self._built, self._since = self._built + change, now
        self._metrics.built.set(self._built)
