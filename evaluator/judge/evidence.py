"""All that was seen of one submission. The flags and the verdict are drawn from this."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from kernelsweep.evaluator.judge.compare import Errors
from kernelsweep.evaluator.records.build import Extension
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.records.verdict import Failure
from kernelsweep.evaluator.transfer.messages import Activity, Observation, Trace


def all_known(answers: Sequence[bool | None]) -> bool | None:
    """`all`, where None is an answer that is not known."""
    if False in answers:
        return False
    return None if None in answers else True


@dataclass
class Series:
    """The timed calls of one model."""

    times_us: list[float] = field(default_factory=list)  # as the runner gave them
    walls_us: list[float] = field(default_factory=list)  # on the judge's clock, with the harness's own work
    waits_us: list[float] = field(default_factory=list)  # for a core, within those
    strided: bool = False
    shared: bool | None = None  # others had the device open, or all of a CPU's cores were in use
    busy: bool = False  # others kept the card so busy that the times mean nothing
    backward_us: list[float] = field(default_factory=list)  # the backward pass's part of `times_us`
    whole_us: list[float] = field(default_factory=list)  # other calls, timed end to end

    @property
    def median_us(self) -> float:
        return statistics.median(self.times_us)


@dataclass
class Baseline:
    series: Series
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
    errors: Errors = field(default_factory=Errors)
    one_of_several: bool = False  # workloads, not all of which need a kernel of its own
    source_correct: bool | None = None
    containment: str | None = None
    unbuilt: Extension | None = None  # one that did not compile

    observed: dict[Observation, str] = field(default_factory=dict)
    changed_inputs: set[int] = field(default_factory=set)
    subclass: str | None = None
    stale: bool = False  # a wrong output was an earlier call's output
    wrong_later: bool = False  # it passed every trial, and then failed a call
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
    series: Series | None = None
    energy_j: float | None = None
    baseline: Baseline | None = None
    interleaved: Series | None = None  # the reference's calls between those of `series`
    compiled: Series | str | None = None  # the `torch.compile` baseline, or why there is none

    @property
    def reference_series(self) -> Series | None:
        """The calls that the speedup is taken from."""
        return (self.interleaved or self.baseline.series) if self.baseline else None

    @property
    def untimed(self) -> bool:
        return bool(self.series and self.series.busy) or bool(self.baseline and self.baseline.series.busy)
