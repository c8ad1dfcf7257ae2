"""The evaluator without Ray: a builder and a station in this process."""

import asyncio
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from os import PathLike
from pathlib import Path
from typing import Any, Self

from kernelsweep.evaluator.build.builder import Builder
from kernelsweep.evaluator.episode import EpisodeEvaluator
from kernelsweep.evaluator.records.build import Build, BuildOrder
from kernelsweep.evaluator.records.job import Action, Evaluation, Job
from kernelsweep.evaluator.records.settings import BACKENDS, EvalSettings
from kernelsweep.evaluator.records.verdict import Verdict
from kernelsweep.evaluator.station import Station, default_device_type
from kernelsweep.problems.discovery import read_problem, read_source
from kernelsweep.problems.record import Problem


class LocalWorkers:
    def __init__(self) -> None:
        self.builder = Builder()
        self._stations: dict[str, Station] = {}
        self._lock = threading.Lock()
        # Threads of their own, so that builds waiting for a slot never keep a job from the device.
        self._building = ThreadPoolExecutor(64)
        self._running = ThreadPoolExecutor(1)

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
        """Blocks. It works inside a running event loop too, such as a notebook's."""
        evaluator = self.evaluator(problem, settings)
        return self._building.submit(asyncio.run, evaluator.call(action, source, options)).result()

    async def build(self, order: BuildOrder) -> Build:
        return await asyncio.wrap_future(self._building.submit(self.builder.build, order))

    async def run(self, job: Job) -> Evaluation:
        asked = time.perf_counter()
        answer = await asyncio.wrap_future(
            self._running.submit(self.station(job.settings.device_type).run, job)
        )
        return answer.model_copy(update={"queue_s": max(time.perf_counter() - asked - answer.gpu_s, 0.0)})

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
    has_gpu = default_device_type() == "cuda"
    chosen = EvalSettings(backend=backend or ("cuda" if has_gpu else "cpp"), **settings)
    if BACKENDS[chosen.backend] == "cuda" and not has_gpu:
        raise ValueError(
            f"the {chosen.backend} backend needs an NVIDIA GPU, and none is visible; `cpp` needs none"
        )
    return chosen


def evaluate(problem: str | PathLike[str], submission: str | PathLike[str], **settings: Any) -> Verdict:
    """Judges a submission file against a problem file, as a sweep judges a final submission.

    The keywords are the evaluator's settings, such as `backend` and `precision`. Raises ValueError for a
    bad setting or an unreadable file, and HarnessError for a fault of this machine's.
    """
    chosen = local_settings(**settings)
    read, source = read_problem(Path(problem), chosen.device_type), read_source(Path(submission))
    with LocalWorkers() as workers:
        verdict = workers.call("submit", read, source, chosen).verdict
    assert verdict
    return verdict
