"""Which job gets which station next. Local and Ray workers share these rules."""

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncIterator, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from cachetools import LRUCache

from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.job import Job
from kernelsweep.evaluator.station.protocol import tenant_of
from kernelsweep.evaluator.workers import WorkersUnusable

# Turning to another confined problem takes a new judge, so the current one's jobs go first for this long.
JUMPING_S = 60.0
# The jobs that were waiting for a confined problem's audit arrive just after it ends.
AFTER_AUDIT_S = 0.1
_REMEMBERED_FAILURES = 4096

_Station = TypeVar("_Station", bound=Hashable)


@dataclass(eq=False)
class _StationState:
    leased: bool = False
    pinned_by: str | None = None
    tenant: str | None = None  # whom its confined judge serves
    seen: set[int] = field(default_factory=set)  # problems whose reference it has run
    in_turn_at: float = 0.0  # when it last took the job at the head of the queue
    awaits_tenant: bool = False  # for a moment after an audit


class _Waiter(Generic[_Station]):
    def __init__(self, job: Job, failures: "LRUCache[Hashable, set[_Station]]") -> None:
        self.problem, self.tenant, self.pinned_by = hash(job.problem), tenant_of(job), job.pinned_by
        self.key = (job.action, self.problem, hash(job.source), job.ahead)
        self.failed_on: set[_Station] = failures.get(self.key, set())
        self.station: Future[_Station] = Future()
        self.station.set_running_or_notify_cancel()  # so that only the queue, under its lock, ends it


class StationQueue(Generic[_Station]):
    """For the stations of one kind of device. Any thread or event loop may use it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._states: dict[_Station, _StationState] = {}
        self._waiters: list[_Waiter[_Station]] = []
        self._failures = LRUCache[Hashable, set[_Station]](_REMEMBERED_FAILURES)
        self._pinning: set[str | None] = set()
        self._closed: str | None = None

    def add(self, station: _Station) -> None:
        with self._lock:
            self._states[station] = _StationState()
            self._hand_out()

    def remove(self, station: _Station) -> None:
        with self._lock:
            self._states.pop(station, None)
            self._hand_out()

    def close(self, reason: str) -> None:
        """Jobs that wait, and those that come later, raise WorkersUnusable."""
        with self._lock:
            self._closed = reason
            while self._waiters:
                self._waiters.pop().station.set_exception(WorkersUnusable(reason))

    def free(self) -> list[_Station]:
        with self._lock:
            return [station for station, state in self._states.items() if not state.leased]

    def is_idle(self, job: Job) -> bool:
        with self._lock:
            waiter = _Waiter(job, self._failures)
            return any(
                self._suits(station, waiter) and not self._waiting_for(station) for station in self.free()
            )

    @contextlib.asynccontextmanager
    async def lease(self, job: Job) -> AsyncIterator[_Station]:
        """If the block raises HarnessError, the job's next try goes first, and to another station."""
        with self._lock:
            waiter = _Waiter(job, self._failures)
        station = await self._take(waiter)
        try:
            yield station
        except HarnessError:
            self._failed(station, waiter)
            raise
        else:
            self._served(station, waiter, job)
        finally:
            self._release(station)

    @contextlib.asynccontextmanager
    async def pinned(self, job: Job) -> AsyncIterator[None]:
        """Waits for a station, and keeps it for jobs with this one's `pinned_by`. The job is not run."""
        with self._lock:
            self._pinning.add(job.pinned_by)
            waiter = _Waiter(job, self._failures)
        try:
            self._release(await self._take(waiter))
            yield
        finally:
            with self._lock:
                self._pinning.remove(job.pinned_by)
                for state in self._states.values():
                    if state.pinned_by == job.pinned_by:
                        state.pinned_by = None
                self._hand_out()

    async def _take(self, waiter: _Waiter[_Station]) -> _Station:
        with self._lock:
            if self._closed:
                raise WorkersUnusable(self._closed)
            self._waiters.insert(0 if waiter.failed_on else len(self._waiters), waiter)
            self._hand_out(waiter)
        try:
            return await asyncio.wrap_future(waiter.station)
        except asyncio.CancelledError:
            with self._lock:
                if not waiter.station.done():
                    self._waiters.remove(waiter)
                elif not waiter.station.exception():
                    self._release(waiter.station.result())
            raise

    def _failed(self, station: _Station, waiter: _Waiter[_Station]) -> None:
        with self._lock:
            self._failures[waiter.key] = waiter.failed_on | {station}
            if state := self._states.get(station):
                state.pinned_by = None  # the episode keeps whichever station its next try gets

    def _served(self, station: _Station, waiter: _Waiter[_Station], job: Job) -> None:
        with self._lock:
            self._failures.pop(waiter.key, None)
            if (state := self._states.get(station)) is None:
                return
            state.seen.add(waiter.problem)
            state.tenant = waiter.tenant
            if waiter.tenant and job.action == "audit":
                state.awaits_tenant = True
                timer = threading.Timer(AFTER_AUDIT_S, self._stop_awaiting, [state])
                timer.daemon = True
                timer.start()

    def _stop_awaiting(self, state: _StationState) -> None:
        with self._lock:
            state.awaits_tenant = False
            self._hand_out()

    def _release(self, station: _Station) -> None:
        with self._lock:
            if state := self._states.get(station):
                state.leased = False
            self._hand_out()

    def _hand_out(self, newcomer: _Waiter[_Station] | None = None) -> None:
        """A job that finds several stations free gets the one that knows its problem best."""

        def familiarity(station: _Station) -> tuple[bool, bool, int]:
            state = self._states[station]
            assert newcomer
            return state.tenant == newcomer.tenant, newcomer.problem in state.seen, -len(state.seen)

        for station in sorted(self.free(), key=familiarity, reverse=True) if newcomer else self.free():
            if waiter := self._next_waiter(station):
                state = self._states[station]
                state.leased, state.awaits_tenant = True, False
                state.pinned_by = waiter.pinned_by if waiter.pinned_by in self._pinning else None
                self._waiters.remove(waiter)
                waiter.station.set_result(station)

    def _next_waiter(self, station: _Station) -> _Waiter[_Station] | None:
        state, waiting = self._states[station], self._waiting_for(station)
        if not waiting:
            return None
        may_jump = state.tenant and time.monotonic() - state.in_turn_at < JUMPING_S
        if may_jump and waiting[0].tenant != state.tenant:
            same = next((each for each in waiting if each.tenant == state.tenant), None)
            if same or state.awaits_tenant:
                return same
        state.in_turn_at = time.monotonic()
        return waiting[0]

    def _waiting_for(self, station: _Station) -> list[_Waiter[_Station]]:
        return [waiter for waiter in self._waiters if self._suits(station, waiter)]

    def _suits(self, station: _Station, waiter: _Waiter[_Station]) -> bool:
        if pinned_by := self._states[station].pinned_by:
            return pinned_by == waiter.pinned_by
        if waiter.pinned_by and any(state.pinned_by == waiter.pinned_by for state in self._states.values()):
            return False
        return station not in waiter.failed_on or waiter.failed_on.issuperset(self._states)
