"""Audits many problems on one device, several at a time. Nothing here imports torch."""

import queue
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing

from kernelsweep.evaluator.audit.cache import CIRCUMSTANTIAL
from kernelsweep.evaluator.records.audit import Audit
from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.job import Job
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.station.station import Station
from kernelsweep.problems.record import Problem

Result = tuple[Problem, Audit | HarnessError]


def audit_all(
    problems: Sequence[Problem], settings: EvalSettings, jobs: int = 1
) -> Generator[Result, None, None]:
    """Yields results as they come. What fails beside other problems is tried again alone, at the end."""
    jobs = min(jobs, len(problems))
    again = []
    with closing(_side_by_side(problems, settings, jobs)) as results:
        for problem, result in results:
            if isinstance(result, HarnessError) or (jobs > 1 and _may_be_crowded_out(result)):
                again.append(problem)
            else:
                yield problem, result
    if again:
        yield from _side_by_side(again, settings, 1)


def _may_be_crowded_out(audit: Audit) -> bool:
    # cuBLAS and cuDNN report a full card as errors of their own, so any failure to run may be one.
    return any(finding.name in CIRCUMSTANTIAL for finding in audit.findings)


def _side_by_side(
    problems: Sequence[Problem], settings: EvalSettings, jobs: int
) -> Generator[Result, None, None]:
    waiting = iter(list(problems))  # a list's iterator hands each item to one thread only
    done: queue.SimpleQueue[Result | BaseException] = queue.SimpleQueue()
    stopping = threading.Event()
    with ExitStack() as stack:
        for _ in range(jobs):
            station = stack.enter_context(closing(Station(settings.device_type)))
            arguments = (station, waiting, settings, done, stopping)
            threading.Thread(target=_work, args=arguments, daemon=True).start()
        stack.callback(stopping.set)
        for _ in problems:
            if isinstance(result := done.get(), BaseException):
                raise result
            yield result


def _work(
    station: Station,
    waiting: Iterator[Problem],
    settings: EvalSettings,
    done: queue.SimpleQueue[Result | BaseException],
    stopping: threading.Event,
) -> None:
    try:
        station.info()  # a device that cannot be opened is no problem's fault, and ends the audit
        for problem in waiting:
            if stopping.is_set():
                return
            done.put((problem, _audit(station, problem, settings)))
    except BaseException as error:
        done.put(error)


def _audit(station: Station, problem: Problem, settings: EvalSettings) -> Audit | HarnessError:
    try:
        answer = station.run(Job(action="audit", problem=problem, settings=settings))
    except HarnessError as error:
        return error
    assert answer.audit
    return answer.audit
