"""Joins torch's times and ncu's counters for each kernel, and says what limits it and what to try."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from kernelsweep.evaluator.profiling.ceilings import Ceilings
from kernelsweep.evaluator.profiling.ncu import Launch
from kernelsweep.evaluator.records.profile import Bottleneck, KernelProfile
from kernelsweep.evaluator.transfer.messages import LONGEST_NAME, Activity, Trace

_BUSY_PCT = 60  # NVIDIA's own line between a busy unit and a kernel that waits
_IDLE_PCT = 25
_SHORT_US = 5.0
_WASTEFUL_PCT = 50
_COALESCED_SECTORS = 4  # a warp's 32 adjacent floats; a broadcast uses few bytes of a sector, but only one
_MANY_LAUNCHES = 8
_MAX_HINTS = 3

_STALL_ADVICE = {
    "long_scoreboard": "wait for global memory: keep more independent or wider loads in flight",
    "short_scoreboard": "wait for shared memory or special functions: keep hot values in registers",
    "barrier": "wait at barriers: synchronise less often, or spread the work evenly within a block",
    "mio_throttle": "queue for shared memory: make fewer, wider accesses",
    "lg_throttle": "queue for global or local memory: make fewer, wider accesses",
    "wait": "wait on dependent instructions: unroll, with several independent accumulators",
    "branch_resolving": "wait on branches: unroll loops and avoid divergence",
}


def kernels_of(traces: Sequence[Trace], is_custom: Callable[[Activity], bool]) -> list[KernelProfile]:
    """The longest first, each with its median time over the traces."""
    seen: dict[tuple[str, bool], list[list[float]]] = defaultdict(list)
    for trace in traces:
        times = defaultdict(list)
        for activity in trace.activities:
            times[activity.name, is_custom(activity)].append(activity.time_us)
        for key, launches in times.items():
            seen[key].append(launches)
    kernels = [
        KernelProfile(
            name=name,
            custom=custom,
            time_us=statistics.median(map(sum, calls)),
            launches=statistics.median_low(map(len, calls)),
        )
        for (name, custom), calls in seen.items()
    ]
    return sorted(kernels, key=lambda kernel: -kernel.time_us)


def with_counters(kernel: KernelProfile, launches: Sequence[Launch], ceilings: Ceilings) -> KernelProfile:
    own = [each for each in launches if each.name[:LONGEST_NAME] == kernel.name[:LONGEST_NAME]]
    if not own:
        return diagnose(kernel, ceilings.bandwidth_gb_s, None)
    longest = max(own, key=lambda launch: launch.figures["profiled_time_us"])
    kernel = KernelProfile(**kernel.model_dump() | longest.figures)
    return diagnose(kernel, ceilings.bandwidth_gb_s, ceilings.gflops.get(longest.arithmetic))


def diagnose(kernel: KernelProfile, bandwidth_gb_s: float, gflops: float | None) -> KernelProfile:
    """`gflops` is the ceiling for this kernel's kind of arithmetic."""
    kernel = kernel.model_copy(update={"bottleneck": _bottleneck(kernel)})
    hints = list(_hints(kernel))[:_MAX_HINTS] if kernel.custom else []
    return kernel.model_copy(update={"hints": hints, **_placement(kernel, bandwidth_gb_s, gflops)})


def _bottleneck(kernel: KernelProfile) -> Bottleneck | None:
    dram, memory, compute = kernel.dram_pct or 0, kernel.memory_pct, kernel.compute_pct
    if memory is None or compute is None or kernel.profiled_time_us is None:
        return None
    if kernel.profiled_time_us < _SHORT_US and max(memory, compute) < _IDLE_PCT:
        return "launch"
    if _uncoalesced(kernel) and memory >= max(compute, _IDLE_PCT):
        return "uncoalesced"
    if dram >= max(_BUSY_PCT, compute, memory - 15):
        return "memory"
    if compute >= _BUSY_PCT:
        return "compute"
    return "cache" if memory >= _BUSY_PCT else "latency"


def _uncoalesced(kernel: KernelProfile) -> bool:
    sectors = max(kernel.load_sectors_per_request or 0, kernel.store_sectors_per_request or 0)
    wasteful = kernel.sector_use_pct is not None and kernel.sector_use_pct <= _WASTEFUL_PCT
    return wasteful and sectors > _COALESCED_SECTORS


def _placement(kernel: KernelProfile, bandwidth_gb_s: float, gflops: float | None) -> dict[str, float]:
    if not (gflops and kernel.profiled_time_us) or kernel.dram_bytes is None or kernel.flops is None:
        return {}
    roof_us = max(kernel.dram_bytes / bandwidth_gb_s, kernel.flops / gflops) / 1000
    return {
        "ridge_flops_per_byte": gflops / bandwidth_gb_s,
        "roofline_pct": min(100 * roof_us / kernel.profiled_time_us, 100.0),
    }


def _hints(k: KernelProfile) -> Iterator[str]:
    """The most promising first."""
    if k.launches >= _MANY_LAUNCHES and k.time_us / k.launches < 2 * _SHORT_US:
        yield f"It is launched {k.launches} times, each briefly: do that work in one launch."
    if k.bottleneck == "launch":
        yield "It ends almost as soon as it starts, so tuning gains nothing: fuse it with its neighbours."
        return
    if _uncoalesced(k):
        yield (
            f"Only {k.sector_use_pct:.0f}% of the bytes that it moves are used: let adjacent threads "
            "touch adjacent addresses, or reorder through shared memory."
        )
    if k.local_store_bytes:
        yield f"It writes {k.local_store_bytes:,} bytes of local memory: spills or indexed arrays."
    if (k.bank_conflict_pct or 0) >= _IDLE_PCT:
        yield f"{k.bank_conflict_pct:.0f}% of shared-memory passes are bank conflicts: pad the tile."
    if k.bottleneck == "memory":
        yield f"DRAM runs at {k.dram_pct:.0f}% of its peak: the larger gains are in moving fewer bytes."
    if k.bottleneck in ("compute", "cache") and (k.memory_pct or 0) >= max(
        _BUSY_PCT, (k.compute_pct or 0) - 5
    ):
        yield "Loads from shared memory or the caches are a limit: reuse each value more often in registers."
    elif k.bottleneck == "compute":
        yield f"Compute runs at {k.compute_pct:.0f}% of its peak: use fewer or cheaper instructions."
    if k.bottleneck == "latency":
        yield from _latency_hints(k)


def _latency_hints(k: KernelProfile) -> Iterator[str]:
    if k.waves is not None and k.waves < 0.5:
        yield f"The grid fills only {k.waves:.0%} of the device: split the work over more blocks."
    elif k.max_occupancy_pct is not None and k.max_occupancy_pct <= 50:
        yield f"Occupancy is held to {k.max_occupancy_pct:.0f}% by {k.occupancy_limiter}."
    if k.stalls and (advice := _STALL_ADVICE.get(k.stalls[0].reason)):
        yield f"For {k.stalls[0].share_pct:.0f}% of their time warps {advice}."
