"""A cluster's builders and stations, for a caller that is no sweep and so cannot stop when they fail."""

import asyncio
import gc
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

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
_REOPEN_AFTER_S = 10


class ClusterMachines:
    """For one event loop, inside `connected`. While the cluster is unusable, every call says why.

    It then starts over with new actors, since a server must outlive a bad spell of its devices.
    """

    def __init__(self, cluster: ClusterSettings, settings: EvalSettings) -> None:
        self._cluster, self._settings = cluster, settings
        self._tasks = Background(self._broke)
        self._mending: asyncio.Task[None] | None = None

    async def open(self) -> None:
        self._start()
        await self._attend(lambda pools: pools.open())

    def trouble(self) -> str | None:
        return self._fault.result() if self._fault.done() else None

    async def device(self, device_type: str) -> DeviceInfo:
        return await self._attend(lambda pools: pools.device(device_type))

    async def build(self, order: BuildOrder) -> Build:
        return await self._attend(lambda pools: pools.build(order))

    async def run(self, job: Job) -> Evaluation:
        return await self._attend(lambda pools: pools.run(job))

    async def close(self) -> None:
        if self._mending:
            self._mending.cancel()
        await self._close_pools()

    def _start(self) -> None:
        self._fault: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._pools = Pools(self._cluster, {}, [self._settings], None, log.warning, self._tasks)

    async def _close_pools(self) -> None:
        await self._tasks.cancel()
        await self._pools.close()

    def _broke(self, error: BaseException) -> None:
        if not self._fault.done():
            self._fault.set_result(str(error))
            self._mending = asyncio.create_task(self._mend())

    async def _mend(self) -> None:
        await self._close_pools()
        await asyncio.sleep(_REOPEN_AFTER_S)
        log.warning("Starting the workers again, since %s", self.trouble())
        self._start()
        gc.collect()  # Ray frees a device only once the old pools' handles to its actor are gone

    async def _attend(self, work: Callable[[Pools], Awaitable[_Result]]) -> _Result:
        if trouble := self.trouble():
            raise HarnessError(trouble)
        task, fault = asyncio.ensure_future(work(self._pools)), self._fault
        try:
            either: list[asyncio.Future[Any]] = [task, fault]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise HarnessError(fault.result())
            return task.result()
        finally:
            task.cancel()
