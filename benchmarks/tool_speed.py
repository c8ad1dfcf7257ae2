"""Our tools' speed against KernelBench's `eval_kernel_against_ref`, side by side.

    python -m benchmarks.tool_speed --kernelbench CHECKOUT --moe FOLDER [--rows first edit ...]
    python -m benchmarks.tool_speed --rows cpp

FOLDER holds problem.py and attempt_1.py to attempt_5.py. Both sides start with empty caches and run five
correctness trials, and neither times `torch.compile`. Start-up is left out on both: the peer's imports and
CUDA context, and our precompiled headers and one evaluation of another problem.

Each of the peer's evaluations is a process of its own, and uses two cores at most. To save GPU time, one
runs for every three cores, and our builds start when two are left. `--peer-jobs 1` runs everything in turn,
and `--peer-jobs 0` only ours.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.fresh_cache import fresh_cache
from benchmarks.tool_kernels import CPP_RELU, SMALL_RELU_PROBLEM, TRITON_RELU
from kernelsweep.evaluator.build.cache import Cache
from kernelsweep.evaluator.build.toolchain import find_toolchain
from kernelsweep.evaluator.local import LocalWorkers
from kernelsweep.evaluator.records.build import Build, BuildOrder
from kernelsweep.evaluator.records.job import Action
from kernelsweep.evaluator.records.settings import BACKENDS, EvalSettings
from kernelsweep.problems.record import Problem

TITLES = {
    "first": ("First build and check of attempt 1", 20),
    "edit": ("The same after an edit to the kernel body", 60),
    "episode": ("Compile and check all five attempts", 12),
    "triton": ("Check and time a Triton ReLU, level 1 problem 19", 35),
    "cpp": ("A new cpp kernel, against stock load_inline", 4),
    "modes": ("Lease mode against pinned mode", 8),
}
SMALL_RELU = Problem(name="small_relu", source=SMALL_RELU_PROBLEM)
_BODY, _EDITED_BODY = "if (row >= num_rows) return;", "if (row >= num_rows || hidden_dim <= 0) return;"


@dataclass(frozen=True)
class Work:
    problem: Problem
    backend: str
    sources: list[str]
    actions: tuple[Action, ...]


def settings_for(backend: str) -> EvalSettings:
    return EvalSettings(backend=backend, compile_baseline=False)


def plan(args: argparse.Namespace) -> dict[str, Work]:
    work = {}
    if {"first", "edit", "episode"} & set(args.rows):
        moe = Problem(name="moe_combine", source=(args.moe / "problem.py").read_text())
        attempts = [(args.moe / f"attempt_{number}.py").read_text() for number in range(1, 6)]
        if _BODY not in attempts[0]:
            raise SystemExit(f"attempt_1.py has no line `{_BODY}` to edit")
        work["first"] = Work(moe, "cuda", attempts[:1], ("check",))
        work["edit"] = Work(moe, "cuda", [attempts[0].replace(_BODY, _EDITED_BODY)], ("check",))
        work["episode"] = Work(moe, "cuda", attempts, ("compile", "check"))
    if "triton" in args.rows:
        source = (args.kernelbench / "KernelBench/level1/19_ReLU.py").read_text()
        work["triton"] = Work(Problem(name="19_ReLU", source=source), "triton", [TRITON_RELU], ("submit",))
    work["cpp"] = Work(SMALL_RELU, "cpp", [CPP_RELU], ("compile",))
    wanted = {*args.rows, *["first"] * ("edit" in args.rows)}
    return {row: one for row, one in work.items() if row in wanted}


class Peer:
    def __init__(self, checkout: Path | None, folder: Path, jobs: int, arch: str | None) -> None:
        self.runs: dict[str, Future[dict[str, Any]]] = {}
        self._checkout, self._folder, self._arch = checkout, folder, arch
        self._pool = ThreadPoolExecutor(jobs)

    def start(self, work: dict[str, Work]) -> None:
        # The edit goes last: it builds in the first attempt's folder, so that ninja can reuse the bindings.
        for row in sorted(work, key=["first", "triton", "episode", "cpp", "edit"].index):
            after = self.runs[work["first"].sources[0]] if row == "edit" else None
            for source in work[row].sources:
                if source not in self.runs:
                    self.runs[source] = self._pool.submit(self._run, work[row], source, after)

    def _run(self, work: Work, source: str, after: Future[Any] | None) -> dict[str, Any]:
        wait([after] if after else [])
        env = os.environ | find_toolchain(work.backend == "cuda").env
        env |= {"TORCH_EXTENSIONS_DIR": str(self._folder), "TRITON_CACHE_DIR": str(self._folder / "triton")}
        env |= {"TORCH_CUDA_ARCH_LIST": f"{self._arch}+PTX"} if self._arch else {}
        task = {"checkout": str(self._checkout), "problem": work.problem.source, "source": source}
        task |= {"backend": work.backend, "timed": "submit" in work.actions}
        argv = [sys.executable, "-m", "benchmarks.peer_eval"]
        done = subprocess.run(argv, input=json.dumps(task), capture_output=True, text=True, env=env)
        if done.returncode:
            raise RuntimeError(f"the peer failed:\n{done.stdout[-2000:]}\n{done.stderr[-3000:]}")
        result = json.loads(done.stdout.splitlines()[-1])
        print(f"  peer, {work.problem.name}: {result['seconds']:.1f} s, {result['outcome']}", flush=True)
        return result


class Workers(LocalWorkers):
    """Keeps the time of each step of its builds."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: Counter[str] = Counter()

    async def build(self, order: BuildOrder) -> Build:
        build = await super().build(order)
        self.steps.update(build.steps_s)
        return build

    def measure(self, work: Work) -> tuple[float, str]:
        evaluator = self.evaluator(work.problem, settings_for(work.backend))
        self.steps.clear()
        start = time.perf_counter()
        answers = [
            asyncio.run(evaluator.call(action, source)) for source in work.sources for action in work.actions
        ]
        seconds = time.perf_counter() - start
        outcomes = [answer.verdict.status for answer in answers if answer.verdict] or ["built"]
        paths = sorted({answer.build_path for answer in answers if answer.build_path})
        steps = ", ".join(f"{step} {spent:.2f}" for step, spent in self.steps.items())
        build_s, device_s = sum(answer.build_s for answer in answers), sum(answer.gpu_s for answer in answers)
        return (
            seconds,
            f"{', '.join(outcomes + paths)}; build {build_s:.2f} s ({steps}), device {device_s:.2f} s",
        )


