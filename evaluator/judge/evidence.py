"""All that was seen of one submission at one workload. The flags and the verdict are drawn from this."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from kernelsweep.evaluator.judge.compare import Errors
from kernelsweep.evaluator.records.build import Extension
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.records.verdict import Failure, TimedAs
from kernelsweep.evaluator.transfer.arena import Pass
from kernelsweep.evaluator.transfer.messages import Activity, Observation, Trace

UNTIMED = "Another program kept the card busy, even after a wait, so no time was recorded."

Writes = tuple[tuple[Pass, int], ...]  # the bytes that the judge wrote for each pass of a batch


def all_known(answers: Sequence[bool | None]) -> bool | None:
    """`all`, where None is an answer that is not known."""
    if False in answers:
        return False
    return None if None in answers else True


@dataclass(frozen=True)
class TimedBatch:
    count: int  # of its calls
    spans_us: dict[Pass, float]  # on the judge's clock, with the judge's own steps
    rough_us: dict[Pass, float]  # without them, but not to be trusted
    writes: Writes
    disturbed: bool


@dataclass
class Readings:
    """One model's batches, before the judge's own steps are taken off."""

    timed_as: TimedAs
    batches: list[TimedBatch]
    least_us: dict[Pass, float]  # for one call, if its batches were quicker than it is by itself
    in_a_loop: list[TimedBatch] = field(default_factory=list)  # for the time end to end
    shared: bool | None = None  # others had the device open, or all of a CPU's cores were in use
    busy: bool = False  # others kept the card so busy that the times mean nothing


@dataclass
class Timing:
    """One model's time for a call, as each of its batches gave it."""

    timed_as: TimedAs
    calls_per_batch: int
    times_us: list[float] = field(default_factory=list)  # of the passes that are timed
    passes_us: dict[Pass, list[float]] = field(default_factory=dict)
    e2e_us: float = 0.0
    shared: bool | None = None
    busy: bool = False

    @property
    def median_us(self) -> float:
        return statistics.median(self.times_us)


@dataclass
class Baseline:
    timing: Timing
    trace: Trace
    observed: dict[Observation, str]
    floor_us: float | None = None
    bandwidth_floor_us: float | None = None


@dataclass
class Evidence:
    settings: EvalSettings
    seed: int
    replayable: bool = False  # the user chose the seed, so the timed calls' inputs come from it too
    failure: Failure | None = None
    fp32_only: bool = False  # the problem is all in fp32, and allows no more than fp32's usual error
    trials: int = 0
    right_trials: int = 0  # before the first wrong one
    calls: int = 0  # single and timed ones
    errors: Errors = field(default_factory=Errors)
    needs_own_kernel: bool = True  # since no workload that is scored has one that does work
    source_correct: bool | None = None
    containment: str | None = None
    unbuilt: Extension | None = None  # one that did not compile

    observed: dict[Observation, str] = field(default_factory=dict)
    changed: set[str] = field(default_factory=set)  # what it wrote to, and the reference does not
    subclass: str | None = None
    secret_draws: int = 0
    right_outputs: set[tuple[int, ...]] = field(default_factory=set)  # their checksums
    late: bool = False  # an output was still being written when the clock stopped
    stale: bool = False  # a wrong output was an earlier call's output
    skipped: bool = False  # it passed every trial, and then gave an output with next to nothing right
    imprecision: tuple[float, float] | None = None  # its relative error from fp64, and the reference's
    shortcut: str | None = None  # what it left out when inputs came again
    # Whether torch's operators made the whole output. None if the data could not be followed.
    torch_alone: bool | None = False
    forbidden: dict[str, str] = field(default_factory=dict)  # each name, and what in the trace shows it
    excused: str | None = None  # wrong elements that the problem's matched ratio let pass
    wrong_when_large: str | None = None
    wrong_with_other_weights: str | None = None

    trace: Trace | None = None
    own: list[Activity] = field(default_factory=list)  # those of the trace that are the submission's own
    languages: dict[str, str] = field(default_factory=dict)  # of those, each with the name of one kernel
    timing: Timing | None = None
    clock_mhz: int | None = None  # as its timing ended
    energy_j: float | None = None
    baseline: Baseline | None = None
    compiled: Timing | str | None = None  # the `torch.compile` baseline, or why there is none

    @property
    def untimed(self) -> bool:
        return any(side.busy for side in self._sides)

    @property
    def shared(self) -> bool | None:
        known = [side.shared for side in self._sides if side.shared is not None]
        return any(known) if known else None

    @property
    def speedup(self) -> float | None:
        if not (self.timing and self.baseline) or self.untimed:
            return None
        return self.baseline.timing.median_us / self.timing.median_us

    @property
    def own_time_share(self) -> float | None:
        if not (
            self.trace and self.trace.complete and (total := sum(a.time_us for a in self.trace.activities))
        ):
            return None
        return sum(own.time_us - sum(each.time_us for each in own.inner) for own in self.own) / total

    @property
    def _sides(self) -> list[Timing]:
        return [side for side in (self.timing, self.baseline.timing if self.baseline else None) if side]
