"""How long a verdict holds the card, with default settings. Needs a GPU that nothing else is using.

    python -m benchmarks.card_time [CHECKOUT] [--count 20] [--slow]

With no checkout, the kernels are those of `timing_accuracy` that take under 1 ms, and there are targets.
CHECKOUT is technoabsurdist/KernelBench. Of the CUDA kernels for levels 1 to 3 that it records as correct,
shuffled with a fixed seed, the first for each problem are taken until enough are correct here too. Caches
start with torch's headers alone. A kernel gets its problem's first final verdict, and copies of it with
another comment get a second one and a measurement. Builds and meta runs hold no card, and are not counted.
"""

import argparse
import asyncio
import itertools
import json
import math
import re
import statistics
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.corpus_sample import Sample, shuffled_corpus
from benchmarks.fresh_cache import fresh_cache
from benchmarks.timing_kernels import DECAY, LEGACY_STREAM, MATRIX_VECTOR, SWIGLU
from kernelsweep.evaluator.evaluator import AsyncEvaluator
from kernelsweep.evaluator.local import LocalWorkers
from kernelsweep.evaluator.records.job import Action, Evaluation
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.problems.record import Problem

SETTINGS = EvalSettings()
# Each with its target in seconds, for quick kernels.
CALLS: dict[str, tuple[Action, float]] = {
    "A problem's first final verdict": ("submit", math.inf),
    "A later one": ("submit", 0.4),
    "measure_kernel": ("measure", 0.25),
}
QUICK = {
    **{f"{size} K elements": DECAY.format(elements=size << 10, rounds=1) for size in (4, 1024, 12288, 57344)},
    "25 MB of weights": MATRIX_VECTOR,
    "legacy stream": LEGACY_STREAM,
    "fused SwiGLU": SWIGLU,
}
_SPARE = 1.5  # times as many are built, since some fail here

SLOW_PROBLEM = """import torch
class Model(torch.nn.Module):
    def forward(self, x):
        return x.relu()
def get_inputs():
    return [torch.randn(1024)]
"""
SLOW_KERNEL = """import torch
from torch.utils.cpp_extension import load_inline
CUDA = '''
__global__ void slow_relu(const float* x, float* out) {
  unsigned long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < 2000000000ull);
  out[threadIdx.x] = fmaxf(x[threadIdx.x], 0.0f);
}
torch::Tensor relu(torch::Tensor x) {
  auto out = torch::empty_like(x);
  slow_relu<<<1, 1024>>>(x.data_ptr<float>(), out.data_ptr<float>());
  return out;
}
'''
module = load_inline("slow", "torch::Tensor relu(torch::Tensor x);", CUDA, functions=["relu"])
class ModelNew(torch.nn.Module):
    def forward(self, x):
        return module.relu(x)
"""


def recorded_as_correct(checkout: Path) -> Iterator[Sample]:
    seen = set()
    for sample in shuffled_corpus(checkout):
        results = sample.submission.with_name("eval_results.json")
        number = re.findall(r"problem_(\d+)", sample.submission.name)[0]
        recorded = json.loads(results.read_text()).get(number, {}) if results.exists() else {}
        if recorded.get("correctness") and sample.problem not in seen:
            seen.add(sample.problem)
            yield sample


def problem_of(sample: Sample) -> Problem:
    return Problem(name=sample.problem.stem, source=sample.problem.read_text())


def prepare(workers: LocalWorkers, sample: Sample) -> None:
    """All that is done off the card, so that no compiler runs beside the measurements."""
    problem, device = problem_of(sample), workers.station("cuda").info()
    workers.call("compile", problem, sample.submission.read_text(), SETTINGS)
    asyncio.run(AsyncEvaluator(workers).draw_weights(problem, SETTINGS, device))


def describe(answer: Evaluation) -> str:
    steps = ", ".join(f"{name} {seconds:.2f}" for name, seconds in answer.steps_s.items())
    return f"{answer.gpu_s:.2f} s ({steps})"


def judge(workers: LocalWorkers, problem: Problem, source: str, settings: EvalSettings) -> list[Evaluation]:
    """One answer for each of CALLS, or none if the kernel is not correct here."""
    answers = []
    for number, (action, _) in enumerate(CALLS.values()):
        answer = workers.call(action, problem, f"{source}\n# {number}", settings)
        verdict = answer.verdict
        assert verdict
        times = (
            f"{verdict.ref_time_us or 0:,.0f} and {verdict.kernel_time_us or 0:,.0f} µs as {verdict.timed_as}"
        )
        print(f"{problem.name} {action}: {verdict.status}, {times}, {describe(answer)}", flush=True)
        if not answer.ok:
            return []
        answers.append(answer)
    return answers


def public_kernels(workers: LocalWorkers, checkout: Path, count: int) -> list[list[Evaluation]]:
    samples = list(recorded_as_correct(checkout.resolve()))[: int(_SPARE * count)]
    workers.builder.warm("cuda", workers.station("cuda").info().arch).join()
    with ThreadPoolExecutor(workers.builder.slots) as pool:
        list(pool.map(lambda sample: prepare(workers, sample), samples))
    judged = (judge(workers, problem_of(each), each.submission.read_text(), SETTINGS) for each in samples)
    return list(itertools.islice(filter(None, judged), count))


def quick_kernels(workers: LocalWorkers) -> list[list[Evaluation]]:
    settings = EvalSettings(backend="triton", compile_baseline=False)
    judged = [judge(workers, Problem(name=name, source=text), text, settings) for name, text in QUICK.items()]
    return judged if all(judged) else sys.exit("A kernel that is right was not judged correct: see above.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path, nargs="?")
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--slow", action="store_true", help="also judge a kernel that takes 2 s")
    args, held = parser.parse_args(), True
    with fresh_cache(reuse_headers=True), LocalWorkers() as workers:
        judged = (
            public_kernels(workers, args.checkout, args.count) if args.checkout else quick_kernels(workers)
        )
        if args.slow:
            slow = workers.call("submit", Problem(name="slow", source=SLOW_PROBLEM), SLOW_KERNEL, SETTINGS)
            print(f"A kernel of 2 s: {slow.verdict and slow.verdict.status}, {describe(slow)}", flush=True)
    for (title, (_, target_s)), column in zip(CALLS.items(), zip(*judged, strict=True), strict=True):
        steps: Counter[str] = Counter()
        for answer in column:
            steps.update(answer.steps_s)
        means = ", ".join(f"{name} {seconds / len(column):.2f}" for name, seconds in steps.items())
        median_s = statistics.median(answer.gpu_s for answer in column)
        print(f"{title}: median {median_s:.2f} s of {len(column)}; means: {means}")
        held &= bool(args.checkout) or median_s <= target_s
    return 0 if held else 1


if __name__ == "__main__":
    sys.exit(main())
