"""Which models may be asked. One that cannot be is paused, and the others go on."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable

from kernelsweep.sweep.cluster.remote import Background, Notify

# Each of these episodes has used up its retries, so the provider has been away for minutes.
OUTAGE_AFTER_ERRORS = 5
PROBE_AGAIN_S = 60.0
_PASSING_CAUSES = ("provider", "rate_limit")

Probe = Callable[[str], Awaitable[tuple[str, str] | None]]


class Providers:
    def __init__(
        self, models: Iterable[str], paused: dict[str, str], probe: Probe, notify: Notify, tasks: Background
    ) -> None:
        self.ready: set[str] = set()
        self.probing = set(models)
        self._paused, self._probe, self._notify, self._tasks = paused, probe, notify, tasks
        self._errors: Counter[str] = Counter()
        for model in self.probing:
            tasks.start(self._check(model))

    def pause(self, model: str, reason: str) -> None:
        self.ready.discard(model)
        if model not in self._paused:
            self._paused[model] = reason
            self._notify(f"{model} is paused: {reason}")

    def answered(self, model: str) -> None:
        self._errors[model] = 0

    def failed(self, model: str, cause: str, error: str) -> None:
        self._errors[model] += cause in _PASSING_CAUSES
        if self._errors[model] >= OUTAGE_AFTER_ERRORS and model in self.ready:
            self.pause(model, f"{self._errors[model]} episodes in a row failed, the last with: {error}")
            self._tasks.start(self._check(model, PROBE_AGAIN_S))

    async def _check(self, model: str, after_s: float = 0.0) -> None:
        await asyncio.sleep(after_s)
        cause, message = await self._probe(model) or (None, "")
        self.probing.discard(model)
        if cause in (None, "rate_limit"):  # a rate limit shows that the provider is up
            self.ready.add(model)
            self.answered(model)
            if self._paused.pop(model, None):
                self._notify(f"{model} answers again.")
            return
        self.pause(model, message)
        if cause in _PASSING_CAUSES:
            self._tasks.start(self._check(model, PROBE_AGAIN_S))
