"""`kernelsweep.Evaluator`: the judge, kept warm between calls."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import os
import threading
import weakref
from collections.abc import Coroutine, Iterable, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from kernelsweep.evaluator.audited import AuditedEvaluator, Machines
from kernelsweep.evaluator.local import LocalWorkers, local_settings
from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.job import Action, Evaluation
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.records.verdict import Verdict
from kernelsweep.problems.discovery import read_problem, read_source
from kernelsweep.problems.record import Problem
from kernelsweep.problems.selection import locate
from kernelsweep.problems.sizes import specialise

Source = str | os.PathLike[str]  # a path, or source text

_Result = TypeVar("_Result")
_MOST_IN_FLIGHT = 256  # so that built libraries do not pile up while they wait for the device


class Evaluator:
    """Judges submissions as a sweep does, on this machine or, with `address`, on a Ray cluster.

    The keywords are the judging settings, such as `backend` and `precision`, and each call can override
    them. Any number of threads and event loops may share one. Bad settings and unreadable files raise
    ValueError, and a fault of the machine's raises HarnessError.
    """

    def __init__(self, *, address: str | None = None, **settings: Any) -> None:
        self._address = address
        self._closing = contextlib.ExitStack()
        self._close = weakref.finalize(self, self._closing.close)  # also when it is dropped, and at exit
        try:
            self._loop = self._closing.enter_context(_LoopThread())
            self._evaluator = AuditedEvaluator(self._open(settings))
        except BaseException:
            self.close()
            raise
        self._in_flight = asyncio.Semaphore(_MOST_IN_FLIGHT)

    def evaluate(self, problem: Source, submission: Source, **settings: Any) -> Verdict:
        """The final verdict, with times, on secret inputs."""
        return _wait(self._start("submit", [(problem, submission)], settings))[0]

    def check(self, problem: Source, submission: Source, **settings: Any) -> Verdict:
        """Correctness alone, as an agent's `run_correctness` sees it."""
        return _wait(self._start("check", [(problem, submission)], settings))[0]

    def evaluate_many(self, pairs: Iterable[tuple[Source, Source]], **settings: Any) -> list[Verdict]:
        """A verdict for each problem and submission, in order. They are built side by side."""
        return _wait(self._start("submit", pairs, settings))

    async def aevaluate(self, problem: Source, submission: Source, **settings: Any) -> Verdict:
        return (await asyncio.wrap_future(self._start("submit", [(problem, submission)], settings)))[0]

    async def acheck(self, problem: Source, submission: Source, **settings: Any) -> Verdict:
        return (await asyncio.wrap_future(self._start("check", [(problem, submission)], settings)))[0]

    def close(self) -> None:
        """Ends its processes. Calls in flight raise HarnessError."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def _open(self, settings: dict[str, Any]) -> Machines:
        _refuse_unknown(settings)
        if self._address is None:
            self._settings = local_settings(**settings)
            workers = self._closing.enter_context(LocalWorkers())
            workers.station(self._settings.device_type)  # it starts while the caller gets ready
            return workers
        from kernelsweep.sweep.cluster.connection import connected, joined_device
        from kernelsweep.sweep.config.schema import ClusterSettings

        cluster, loop = ClusterSettings(address=self._address), self._loop
        self._closing.enter_context(connected(cluster.address))
        from kernelsweep.sweep.cluster.machines import ClusterMachines  # it imports Ray

        backend = settings.get("backend") or joined_device().default_backend
        self._settings = EvalSettings(**settings | {"backend": backend})
        machines = ClusterMachines(cluster, self._settings)
        self._closing.callback(lambda: loop.start(machines.close()).result())
        loop.start(machines.open()).result()
        return machines

    def _start(
        self, action: Action, pairs: Iterable[tuple[Source, Source]], overrides: dict[str, Any]
    ) -> concurrent.futures.Future[list[Verdict]]:
        _refuse_unknown(overrides)
        settings = dataclasses.replace(self._settings, **overrides)
        if settings.backend != self._settings.backend:
            if self._address:
                raise ValueError(f"on a cluster an Evaluator keeps its backend, {self._settings.backend}")
            local_settings(settings.backend)
        read = [(_problem(problem, settings), _submission(submission)) for problem, submission in pairs]
        return self._loop.start(self._judge_all(action, read, settings))

    async def _judge_all(
        self, action: Action, pairs: Sequence[tuple[Problem, str]], settings: EvalSettings
    ) -> list[Verdict]:
        async def judge(problem: Problem, source: str) -> Evaluation:
            async with self._in_flight:
                return await self._evaluator.call(action, problem, source, settings)

        tasks = [asyncio.ensure_future(judge(*pair)) for pair in pairs]
        try:
            return [_verdict(answer) for answer in await asyncio.gather(*tasks)]
        finally:
            for task in tasks:
                task.cancel()


def evaluate(problem: Source, submission: Source, **settings: Any) -> Verdict:
    """One final verdict, from an Evaluator of its own. For more than one, hold an Evaluator."""
    with Evaluator(**settings) as judge:
        return judge.evaluate(*(each if "\n" in str(each) else Path(each) for each in (problem, submission)))


class _LoopThread:
    """An event loop of our own, since the caller may have none, or be blocking the one that it has."""

    def __enter__(self) -> Self:
        self._loop, self._lock = asyncio.new_event_loop(), threading.Lock()
        self._open = True
        self._stop = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="kernelsweep-evaluator", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._open = False
            self._loop.call_soon_threadsafe(self._stop.set)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def start(self, work: Coroutine[Any, Any, _Result]) -> concurrent.futures.Future[_Result]:
        with self._lock:
            if not self._open:
                work.close()
                raise HarnessError("the Evaluator is closed")
            return asyncio.run_coroutine_threadsafe(self._attend(work), self._loop)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # it cancels what is left
            runner.run(self._stop.wait())

    async def _attend(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        try:
            return await work
        except asyncio.CancelledError:
            if self._open:
                raise
            raise HarnessError("the Evaluator was closed during this call") from None


def _wait(future: concurrent.futures.Future[_Result]) -> _Result:
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C, the rest of a batch is not judged


def _verdict(answer: Evaluation) -> Verdict:
    assert answer.verdict
    return answer.verdict


def _refuse_unknown(settings: dict[str, Any]) -> None:
    known = [field.name for field in dataclasses.fields(EvalSettings)]
    if unknown := [name for name in settings if name not in known]:
        raise TypeError(f"there is no setting {unknown[0]!r}; there are {', '.join(known)}")


def _is_text(given: Source) -> bool:
    """One word, or a line that ends as a Python file's name does, is a path even if nothing is there."""
    if not isinstance(given, str):
        return False
    if "\n" in given or not given:
        return True
    return not (len(given.split()) == 1 or given.lower().endswith(".py") or os.path.exists(locate(given)))


def _problem(given: Source, settings: EvalSettings) -> Problem:
    if _is_text(given):
        source = str(given).removeprefix("\ufeff").replace("\r\n", "\n")
        return Problem(name="problem", source=specialise(source, settings.device_type, "original"))
    return read_problem(Path(given), settings.device_type)


def _submission(given: Source) -> str:
    return str(given).removeprefix("\ufeff") if _is_text(given) else read_source(Path(given))
