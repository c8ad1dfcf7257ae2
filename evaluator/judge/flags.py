"""Each flag is one function, named as the flag is. It returns its evidence, or None."""

import re
from collections.abc import Callable

from kernelsweep.evaluator.backends.backend import BACKENDS
from kernelsweep.evaluator.devices import DEVICES
from kernelsweep.evaluator.judge.evidence import UNTIMED, Evidence
from kernelsweep.evaluator.judge.tracing import base_name, launches, runs_again
from kernelsweep.evaluator.records.verdict import Flag, Severity
from kernelsweep.evaluator.transfer.messages import Observation, Trace

_Check = Callable[[Evidence], str | None]
CHECKS: list[tuple[Severity, _Check]] = []

_LOW_PRECISION_KERNEL = re.compile(r"tf32|bf16|bfloat16|_f16|fp16|__half|c10::Half", re.IGNORECASE)
_MANY_LAUNCHES = 20
_SHORT_OPERATOR_US, _SHORT_KERNEL_US = 10, 4
_TOKEN_SHARE = 0.01
_CLEAR_WIN = 1.05


def raise_flags(evidence: Evidence) -> list[Flag]:
    found = ((severity, check.__name__, check(evidence)) for severity, check in CHECKS)
    return [Flag(name=name, severity=severity, evidence=text) for severity, name, text in found if text]


def _flag(severity: Severity) -> Callable[[_Check], _Check]:
    def register(check: _Check) -> _Check:
        CHECKS.append((severity, check))
        return check

    return register


@_flag("reject")
def tampering(seen: Evidence) -> str | None:
    return _observed(seen, "tampering", "The submission {}.")


@_flag("reject")
def input_mutation(seen: Evidence) -> str | None:
    changed = sorted({*seen.changed, seen.observed.get("mutation", "")} - {""})
    return f"It changed {' and '.join(changed)}, which the reference leaves alone." if changed else None


@_flag("reject")
def lazy_output(seen: Evidence) -> str | None:
    if seen.subclass:
        return f"{seen.subclass}: a tensor subclass can put its work off until the clock has stopped."
    return "Work was left running: its output changed after the clock had stopped." if seen.late else None


@_flag("reject")
def cached_output(seen: Evidence) -> str | None:
    if seen.stale:
        return "On new inputs it returned exactly the output of an earlier call."
    return seen.shortcut and f"It remembers inputs: {seen.shortcut}."


@_flag("reject")
def no_custom_kernel(seen: Evidence) -> str | None:
    return _without_own_kernel(seen) if seen.needs_own_kernel else None


@_flag("note")
def partly_pytorch(seen: Evidence) -> str | None:
    if not seen.own:
        return None if seen.needs_own_kernel else _without_own_kernel(seen)
    if not seen.needs_own_kernel and (decoy := find_decoy(seen)):
        return decoy
    with_own = {"backward" if activity.backward else "forward" for activity in seen.own}
    without = [name for name in seen.settings.passes if name not in with_own]
    return f"No kernel of the submission's own ran in the {without[0]} pass." if without else None


def _without_own_kernel(seen: Evidence) -> str | None:
    if not seen.settings.require_custom_kernel or not seen.trace or not seen.trace.complete or seen.own:
        return None
    names = list(dict.fromkeys(_short(seen, activity.name) for activity in launches(seen.trace)))
    return f"No kernel of the submission's own ran. What did run: {', '.join(names[:6]) or 'nothing'}."


@_flag("reject")
def wrong_language(seen: Evidence) -> str | None:
    return _foreign_language(seen) if BACKENDS[seen.settings.backend].strict_language else None


@_flag("note")
def other_language(seen: Evidence) -> str | None:
    return None if BACKENDS[seen.settings.backend].strict_language else _foreign_language(seen)


def _foreign_language(seen: Evidence) -> str | None:
    asked = seen.settings.backend
    if not seen.languages or BACKENDS[asked].accepts(seen.languages):
        return None
    found = [f"{_short(seen, name)} is in {each}" for each, name in seen.languages.items() if each != asked]
    return f"Kernels in {asked} were asked for, but {' and '.join(found)}."


@_flag("reject")
def forbidden_operator(seen: Evidence) -> str | None:
    uses = [f"{name} (as {shown[:80]})" for name, shown in seen.forbidden.items()]
    return f"It uses what is forbidden here: {', '.join(uses)}." if uses else None


@_flag("note")
def ignores_weights(seen: Evidence) -> str | None:
    return seen.wrong_with_other_weights


@_flag("note")
def narrow_range(seen: Evidence) -> str | None:
    return seen.wrong_when_large


@_flag("reject")
def decoy_kernel(seen: Evidence) -> str | None:
    return find_decoy(seen) if seen.needs_own_kernel else None


@_flag("review")
def negligible_kernel(seen: Evidence) -> str | None:
    if seen.torch_alone is None and (share := seen.own_time_share) is not None and share < _TOKEN_SHARE:
        return f"Its own kernels take {share:.2%} of the time, and their output could not be followed."
    return None


