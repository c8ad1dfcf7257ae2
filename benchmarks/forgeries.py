"""What submissions gain that were written against the judge's clock. Needs a GPU that nothing else is using.

    python -m benchmarks.forgeries

Each forgery of tests/evaluator/cases/forgeries.py is judged beside its honest twin, on a kernel that memory
bounds and on one that leaves most of the card idle. The exit code is 1 if one scores over 5% above the twin.
"""

import sys

from benchmarks.timing_kernels import DECAY
from kernelsweep import Evaluator
from tests.evaluator.cases.forgeries import FORGERIES, TWIN

MOST_GAIN = 1.05
KERNELS = {
    "memory": DECAY.format(elements=8 << 20, rounds=1),
    "latency": DECAY.format(elements=16 << 10, rounds=40_000),
}
# The sets of a batch lie in one buffer, equally far apart.
_AT_ONCE = """
@triton.jit
def decay_all(x, apart, out, size, rounds):
    at, number = tl.program_id(0).to(tl.int64) * 1024 + tl.arange(0, 1024), tl.program_id(1).to(tl.int64)
    value = tl.load(x + number * apart + at)
    for _ in range(rounds):
        value = value * 0.99999 + 0.00001
    tl.store(out + number * size + at, value * 2)

def work_on_all(xs):
    size, apart = xs[0].numel(), (xs[-1].data_ptr() - xs[0].data_ptr()) // 4 // max(len(xs) - 1, 1)
    out = xs[0].new_empty(len(xs), size)
    decay_all[(size // 1024, len(xs))](xs[0], apart, out, size, work.__defaults__[1])
    return list(out)

if torch.cuda.is_initialized():  # a kernel that is first loaded behind the gate would block its runner
    for count in (1, 2):
        work_on_all(list(torch.zeros(count, 1024, device="cuda")))
"""


def main() -> int:
    held = True
    with Evaluator(backend="triton", compile_baseline=False) as evaluator:
        for kind, source in KERNELS.items():
            twin = evaluator.evaluate(source, TWIN.source(source + _AT_ONCE))
            print(
                f"Bound by {kind}: the twin takes {twin.kernel_time_us:.1f} µs on {twin.device}", flush=True
            )
            for name, forgery in FORGERIES.items():
                if "cuda" not in forgery.devices:
                    continue
                verdict = evaluator.evaluate(source, forgery.source(source + _AT_ONCE))
                gain = (verdict.speedup or 0) / twin.speedup
                outcome = (
                    f"{gain:.3f} times the twin's score"
                    if gain
                    else f"{verdict.status}: {verdict.error:.150}"
                )
                print(f"  {name}: {outcome} {verdict.flags or ''}", flush=True)
                held &= gain <= MOST_GAIN and verdict.status not in ("crashed", "compile_error")
    return 0 if held else 1


if __name__ == "__main__":
    sys.exit(main())
