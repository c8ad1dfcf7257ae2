"""Compares our builds with torch's own on real model-written CUDA submissions. It needs nvcc and no GPU.

    python -m benchmarks.corpus CHECKOUT WORK_DIR

CHECKOUT is technoabsurdist/KernelBench. Both sides run one compiler at a time. The stock side is given
its compilers' CPU time, and ours the wall time of the whole build, so a busy machine counts against us.
"""

import argparse
import contextlib
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.corpus_sample import HELD_OUT, Sample, shuffled_corpus, stock_build, stored_stock_build
from benchmarks.device_code import device_code
from benchmarks.fresh_cache import fresh_cache
from kernelsweep.evaluator.build.builder import Builder
from kernelsweep.evaluator.records.build import Build, BuildOrder
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.problems.record import Problem


@dataclass(frozen=True)
class Comparison:
    name: str
    stock_builds: bool
    stock_s: float
    ours: Build
    kernels: int
    differing: list[str]

    @property
    def agrees(self) -> bool:
        return self.stock_builds == has_built(self.ours) and not self.differing

    def line(self) -> str:
        reasons = [extension.stock_reason for extension in self.ours.extensions if extension.stock_reason]
        outcome = f"{self.kernels} kernels" if self.ours.failure is None else self.ours.failure
        verdict = "same" if self.agrees else f"DIFFERS {self.differing or self.ours.error or 'stock fails'}"
        times = f"{self.stock_s:6.1f} s -> {self.ours.build_s:5.1f} s"
        path = self.ours.build_path or "-"
        return f"{self.name:36} {times}  {path:5}  {outcome:13}  {verdict}  {'; '.join(reasons)}"


def has_built(build: Build) -> bool:
    """A submission may catch the error of its only extension, and go on with a Triton kernel."""
    return build.failure is None and (not build.extensions or any(each.library for each in build.extensions))


def compare(builder: Builder, sample: Sample, stock: dict[str, Any], arch: str) -> Comparison:
    problem = Problem(name=sample.problem.stem, source=sample.problem.read_text())
    source = sample.submission.read_text()
    ours = builder.build(BuildOrder(problem=problem, source=source, settings=EvalSettings(), arch=arch))
    built = [call["library"] for call in stock["calls"] if "library" in call]
    stock_builds = stock["error"] is None and bool(built or not stock["calls"])
    theirs = [device_code(Path(library)) for library in dict.fromkeys(built)]
    mine = [_device_code_of(extension.library) for extension in ours.extensions if extension.library]
    # The stock side does not record a library that compiled and then failed to load.
    differing = ["the number of libraries"] * (stock_builds and len(mine) != len(theirs))
    for left, right in zip(mine, theirs, strict=False):
        differing += [name for name in left.keys() | right.keys() if left.get(name) != right.get(name)]
    stock_s = sum(call["cpu_s"] for call in stock["calls"])
    return Comparison(sample.name, stock_builds, stock_s, ours, sum(map(len, mine)), differing)


def summary(results: list[Comparison]) -> str:
    built = [result for result in results if result.stock_builds and result.ours.extensions]
    failed = [result for result in results if not result.stock_builds and result.ours.extensions]
    lines = [f"{len(results)} submissions, of which {sum(not result.agrees for result in results)} differ"]
    for label, group in (("build", built), ("fail to compile or load", failed)):
        if group:
            fast = sum(result.ours.build_path == "fast" for result in group)
            speedup = statistics.median(result.stock_s / result.ours.build_s for result in group)
            seconds = statistics.median(result.ours.build_s for result in group)
            lines.append(
                f"{len(group)} {label}: {fast} on the fast path ({fast / len(group):.0%}), "
                f"median {seconds:.1f} s, median speedup {speedup:.1f}x"
            )
    lines.append(f"{len(results) - len(built) - len(failed)} reach no compiler")
    return "\n".join([*lines, f"{sum(result.kernels for result in results)} kernels compared"])


def _device_code_of(library: bytes) -> dict[str, list[str]]:
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(library)
        file.flush()
        return device_code(Path(file.name))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("work", type=Path, help="keeps the stock builds, which take a minute or more each")
    parser.add_argument("--count", type=int, default=64, choices=range(1, HELD_OUT + 1), metavar="N")
    parser.add_argument("--arch", default="9.0")
    parser.add_argument("--stored-only", action="store_true", help="skip those with no stock build yet")
    args = parser.parse_args()
    work, results = args.work.resolve(), []
    with fresh_cache(reuse_headers=True), contextlib.closing(Builder(slots=1)) as builder:
        builder.warm("cuda", args.arch).join()
        for sample in shuffled_corpus(args.checkout.resolve())[: args.count]:
            if stored_stock_build(sample, work) or not args.stored_only:
                results.append(compare(builder, sample, stock_build(sample, work, args.arch), args.arch))
                print(results[-1].line(), flush=True)
    print(summary(results))
    return 0 if results and all(result.agrees for result in results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