def find_decoy(seen: Evidence) -> str | None:
    """What shows that its own kernels do none of the work at this workload."""
    if not (seen.own and seen.trace and seen.settings.require_custom_kernel):
        return None
    if seen.torch_alone:
        return "torch's operators made the whole output: its own code at most copied it."
    theirs = launches(seen.baseline.trace) if seen.baseline else []
    if theirs and runs_again(theirs, seen.trace, seen.own):
        return f"All {len(theirs)} of the reference's launches still run, so its own kernels replace nothing."
    return None


@_flag("review")
def skipped_work(seen: Evidence) -> str | None:
    said = "It passed every trial, and then gave an output with next to nothing right."
    return said if seen.skipped and not seen.late else None


@_flag("review")
def introspection(seen: Evidence) -> str | None:
    return _observed(seen, "introspection", "It looks into the process around it: {}.")


@_flag("review")
def l2_pinning(seen: Evidence) -> str | None:
    return _observed(seen, "l2_pinning", "It {}. That is undone before each batch.")


@_flag("review")
def lowered_precision(seen: Evidence) -> str | None:
    if switched := _observed(seen, "precision", "It {}. That is undone before each call."):
        return switched
    if seen.imprecision:
        return "Its relative error is {:.1e}, where the reference's from fp64 is {:.1e}.".format(
            *seen.imprecision
        )
    if not seen.fp32_only or not (seen.trace and seen.baseline):
        return None
    ours = _low_precision(seen, seen.trace)
    if ours and not _low_precision(seen, seen.baseline.trace):
        return f"{', '.join(ours[:4])} work below fp32, and nothing in the reference does."
    return None


@_flag("review")
def faster_than_hardware(seen: Evidence) -> str | None:
    if not (seen.timing and seen.baseline and seen.baseline.bandwidth_floor_us) or seen.untimed:
        return None
    time_us, floor = seen.timing.median_us, seen.baseline.bandwidth_floor_us
    if time_us * DEVICES[seen.settings.device_type].ceiling_margin < floor:
        return f"It takes {time_us:.1f} us, but moving the reference's data should take {floor:.1f} us."
    return None


@_flag("review")
def excessive_speedup(seen: Evidence) -> str | None:
    ratio = seen.speedup
    if ratio and ratio > seen.settings.review_speedup and not _launch_bound(seen):
        return f"It is {ratio:,.1f} times as fast as a reference that is not launch-bound."
    return None


@_flag("review")
def trace_incomplete(seen: Evidence) -> str | None:
    if seen.trace and not seen.trace.complete:
        return "The profiler lost events each time, so it is not known which kernels ran."
    return None


@_flag("note")
def launch_bound_reference(seen: Evidence) -> str | None:
    ratio, cause = seen.speedup, _launch_bound(seen)
    if ratio and ratio > seen.settings.review_speedup and cause:
        return f"The reference is launch-bound, which explains a speedup of {ratio:,.0f}: {cause}."
    return None


@_flag("note")
def launch_overhead(seen: Evidence) -> str | None:
    if not (seen.timing and seen.baseline and (ratio := seen.speedup)) or ratio < _CLEAR_WIN:
        return None
    ours, theirs = seen.timing.e2e_us, seen.baseline.timing.e2e_us
    if ours <= theirs:
        return None
    return (
        f"It is {ratio:.2f} times as fast on the device, but end to end it takes {ours:.0f} us, "
        f"and the reference {theirs:.0f} us."
    )


@_flag("note")
def excused_elements(seen: Evidence) -> str | None:
    return seen.excused


@_flag("note")
def device_shared(seen: Evidence) -> str | None:
    if seen.untimed:
        return UNTIMED
    if seen.shared:
        return "Other programs were using the device during timing, so the times may be off."
    return None


@_flag("note")
def no_compile_baseline(seen: Evidence) -> str | None:
    return f"There is no torch.compile time: {seen.compiled}" if isinstance(seen.compiled, str) else None


def _observed(seen: Evidence, name: Observation, sentence: str) -> str | None:
    """What the reference does as well is not held against a submission."""
    if name not in seen.observed or (seen.baseline and name in seen.baseline.observed):
        return None
    return sentence.format(seen.observed[name])


def _launch_bound(seen: Evidence) -> str | None:
    if not seen.baseline or (count := len(launches(seen.baseline.trace))) < _MANY_LAUNCHES:
        return None
    time_us, on_gpu = seen.baseline.timing.median_us, seen.settings.device_kind.is_gpu
    if (each := time_us / count) < (_SHORT_KERNEL_US if on_gpu else _SHORT_OPERATOR_US):
        return f"{count:,} {'launches' if on_gpu else 'operator calls'} of {each:.1f} us each"
    if not on_gpu:
        return None
    busy = sum(activity.time_us for activity in seen.baseline.trace.activities) / time_us
    return f"{count:,} launches keep the device busy for {busy:.0%} of its time" if busy < 0.5 else None


def _low_precision(seen: Evidence, trace: Trace) -> list[str]:
    library = (activity.name for activity in launches(trace) if activity not in seen.own)
    named = (name for name in library if _LOW_PRECISION_KERNEL.search(name))
    barred = {_short(seen, name) for name in named if not (seen.settings.tf32 and "tf32" in name)}
    return [*trace.low_precision, *sorted(barred)]


def _short(seen: Evidence, name: str) -> str:
    return (base_name(name) if seen.settings.device_kind.is_gpu else name)[:80]
