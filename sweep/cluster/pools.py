"""All of a sweep's actors, kept in step with the cluster's nodes."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence

from kernelsweep.agents.model_settings import ModelSettings
from kernelsweep.evaluator.records.build import Build, BuildOrder
from kernelsweep.evaluator.records.device import DeviceInfo
from kernelsweep.evaluator.records.job import Evaluation, Job
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.sweep.cluster.builders import BuilderPool
from kernelsweep.sweep.cluster.episodes import EpisodePool
from kernelsweep.sweep.cluster.remote import Background, Notify, live_nodes, until
from kernelsweep.sweep.cluster.stations import StationPool
from kernelsweep.sweep.cluster.workers import ClusterWorkers
from kernelsweep.sweep.config.schema import ClusterSettings

WATCH_EVERY_S = 1.0
CLOSE_WITHIN_S = 2.0


class Pools:
    def __init__(
        self,
        settings: ClusterSettings,
        models: Mapping[str, ModelSettings],
        variants: Sequence[EvalSettings],
        pinned_gpu: str | None,
        notify: Notify,
        tasks: Background,
    ) -> None:
        self._variants = variants
        backends = sorted({variant.backend for variant in variants})
        self._builders = BuilderPool(backends, settings.build_slots, notify, tasks)
        self._stations = {
            kind.type: StationPool(kind, settings, pinned_gpu, notify, tasks)
            for kind in {variant.device_kind for variant in variants}
        }
        self.episodes = EpisodePool(models, settings.concurrency if models else 0, tasks)
        tasks.start(self._watch())

    async def open(self) -> list[DeviceInfo]:
        """Waits for a device of each kind and a builder for each backend, and starts warming up."""
        wanted = {
            (variant.backend, variant.device_kind) for variant in self._variants if not variant.stock_build
        }
        for backend, kind in sorted(wanted, key=str):
            # Headers for the CPU need not wait for a station to say which architecture it has.
            self._builders.warm(backend, (await self.device(kind.type)).arch if kind.is_gpu else None)
        await until(lambda: self._builders.ready)
        return [await self.device(kind) for kind in self._stations]

    async def device(self, kind: str) -> DeviceInfo:
        pool = self._stations[kind]
        await until(lambda: pool.device is not None)
        assert pool.device
        return pool.device

    def workers(self, kind: str) -> ClusterWorkers:
        return ClusterWorkers(self._builders, self._stations[kind])

    async def build(self, order: BuildOrder) -> Build:
        return await self._builders.build(order)

    async def run(self, job: Job) -> Evaluation:
        return await self.workers(job.settings.device_type).run(job)

    async def close(self) -> None:
        """Lets them tidy up. Whatever is still busy ends with Ray's job."""
        closing = [pool.close() for pool in self._stations.values()]
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(self._builders.close(), *closing), CLOSE_WITHIN_S)

    async def _watch(self) -> None:
        while True:
            nodes = await asyncio.to_thread(live_nodes)
            self._builders.reconcile(nodes)
            for pool in self._stations.values():
                pool.reconcile(nodes)
            await asyncio.sleep(WATCH_EVERY_S)
