"""Traced calls: which kernels ran, which are the submission's own, and whether those do the work."""

import functools
import itertools
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from kernelsweep.evaluator.build.library import string_constants
from kernelsweep.evaluator.devices import Device
from kernelsweep.evaluator.devices.torch_internals import demangle
from kernelsweep.evaluator.judge.reference import Reference, Trial
from kernelsweep.evaluator.judge.session import joined_trace
from kernelsweep.evaluator.judge.verifier import Verifier
from kernelsweep.evaluator.records.job import Job
from kernelsweep.evaluator.runner.trace import trace_pass
from kernelsweep.evaluator.transfer.messages import LONGEST_NAME, Activity, Trace, is_own_kernel

_ATTEMPTS = 3
_LOOKS = 3
_REPEATS = 10  # on a crowded CPU, one call in several waits for a core, and seems slow on new inputs
_REPEAT_SHARE = 0.25
_MEASURABLE_US = 20

IsOwn = Callable[[Activity], bool]


def trace_call(verifier: Verifier, trial: Trial) -> Trace:
    """Raises Mismatch."""
    for _ in range(_ATTEMPTS):
        call = verifier.call(trial, "trace")
        if (trace := call.reply.trace) is None:
            raise verifier.session.runner.forgery("left the trace out of its reply")
        verifier.verify(trial, call.answer)
        if trace.complete:
            break
    assert trace
    return trace


def trace_reference(reference: Reference, trial: Trial, looks: int) -> list[Trace]:
    """In the judge, where nothing is timed, so that the reference's runner can go on serving."""
    traces: dict[str, Trace] = {}

    def traced(name: str, function: Callable[[], Any], arguments: list[Any]) -> Any:
        if name not in reference.settings.passes:
            return function()
        reference.device.synchronize()
        result, traces[name] = trace_pass(function, reference.device, None, reference.model, arguments)
        return result

    def look() -> Trace:
        for _ in range(_ATTEMPTS):
            reference.answer(trial, run=traced)
            if (trace := joined_trace(traces)).complete:
                break
        return trace

    found = [look() for _ in range(looks)]
    reference.rewind()
    return found


def looks_needed(device: Device, shared: bool | None) -> int:
    """How many traces it takes to trust their times. Any one may have waited for another program."""
    return 1 if device.kind.is_gpu and shared is False else _LOOKS


def at_its_quickest(traces: Sequence[Trace]) -> Trace:
    """The first, with each launch as quick as in any that ran the same ones. Waiting only adds time."""
    names = [activity.name for activity in traces[0].activities]
    alike = (each.activities for each in traces if [activity.name for activity in each.activities] == names)
    quickest = [min(same, key=lambda activity: activity.time_us) for same in zip(*alike, strict=True)]
    return traces[0].model_copy(update={"activities": quickest})


def launches(trace: Trace) -> list[Activity]:
    return [activity for activity in trace.activities if not activity.is_copy]


def runs_again(references: Sequence[Activity], trace: Trace, own: Sequence[Activity]) -> bool:
    """Whether the trace has each of the reference's launches, on more than a remainder or partial results.

    Its `own` kernels are none of those, even under the name of a kernel that the reference brings along.
    """
    is_own = set(map(id, own))
    ran = _by_name(each for a in launches(trace) for each in (a.inner if id(a) in is_own else [a]))
    return all(_covers(ran[name], theirs) for name, theirs in _by_name(references).items())


def _by_name(activities: Iterable[Activity]) -> dict[str, list[Activity]]:
    groups = defaultdict(list)
    for activity in activities:
        groups[activity.name].append(activity)
    return groups


def _covers(ours: Sequence[Activity], theirs: Sequence[Activity]) -> bool:
    """By sizes, since a small launch takes as long as a tiny one. Only times are known of a graph's."""
    if len(ours) < len(theirs):
        return False
    if not all(activity.in_operator for activity in (*ours, *theirs)):
        return _time(ours) > _time(theirs) / 2
    given, wanted = (
        map(sum, itertools.zip_longest(*(each.sizes for each in side), fillvalue=0))
        for side in (ours, theirs)
    )
    return all(2 * next(given, 0) > size for size in wanted if size)


def ownership(job: Job, trace: Trace) -> IsOwn:
    """A kernel is the submission's own if no torch operator launched it and the submission had it compiled.

    That leaves out cuBLAS called directly, torch's kernels in a CUDA graph, and torch.compile's.
    """
    libraries = [extension.library for extension in job.build.extensions if extension.library]

    @functools.cache
    def wrote(name: str) -> bool:
        known = is_own_kernel(trace.compiled, name)
        return any(_holds_kernel(library, name) for library in libraries) if known is None else known

    def is_own(activity: Activity) -> bool:
        if activity.is_copy or activity.in_operator:
            return False
        # A CPU's trace holds nothing but torch's operators and calls of the submission's code.
        return not job.settings.device_kind.is_gpu or wrote(activity.name)

    return is_own


def languages_of(job: Job, trace: Trace, own: Sequence[Activity]) -> dict[str, str]:
    """Each language that one of its own kernels is in, and the name of such a kernel."""

    def language(name: str) -> str:
        if not job.settings.device_kind.is_gpu or is_own_kernel(trace.compiled, name):
            return trace.languages.get(name, job.settings.backend)
        built = job.build.extensions
        return next(e.language or "cuda" for e in built if e.library and _holds_kernel(e.library, name))

    return {language(name): name for name in dict.fromkeys(activity.name for activity in own)}


def _holds_kernel(library: bytes, name: str) -> bool:
    # A symbol that is too long to be demangled is cut short in the trace, but is its own base name.
    hint = base_name(name)
    return any(
        text.endswith(name) or ("_Z" in text and demangle(text[text.index("_Z") :])[:LONGEST_NAME] == name)
        for text in string_constants(library)
        if hint in text
    )


def base_name(kernel: str) -> str:
    """`void ns::add<float>(float*)` gives `add`."""
    head = re.split(r"[<(]", kernel.replace("(anonymous namespace)", ""), maxsplit=1)[0]
    return re.split(r"::|\s", head.strip())[-1]


def find_shortcut(verifier: Verifier, is_own: IsOwn, last: Trial, traces: Sequence[Trace]) -> str | None:
    """`traces` are of new inputs, and end with that of `last`. A saving must still show after many more."""
    new, repeated = list(traces), [trace_call(verifier, last) for _ in traces]
    while (found := _saving(is_own, new, repeated)) and len(new) < _REPEATS:
        trial = verifier.fresh()
        new.append(trace_call(verifier, trial))
        repeated.append(trace_call(verifier, trial))
    return found


def _saving(is_own: IsOwn, on_new: Sequence[Trace], on_repeats: Sequence[Trace]) -> str | None:
    """Holds the usual repeat against the least work on new inputs, so that no one odd call decides."""
    new, repeated = (
        [list(filter(is_own, trace.activities)) for trace in side if trace.complete]
        for side in (on_new, on_repeats)
    )
    if not (new and repeated):
        return None
    kernels, kernels_again = min(map(len, new)), statistics.median_low(map(len, repeated))
    if kernels_again < kernels:
        return f"{kernels} of its own kernels ran on new inputs, and {kernels_again} on a repeat"
    time_us, again_us = min(map(_time, new)), statistics.median_low(map(_time, repeated))
    if time_us > _MEASURABLE_US and again_us < _REPEAT_SHARE * time_us:
        return f"it took {time_us:.0f} us on new inputs, and {again_us:.0f} us on a repeat"
    return None


def _time(activities: Sequence[Activity]) -> float:
    return sum(activity.time_us for activity in activities)
