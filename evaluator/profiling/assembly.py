"""Puts a profile together: times from torch's profiler, and counters from ncu where it gave them."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence

from kernelsweep.evaluator.profiling.ceilings import Ceilings
from kernelsweep.evaluator.profiling.diagnosis import diagnose
from kernelsweep.evaluator.profiling.ncu import Launch
from kernelsweep.evaluator.records.profile import KernelProfile
from kernelsweep.evaluator.transfer.messages import LONGEST_NAME, Activity, Trace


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
