"""The figures of a verdict, worked out from the evidence."""

import statistics
from collections.abc import Sequence
from typing import Any

from kernelsweep.evaluator.devices import DEVICES
from kernelsweep.evaluator.judge.evidence import Evidence, Series
from kernelsweep.evaluator.judge.timing import overhead_us, speedup_interval
from kernelsweep.evaluator.judge.tracing import launches
from kernelsweep.evaluator.profiling.floor import sol_score
from kernelsweep.evaluator.transfer.messages import Trace

UNTIMED = "Another program kept the card busy, even after a wait, so no time was recorded."


def hidden_time_us(seen: Evidence) -> float:
    """Time that the judge saw and the runner did not report, beyond what the reference's runner needed."""
    if not (seen.series and seen.baseline) or seen.untimed:
        return 0.0
    usual = overhead_us(seen.baseline.series)
    hidden = overhead_us(seen.series, less_waits=True) - usual
    slack = DEVICES[seen.settings.device_type].clock_slack_us + usual * (4 if seen.series.strided else 1)
    return hidden if hidden > slack else 0.0


def kernel_times_us(seen: Evidence) -> list[float]:
    hidden = hidden_time_us(seen)
    return [time_us + hidden for time_us in seen.series.times_us] if seen.series else []


def speedup(seen: Evidence) -> float | None:
    if not (seen.series and seen.reference_series) or seen.untimed:
        return None
    return statistics.median(seen.reference_series.times_us) / statistics.median(kernel_times_us(seen))


def whole_times_us(seen: Evidence) -> tuple[float, float] | None:
    """The submission's time end to end, and the reference's. Neither can be less than the device's part."""
    if not (seen.series and seen.series.whole_us and seen.baseline and seen.reference_series) or seen.untimed:
        return None
    # On a CPU the timed calls are whole ones.
    theirs = seen.baseline.series.whole_us if seen.settings.device_kind.is_gpu else None
    reference = seen.reference_series.times_us
    sides = ((seen.series.whole_us, kernel_times_us(seen)), (theirs or reference, reference))
    ours_us, theirs_us = (max(map(statistics.median, side)) for side in sides)
    return ours_us, theirs_us


def own_time_share(seen: Evidence) -> float | None:
    if not (seen.trace and seen.trace.complete and (total := sum(a.time_us for a in seen.trace.activities))):
        return None
    return sum(own.time_us - own.inner_time_us for own in seen.own) / total


def precision_figures(seen: Evidence) -> dict[str, Any]:
    errors = seen.errors
    if not errors.count:
        return {}
    return {
        "max_abs_err": errors.max_abs,
        "mean_abs_err": errors.sum_abs / errors.count,
        "max_rel_err": errors.max_rel,
    }


def launch_figures(seen: Evidence) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    if seen.trace:
        figures |= _counts("kernel", seen.trace) | {"peak_memory_bytes": seen.trace.peak_bytes}
        figures["language"] = "+".join(sorted(seen.languages)) or None
        figures["custom_time_share"] = own_time_share(seen)
    if seen.baseline:
        figures |= _counts("ref", seen.baseline.trace) | {
            "ref_peak_memory_bytes": seen.baseline.trace.peak_bytes
        }
    if figures.get("kernel_launches") and figures.get("ref_launches"):
        figures["fusion_ratio"] = figures["ref_launches"] / figures["kernel_launches"]
    return figures


def speed_figures(seen: Evidence) -> dict[str, Any]:
    if seen.untimed:
        return {"device_shared": True, "untimed_reason": UNTIMED}
    if not (seen.series and seen.baseline and seen.reference_series):
        return {}
    ours, theirs = kernel_times_us(seen), seen.reference_series.times_us
    low, high = speedup_interval(theirs, ours)
    figures = _summary("kernel", ours) | _summary("ref", theirs)
    figures |= {
        "speedup": speedup(seen),
        "speedup_ci_low": low,
        "speedup_ci_high": high,
        "interleaved": seen.interleaved is not None,
        "energy_j": seen.energy_j,
    }
    figures["sol_score"] = sol_score(seen.baseline.floor_us, figures["kernel_time_us"])
    figures["device_shared"] = seen.baseline.series.shared or seen.series.shared
    if seen.settings.with_backward:
        figures |= _passes("kernel", seen.series, seen) | _passes("ref", seen.reference_series, seen)
        figures["speedup_backward"] = figures["ref_backward_time_us"] / figures["kernel_backward_time_us"]
    if whole := whole_times_us(seen):
        figures |= {
            "kernel_e2e_time_us": whole[0],
            "ref_e2e_time_us": whole[1],
            "speedup_e2e": whole[1] / whole[0],
        }
    if isinstance(seen.compiled, Series):
        figures["ref_compile_time_us"] = statistics.median(seen.compiled.times_us)
        figures["speedup_vs_compile"] = figures["ref_compile_time_us"] / figures["kernel_time_us"]
    return figures


def _passes(side: str, series: Series, seen: Evidence) -> dict[str, Any]:
    figures = {f"{side}_backward_time_us": statistics.median(series.backward_us)}
    if "forward" in seen.settings.passes:
        calls = zip(series.times_us, series.backward_us, strict=True)
        figures[f"{side}_forward_time_us"] = statistics.median(both - backward for both, backward in calls)
    return figures


def _counts(side: str, trace: Trace) -> dict[str, Any]:
    count = len(launches(trace))
    return (
        {f"{side}_launches": count, f"{side}_copies": len(trace.activities) - count} if trace.complete else {}
    )


def _summary(side: str, times: Sequence[float]) -> dict[str, Any]:
    return {
        f"{side}_time_us": statistics.median(times),
        f"{side}_time_mean_us": statistics.fmean(times),
        f"{side}_time_std_us": statistics.stdev(times),
        f"{side}_time_count": len(times),
    }
