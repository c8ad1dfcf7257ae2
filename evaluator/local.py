"""The workers of this machine, without Ray: a builder and a station in this process."""

import asyncio
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

from kernelsweep.evaluator.build.builder import Builder
from kernelsweep.evaluator.episode import EpisodeEvaluator
from kernelsweep.evaluator.evaluator import AsyncEvaluator
from kernelsweep.evaluator.records.build import Build, BuildOrder
from kernelsweep.evaluator.records.device import DEVICE_KINDS, DeviceInfo
from kernelsweep.evaluator.records.job import Action, Evaluation, Job
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.station.queue import StationQueue
from kernelsweep.evaluator.station.station import Station, default_device_type
from kernelsweep.evaluator.workers import WorkersUnusable
from kernelsweep.problems.record import Problem

_CLOSED = "the evaluator is closed"
_Result = TypeVar("_Result")


class LocalWorkers:
    """With `sharing` above 1, so many stations share each device. That suits audits, and spoils timings."""

    def __init__(self, sharing: int = 1) -> None:
        self.builder = Builder()
        self._sharing = sharing
        self._stations: dict[str, list[Station]] = {}
        self._queues: dict[str, StationQueue[Station]] = {}
        self._lock = threading.Lock()
        self._closed = False
        # Threads of their own, so that builds waiting for a slot never keep a job from the device.
        self._building = ThreadPoolExecutor(64)
        self._running = ThreadPoolExecutor(sharing)

    def station(self, device_type: str) -> Station:
        """The first call starts its judge, and does not wait for it."""
        self._queue(device_type)
        return self._stations[device_type][0]

    def evaluator(self, problem: Problem, settings: EvalSettings) -> EpisodeEvaluator:
        device = self.station(settings.device_type).info()
        return EpisodeEvaluator(AsyncEvaluator(self), problem, settings, device)

    def call(
        self,
        action: Action,
        problem: Problem,
        source: str,
        settings: EvalSettings,
        options: Mapping[str, str] = {},
    ) -> Evaluation:
        """One action with no audit before it. It blocks, and any number of threads may call it."""
        return asyncio.run(self.evaluator(problem, settings).call(action, source, options))

    async def device(self, device_type: str) -> DeviceInfo:
        return await asyncio.to_thread(self.station(device_type).info)

    async def build(self, order: BuildOrder) -> Build:
        return await self._on(self._building, lambda: self.builder.build(order))

    async def run(self, job: Job) -> Evaluation:
        async with self._queue(job.settings.device_type).lease(job) as station:
            return await self._on(self._running, lambda: station.run(job))

    def is_idle(self, job: Job) -> bool:
        return self._queue(job.settings.device_type).is_idle(job)

    def close(self) -> None:
        """Calls in flight raise HarnessError."""
        with self._lock:
            self._closed = True
        for device_type, stations in self._stations.items():
            self._queues[device_type].close(_CLOSED)
            for station in stations:
                station.close()
        self.builder.close()
        for pool in (self._building, self._running):
            pool.shutdown(wait=False, cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _queue(self, device_type: str) -> StationQueue[Station]:
        with self._lock:
            self._require_open()
            if device_type not in self._queues:
                self._stations[device_type] = [Station(device_type) for _ in range(self._sharing)]
                self._queues[device_type] = StationQueue()
                for station in self._stations[device_type]:
                    self._queues[device_type].add(station)
            return self._queues[device_type]

    def _on(self, threads: ThreadPoolExecutor, work: Callable[[], _Result]) -> asyncio.Future[_Result]:
        with self._lock:
            self._require_open()
            return asyncio.wrap_future(threads.submit(work))

    def _require_open(self) -> None:
        if self._closed:
            raise WorkersUnusable(_CLOSED)


def local_settings(backend: str | None = None, **settings: Any) -> EvalSettings:
    """With no backend named: `cuda` if this machine has a GPU, or else `cpp`."""
    here = DEVICE_KINDS[default_device_type()]
    chosen = EvalSettings(backend=backend or here.default_backend, **settings)
    if chosen.device_kind.is_gpu and not here.is_gpu:
        raise ValueError(
            f"the {chosen.backend} backend needs an NVIDIA GPU, and none is visible; `cpp` needs none"
        )
    return chosen
