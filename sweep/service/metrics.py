"""What the service tells Prometheus."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from kernelsweep.evaluator.evaluator import WorkerTime

_SECONDS = (0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)


class Metrics:
    def __init__(self, spent: WorkerTime) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        ours: dict[str, Any] = {"namespace": "kernelsweep", "registry": self.registry}
        self._jobs = Counter("jobs", "Answered jobs", ["action", "outcome"], **ours)
        self._job_s = Histogram("job_seconds", "From acceptance to the answer", buckets=_SECONDS, **ours)
        self.refusals = Counter("refusals", "Requests that were not taken", ["code"], **ours)
        self.unanswered = Gauge("unanswered_jobs", "Accepted, and not yet answered", **ours)
        self.registry.register(_WorkerTimeCollector(spent))

    def answered(self, action: str, outcome: str, seconds: float) -> None:
        self._jobs.labels("evaluate" if action == "submit" else action, outcome).inc()
        self._job_s.observe(seconds)


class _WorkerTimeCollector(Collector):
    def __init__(self, spent: WorkerTime) -> None:
        self._spent = spent

    def collect(self) -> Iterator[Metric]:
        spent = self._spent
        yield GaugeMetricFamily("kernelsweep_built_jobs", "On a device, or waiting for one", spent.jobs)
        for name, meaning, seconds in (
            ("build", "Spent building", spent.build_s),
            ("device_busy", "Spent judging, over all devices", spent.device_s),
            ("device_wanted", "While any built job was unfinished", spent.wanted_s),
        ):
            yield CounterMetricFamily(f"kernelsweep_{name}_seconds", meaning, seconds)
