"""What a station and its judge say to each other. These travel as pickles, except from a confined judge."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kernelsweep.evaluator.records.device import DeviceInfo
from kernelsweep.evaluator.records.job import Evaluation, Job


@dataclass(frozen=True)
class Order:
    job: Job
    # Alterations of the inputs that have killed a judge on this problem.
    barred_transforms: frozenset[str]


@dataclass(frozen=True)
class Outcome:
    """One of the first four is set."""

    evaluation: Evaluation | None = None
    harness_error: str | None = None
    bad_problem: str | None = None
    bar_transform: str | None = None
    judge_lost: bool = False  # its context is unusable, so it exits


@dataclass(frozen=True)
class Phase:
    """A stretch of the problem's own code."""

    what: str  # continues "The reference ... while"
    limit_s: float
    # Set while it runs on inputs that we altered, where a failure is no fault of the problem.
    transform: str | None = None


Report = DeviceInfo | Outcome | Phase | None  # all that a judge says


class Supervision:
    """Tells the station what the judge is about to do, so that a hang or a death lands on the right party."""

    def __init__(self, tell: Callable[[Phase | None], None]) -> None:
        self._tell = tell

    @contextmanager
    def phase(self, what: str, limit_s: float, transform: str | None = None) -> Iterator[None]:
        self._tell(Phase(what, limit_s, transform))
        try:
            yield
        finally:
            self._tell(None)
