"""One model's limits. There is one gate for the whole sweep, so they hold across all actors."""

import asyncio
import time
from collections.abc import Callable

from kernelsweep.agents.model_settings import ModelSettings
from kernelsweep.agents.protocols import Halted

_LOOK_UP_EVERY_S = 0.25  # a long cooldown must not hide a stop


class ModelGate:
    def __init__(self, settings: ModelSettings, closed: Callable[[], bool]) -> None:
        self.in_flight = 0
        self._closed = closed
        self._slots = asyncio.Semaphore(settings.max_concurrency)
        self._turn = asyncio.Lock()
        # Requests are evenly spaced, since providers measure a minute's allowance over seconds.
        self._spacing_s = 60 / settings.requests_per_minute if settings.requests_per_minute else 0.0
        self._not_before = 0.0

    async def enter(self) -> None:
        await self._slots.acquire()
        try:
            async with self._turn:
                while not self._closed() and (wait_s := self._not_before - time.monotonic()) > 0:
                    await asyncio.sleep(min(wait_s, _LOOK_UP_EVERY_S))
                if self._closed():
                    raise Halted
                self._not_before = time.monotonic() + self._spacing_s
        except BaseException:
            self._slots.release()
            raise
        self.in_flight += 1

    def leave(self, cooldown_s: float = 0.0) -> None:
        if cooldown_s:
            self._not_before = max(self._not_before, time.monotonic() + cooldown_s)
        self.in_flight -= 1
        self._slots.release()
