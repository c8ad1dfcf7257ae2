"""The evaluator without Ray: a builder and a station in this process."""

import asyncio
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from kernelsweep.evaluator.build.builder import Builder
from kernelsweep.evaluator.episode import EpisodeEvaluator
from kernelsweep.evaluator.records.build import Build, BuildOrder
from kernelsweep.evaluator.records.device import DEVICE_KINDS, DeviceInfo
from kernelsweep.evaluator.records.job import Action, Evaluation, Job
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.station.station import Station, default_device_type
from kernelsweep.problems.record import Problem


class LocalWorkers:
    def __init__(self) -> None:
        self.builder = Builder()
        self._stations: dict[str, Station] = {}
        self._lock = threading.Lock()
        # Threads of their own, so that builds waiting for a slot never keep a job from the device.
        self._building = ThreadPoolExecutor(64)
        self._running = ThreadPoolExecutor(1)
        self._last_job: Future[Evaluation] | None = None

    def station(self, device_type: str) -> Station:
        with self._lock:
            if device_type not in self._stations:
                self._stations[device_type] = Station(device_type)
            return self._stations[device_type]

    def evaluator(self, problem: Problem, settings: EvalSettings) -> EpisodeEvaluator:
        device = self.station(settings.device_type).info()
        return EpisodeEvaluator(self, problem, settings, device)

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
        return await asyncio.wrap_future(self._building.submit(self.builder.build, order))

    async def run(self, job: Job) -> Evaluation:
        asked = time.perf_counter()
        self._last_job = running = self._running.submit(self.station(job.settings.device_type).run, job)
        answer = await asyncio.wrap_future(running)
        return answer.model_copy(update={"queue_s": max(time.perf_counter() - asked - answer.gpu_s, 0.0)})

    async def run_if_idle(self, job: Job) -> Evaluation | None:
        return await self.run(job) if self._last_job is None or self._last_job.done() else None

    def close(self) -> None:
        for station in self._stations.values():
            station.close()
        self.builder.close()
        for pool in (self._building, self._running):
            pool.shutdown(wait=False, cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def local_settings(backend: str | None = None, **settings: Any) -> EvalSettings:
    """With no backend named: `cuda` if this machine has a GPU, or else `cpp`."""
    here = DEVICE_KINDS[default_device_type()]
    chosen = EvalSettings(backend=backend or here.default_backend, **settings)
    if chosen.device_kind.is_gpu and not here.is_gpu:
        raise ValueError(
            f"the {chosen.backend} backend needs an NVIDIA GPU, and none is visible; `cpp` needs none"
        )
    return chosen
