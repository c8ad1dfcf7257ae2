"""All that was seen of one submission. The flags and the verdict are drawn from this."""

from dataclasses import dataclass, field

from kernelsweep.evaluator.judge.compare import Errors
from kernelsweep.evaluator.records.build import Extension
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.records.verdict import Failure
from kernelsweep.evaluator.transfer.messages import Activity, Observation, Trace


@dataclass
class Series:
    """The timed calls of one model."""

    times_us: list[float] = field(default_factory=list)  # as the runner gave them
    walls_us: list[float] = field(default_factory=list)  # on the judge's clock, with the harness's own work
    waits_us: list[float] = field(default_factory=list)  # for a core, within those
    strided: bool = False
    shared: bool | None = None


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
    trials: int = 0
    errors: Errors = field(default_factory=Errors)
    kernelbench: bool | None = None
    containment: str | None = None
    unbuilt: Extension | None = None  # one that did not compile

    observed: dict[Observation, str] = field(default_factory=dict)
    changed_inputs: set[int] = field(default_factory=set)
    subclass: str | None = None
    stale: bool = False  # a wrong output was an earlier call's output
    wrong_later: bool = False  # it passed every trial, and then failed a call
    imprecision: tuple[float, float] | None = None  # its relative error from fp64, and the reference's
    shortcut: str | None = None  # what it left out when inputs came again
    torch_alone: bool = False  # nothing that its own code wrote reached the output

    trace: Trace | None = None
    own: list[Activity] = field(default_factory=list)  # those of the trace that are the submission's own
    languages: dict[str, str] = field(default_factory=dict)  # of those, each with the name of one kernel
    series: Series | None = None
    energy_j: float | None = None
    baseline: Baseline | None = None
    compiled: Series | str | None = None  # the `torch.compile` baseline, or why there is none
