"""One model's limits. There is one gate for the whole sweep, so they hold across all actors."""

import asyncio
import time
from collections.abc import Callable

from kernelsweep.agents.model_settings import ModelSettings
from kernelsweep.agents.protocols import Halted

_CHECK_EVERY_S = 0.25  # how often a request that waits checks whether the sweep has stopped


class ModelGate:
    def __init__(self, settings: ModelSettings, closed: Callable[[], bool]) -> None:
        self.in_flight = 0
        self._closed = closed
        self._slots = asyncio.Semaphore(settings.max_concurrency)
        self._turn = asyncio.Lock()
        # Requests are evenly spaced, since providers measure a minute's allowance over seconds.
        self._spacing_s = 60 / settings.requests_per_minute if settings.requests_per_minute else 0.0
        self._token_s = 60 / settings.tokens_per_minute if settings.tokens_per_minute else 0.0
        self._not_before = 0.0
        self._tokens_paid_at = 0.0  # when the limit will have allowed for every token so far

    async def enter(self, tokens: int = 0) -> None:
        await self._slots.acquire()
        try:
            async with self._turn:
                while not self._closed() and (wait_s := self._wait_s()) > 0:
                    await asyncio.sleep(min(wait_s, _CHECK_EVERY_S))
                if self._closed():
                    raise Halted
                self._not_before = time.monotonic() + self._spacing_s
                self._charge(tokens)
        except BaseException:
            self._slots.release()
            raise
        self.in_flight += 1

    def leave(self, cooldown_s: float = 0.0, more_tokens: int = 0) -> None:
        self._charge(more_tokens)
        if cooldown_s:
            self._not_before = max(self._not_before, time.monotonic() + cooldown_s)
        self.in_flight -= 1
        self._slots.release()

    def _wait_s(self) -> float:
        return max(self._not_before, self._tokens_paid_at) - time.monotonic()

    def _charge(self, tokens: int) -> None:
        """Delays later requests and not this one, so a request larger than the limit can still be made."""
        self._tokens_paid_at = max(self._tokens_paid_at, time.monotonic()) + tokens * self._token_s
