"""What a runner is told and answers. The judge validates every reply before it reads a field."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from kernelsweep.evaluator.records.base import Record
from kernelsweep.evaluator.records.verdict import Cause, TimedAs
from kernelsweep.evaluator.transfer.values import Leaf

LONGEST_NAME = 400  # of a kernel, in a trace

Observation = Literal["tampering", "introspection", "precision", "l2_pinning", "mutation"]


class Raised(Record):
    """An exception from the submission."""

    status: Literal["crashed", "compile_error"]
    cause: Cause
    text: str
    device_full: bool = False


class Activity(Record):
    """A device kernel or copy. On a CPU, a top-level operator or extension call."""

    name: str
    time_us: float = Field(ge=0, allow_inf_nan=False)
    is_copy: bool = False
    in_operator: bool = False  # it belongs to one of torch's own operators
    in_graph: bool = False  # a CUDA graph launched it
    backward: bool = False  # it ran in the backward pass
    sizes: list[int] = []  # the elements of each tensor that its operator was given, the largest first
    inner: list["Activity"] = []  # on a CPU, the operators that an extension called


class Trace(Record):
    activities: list[Activity]
    complete: bool  # the profiler can drop events
    operators: list[str] = []  # each one that was called, at any depth
    low_precision: list[str] = []  # operators that were given 16-bit or 8-bit floats
    compiled: dict[str, bool] = {}  # what the backend's `compiled_kernels` gave
    languages: dict[str, str] = {}  # and its `kernel_languages`
    peak_bytes: int = Field(ge=0, lt=1 << 60)


def is_own_kernel(compiled: Mapping[str, bool], name: str) -> bool | None:
    """None if the backend does not know it."""
    if name in compiled:
        return compiled[name]
    return next(
        (own for key, own in compiled.items() if key.endswith("*") and name.startswith(key[:-1])), None
    )


class PlacedOutput(Record):
    """One part of a timed call's output. Those that have values have strides."""

    leaf: Leaf
    strides: list[Annotated[int, Field(ge=0)]] | None


class WeightRules(Record):
    """What the reference's calls do to its weights. The judge tells a runner this with each model."""

    fixed: list[str] = []  # which they leave alone
    changing: dict[str, Leaf] = {}  # buffers which they update, and which are compared
    restarted: bool = False  # no output depends on those, so every call starts from the same values


class RunnerReply(Record):
    nonce: str
    raised: Raised | None = None
    late_request: dict[str, Any] | None = None
    observed: dict[Observation, str] = {}
    repeated_s: float = Field(default=1, gt=0, allow_inf_nan=False)  # for the energy meter alone
    count: int = Field(default=0, ge=0)
    leaves: dict[str, Leaf] = {}
    names: list[str] = []
    sealed: bool = False
    ran_own_code: bool = False  # a hint: the trace decides whose kernels ran
    timed_as: TimedAs | None = None
    described: list[dict[str, PlacedOutput]] = []
    trace: Trace | None = None
    overrun: str | None = None  # where a fenced call wrote outside a tensor
    # Whether torch's operators made the whole output. None if the data could not be followed.
    torch_alone: bool | None = None
