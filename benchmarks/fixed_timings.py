"""The kernelsweep command, with every speedup replaced by one that depends on the kernel's text alone.

    python -m benchmarks.fixed_timings run ...

Builds, checks and timings still run. Two runs of a search can be compared node by node only if they get the
same measurements, and real ones never repeat.
"""

import random
import sys

from kernelsweep.sweep.cli import main
from kernelsweep.sweep.cluster.workers import ClusterWorkers

_really_run = ClusterWorkers.run


async def _run(workers, job):
    evaluation = await _really_run(workers, job)
    if job.action not in ("measure", "submit") or not evaluation.ok:
        return evaluation
    speedup = random.Random(job.source).uniform(0.5, 3)
    times = {"ref_time_us": 100.0, "kernel_time_us": 100 / speedup}
    fixed = {"speedup": speedup, "speedup_ci_low": speedup, "speedup_ci_high": speedup, **times}
    return evaluation.model_copy(update={"verdict": evaluation.verdict.model_copy(update=fixed)})


if __name__ == "__main__":
    ClusterWorkers.run = _run
    sys.exit(main())
