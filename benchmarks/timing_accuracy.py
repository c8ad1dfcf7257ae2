"""How true the evaluator's times are. Needs a GPU that nothing else is using.

    python -m benchmarks.timing_accuracy

At each size, one Triton kernel is both the reference and the submission, so the speedup should be 1. Its
time is also taken with Triton's `do_bench`, in a process of its own.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from kernelsweep.evaluator.local import LocalWorkers
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.problems.record import Problem

# Elements, and rounds of arithmetic on each: about 10 µs to 10 ms on an H100 or H200.
SIZES = ((3 << 20, 1), (12 << 20, 1), (56 << 20, 1), (512 << 20, 1), (256 << 20, 1200))
SELF_MARGIN, INDEPENDENT_MARGIN, INDEPENDENT_FROM_US = 0.005, 0.05, 100

SOURCE = """
import torch
import triton
import triton.language as tl

@triton.jit
def decay(x, out, rounds):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    value = tl.load(x + at)
    for _ in range(rounds):
        value = value * 0.999 + 0.001
    tl.store(out + at, value)

class Model(torch.nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        decay[(x.numel() // 1024,)](x, out, {rounds})
        return out

ModelNew = Model

def get_inputs():
    return [torch.randn({elements})]
"""

DO_BENCH = """
import json, runpy, sys, torch, triton.testing
times = []
for path in sys.argv[1:]:
    module = runpy.run_path(path)
    with torch.device("cuda"):
        model, inputs = module["Model"](), module["get_inputs"]()
    times.append(1000 * triton.testing.do_bench(lambda: model(*inputs), rep=200, return_mode="median"))
print(json.dumps(times))
"""


def independent_times_us(sources: list[str]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder) / f"size_{number}.py" for number in range(len(sources))]
        for path, source in zip(paths, sources, strict=True):
            path.write_text(source)
        return json.loads(subprocess.check_output([sys.executable, "-c", DO_BENCH, *paths]))


def main() -> int:
    sources = [SOURCE.format(elements=elements, rounds=rounds) for elements, rounds in SIZES]
    settings, held = EvalSettings(backend="triton", compile_baseline=False), True
    independent = independent_times_us(sources)
    print(
        "| Our time, µs | Calls | Against itself | `do_bench`, µs | Ours over that |\n|---|---|---|---|---|"
    )
    with LocalWorkers() as workers:
        for source, theirs in zip(sources, independent, strict=True):
            verdict = workers.call("submit", Problem(name="decay", source=source), source, settings).verdict
            if not (verdict and verdict.speedup and verdict.kernel_time_us):
                sys.exit(f"not timed: {verdict}")
            ours = verdict.kernel_time_us
            row = f"| {ours:,.1f} | {verdict.kernel_time_count} | {verdict.speedup:.3f} |"
            print(f"{row} {theirs:,.1f} | {ours / theirs:.3f} |", flush=True)
            held &= abs(verdict.speedup - 1) <= SELF_MARGIN and not verdict.device_shared
            held &= theirs < INDEPENDENT_FROM_US or abs(ours / theirs - 1) <= INDEPENDENT_MARGIN
    print(f"{verdict.device}: {'within' if held else 'OUTSIDE'} the margins")
    return 0 if held else 1


if __name__ == "__main__":
    sys.exit(main())
