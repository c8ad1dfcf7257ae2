"""First builds with the CUDA splitter against first builds without it. It needs nvcc and no GPU.

    python -m benchmarks.splitter CHECKOUT [--count 12] [--slots 1]

CHECKOUT is technoabsurdist/KernelBench. The samples are those that it records as correct, shuffled with a
fixed seed. Without the splitter, a .cu file takes the rest of the fast path: nvcc compiles it whole, with few
of torch's headers. Each build starts from a cache that holds only what is made once for a toolchain.

CPU seconds are those of this process and all of the build's, read every 20 ms. On a busy machine they mean
more than the wall time does.
"""

import argparse
import contextlib
import itertools
import statistics
import threading
import time
from pathlib import Path
from typing import NamedTuple, Self
from unittest import mock

import psutil

from benchmarks.card_time import problem_of, recorded_as_correct
from benchmarks.fresh_cache import fresh_cache
from kernelsweep.evaluator.build.builder import Builder
from kernelsweep.evaluator.build.cache import Cache
from kernelsweep.evaluator.build.fast import build as fast_build
from kernelsweep.evaluator.build.pool import SETUP, Fallback
from kernelsweep.evaluator.records.build import Build, BuildOrder
from kernelsweep.evaluator.records.settings import BACKENDS, EvalSettings
from kernelsweep.problems.record import Problem

TARGET = 2
_POLL_S = 0.02


class Cost(NamedTuple):
    build: Build
    cpu_s: float

    def __str__(self) -> str:
        return f"{self.cpu_s:5.1f} CPU s, {self.build.build_s:5.1f} s, {self.build.build_path}"


class CpuMeter:
    """A fork server does not wait for its wardens, so `getrusage` here never shows their time."""

    def __enter__(self) -> Self:
        self.seconds = -time.process_time()
        self._done = threading.Event()
        self._watcher = threading.Thread(target=self._watch)
        self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._watcher.join()
        self.seconds += time.process_time()

    def _watch(self) -> None:
        servers, wardens = psutil.Process().children(), dict[int, float]()
        while not self._done.wait(_POLL_S):
            for warden in (child for server in servers for child in server.children()):
                with contextlib.suppress(psutil.NoSuchProcess):
                    # Each process's own time, and that of the children which it has reaped.
                    used = sum(sum(each.cpu_times()[:4]) for each in (warden, *warden.children(True)))
                    wardens[warden.pid] = max(used, wardens.get(warden.pid, 0))
        self.seconds += sum(wardens.values()) - time.thread_time()


def first_build(builder: Builder, order: BuildOrder, warm: set[Path]) -> Cost:
    """A build that had to precompile a header for its flags is made again."""
    for _ in range(2):
        for entry in filter(Path.is_file, set(Cache().path("").glob("*")) - warm):
            entry.unlink()
        with CpuMeter() as meter:
            build = builder.build(order)
        if SETUP not in build.steps_s:
            return Cost(build, meter.seconds)
    raise SystemExit(f"{order.problem.name} makes a header each time that it is built")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--count", type=int, default=12)
    parser.add_argument("--slots", type=int, default=1, help="compilers at once")
    parser.add_argument("--arch", default="9.0")
    args = parser.parse_args()
    pairs = []
    with fresh_cache(reuse_headers=True), contextlib.closing(Builder(args.slots)) as builder:
        builder.warm("cuda", args.arch).join()
        settings = EvalSettings()
        problem, source = BACKENDS["cuda"].known_good(settings)
        example = Problem(name="example", source=problem)
        builder.build(BuildOrder(problem=example, source=source, settings=settings, arch=args.arch))
        warm = set(Cache().path("").glob("*"))
        for sample in itertools.islice(recorded_as_correct(args.checkout.resolve()), args.count):
            source = sample.submission.read_text()
            order = BuildOrder(problem=problem_of(sample), source=source, settings=settings, arch=args.arch)
            on = first_build(builder, order, warm)
            if on.build.failure or on.build.build_path != "fast" or "device" not in on.build.steps_s:
                print(f"{sample.name:36} is not split", flush=True)
                continue
            with mock.patch.object(fast_build, "SplitUnit", side_effect=Fallback("the splitter is off")):
                off = first_build(builder, order, warm)
            pairs.append((on, off))
            print(f"{sample.name:36} on {on}; off {off}; {off.cpu_s / on.cpu_s:.1f}x", flush=True)
    if not pairs:
        raise SystemExit("no sample was split")
    print(f"{len(pairs)} of {args.count} were split")
    gain = summarise("CPU", [(on.cpu_s, off.cpu_s) for on, off in pairs])
    summarise("wall", [(on.build.build_s, off.build.build_s) for on, off in pairs])
    return 0 if gain >= TARGET else 1


def summarise(clock: str, seconds: list[tuple[float, float]]) -> float:
    on, off = map(statistics.median, zip(*seconds, strict=True))
    gains = [without / split for split, without in seconds]
    gain = statistics.median(gains)
    spread = f"from {min(gains):.1f} to {max(gains):.1f}"
    print(f"{clock} time: medians {on:.1f} s on and {off:.1f} s off; median gain {gain:.1f}x, {spread}")
    return gain


if __name__ == "__main__":
    raise SystemExit(main())