def measure_ours(work: dict[str, Work], workers: Workers) -> dict[str, float]:
    warm, seconds = set(Cache().path("").glob("*")), {}
    for row, one in work.items():
        for entry in set(Cache().path("").glob("*")) - warm if row != "edit" else ():
            entry.unlink()
        seconds[row], details = workers.measure(one)
        print(f"  ours, {row}: {seconds[row]:.2f} s; {details}", flush=True)
    return seconds


def compare(args: argparse.Namespace, work: dict[str, Work], workers: Workers, folder: Path) -> None:
    compiled = {row: one for row, one in work.items() if one.backend != "triton"}
    device = workers.station("cpu" if set(work) == {"cpp"} else "cuda").info()
    print(f"{device.name}, {len(os.sched_getaffinity(0))} cores, torch {device.torch_version}", flush=True)
    if device.arch:
        workers.call("submit", SMALL_RELU, TRITON_RELU.replace("2048", "256"), settings_for("triton"))
    # Before the peer opens the card: on a shared one we would skip the energy reading, and finish early.
    ours = measure_ours({row: work[row] for row in work.keys() - compiled.keys()}, workers)
    peer = Peer(args.kernelbench, folder, args.peer_jobs or 1, device.arch)
    peer.start(work if args.peer_jobs else {})
    wait(peer.runs.values() if args.peer_jobs == 1 else [])
    start = time.perf_counter()
    for backend in {one.backend for one in compiled.values()}:
        workers.builder.warm(backend, device.arch if BACKENDS[backend].device_type == "cuda" else None).join()
    print(f"One-time cost of the headers: {time.perf_counter() - start:.1f} s", flush=True)
    wait([peer.runs[TRITON_RELU]] if TRITON_RELU in peer.runs else [])  # the only one that keeps the GPU busy
    while sum(not run.done() for run in peer.runs.values()) > 2:
        time.sleep(0.5)
    ours |= measure_ours(compiled, workers)
    for row in sorted(work, key=lambda row: row == "edit") if args.peer_jobs else ():
        theirs = sum(peer.runs[source].result()["seconds"] for source in work[row].sources)
        print_row(row, f"{theirs:.1f} s", f"{ours[row]:.2f} s", theirs / ours[row])


def print_row(row: str, theirs: str, ours: str, ratio: float) -> None:
    title, target = TITLES[row]
    print(f"| {title} | {theirs} | {ours} | {ratio:.1f}x | target {target}x |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kernelbench", type=Path, help="a checkout of ScalingIntelligence/KernelBench")
    parser.add_argument("--moe", type=Path, help="the folder of the MoE problem and its five attempts")
    parser.add_argument("--rows", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--peer-jobs", type=int, default=max(1, len(os.sched_getaffinity(0)) // 3))
    parser.add_argument("--reuse-headers", action="store_true", help="take them from your own cache")
    args = parser.parse_args()
    if set(args.rows) - {"cpp", "modes"} and not args.kernelbench:
        parser.error("these rows need --kernelbench")
    if {"first", "edit", "episode"} & set(args.rows) and not args.moe:
        parser.error("these rows need --moe")
    with fresh_cache(args.reuse_headers), tempfile.TemporaryDirectory() as folder:
        if work := plan(args):
            with Workers() as workers:
                compare(args, work, workers, Path(folder))
        if "modes" in args.rows:
            from benchmarks import gpu_modes  # it needs Ray and litellm, which the other rows do not

            rates = gpu_modes.compare()
            pinned, lease = (f"{rates[mode]['episodes_an_hour']:.0f} an hour" for mode in ("pinned", "lease"))
            print_row("modes", pinned, lease, rates["ratio"])


if __name__ == "__main__":
    main()
