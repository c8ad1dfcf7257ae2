"""A cluster's builders and stations, for a caller that is no sweep and so cannot stop when they fail."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.build import Build, BuildOrder
from kernelsweep.evaluator.records.device import DeviceInfo
from kernelsweep.evaluator.records.job import Evaluation, Job
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.sweep.cluster.pools import Pools
from kernelsweep.sweep.cluster.remote import Background
from kernelsweep.sweep.config.schema import ClusterSettings

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")


class ClusterMachines:
    """For one event loop, inside `connected`. Once the cluster is unusable, every call says why."""

    def __init__(self, cluster: ClusterSettings, settings: EvalSettings) -> None:
        self._cluster, self._settings = cluster, settings
        self._tasks = Background(self._broke)

    async def open(self) -> None:
        self._fault: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        self._pools = Pools(self._cluster, {}, [self._settings], None, log.warning, self._tasks)
        await self._attend(self._pools.open)

    async def device(self, device_type: str) -> DeviceInfo:
        return await self._attend(lambda: self._pools.device(device_type))

    async def build(self, order: BuildOrder) -> Build:
        return await self._attend(lambda: self._pools.build(order))

    async def run(self, job: Job) -> Evaluation:
        return await self._attend(lambda: self._pools.run(job))

    async def close(self) -> None:
        await self._tasks.cancel()
        await self._pools.close()

    def _broke(self, error: BaseException) -> None:
        if not self._fault.done():
            self._fault.set_result(error)

    async def _attend(self, work: Callable[[], Awaitable[_Result]]) -> _Result:
        task = asyncio.ensure_future(work())
        try:
            await asyncio.wait([task, self._fault], return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise HarnessError(str(self._fault.result()))
            return task.result()
        finally:
            task.cancel()
