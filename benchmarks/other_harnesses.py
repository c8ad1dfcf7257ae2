"""A whole evaluation, against SOL-ExecBench's and flashinfer-bench's own harnesses. It needs the card alone.

    python -m benchmarks.other_harnesses PROBLEMS [--sol CHECKOUT] [--flashinfer-bench CHECKOUT] [--only 210]

PROBLEMS is `problems/` of bras6379/sol-execbench-solver. Ten of flashinfer-bench's problems there, which both
harnesses can run, get a plain kernel of ours at every workload. The peers' dependencies must be installed.

Every side starts with empty caches, builds, checks, and times both the kernel and the reference; none times
`torch.compile`. Ours is a final verdict with its audit, on a judge that is already running and has torch's
headers. A peer's time starts once its package is imported, and includes the workers that it then starts.

It passes if we are ahead of each peer on every problem, 5 times as fast in the median, and if at every
workload our time for the kernel is within 5% + 0.3 µs of the peer's.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.fresh_cache import fresh_cache
from benchmarks.harness_kernels import kernel_for
from kernelsweep.evaluator.build.toolchain import find_toolchain
from kernelsweep.evaluator.evaluator import AsyncEvaluator
from kernelsweep.evaluator.local import LocalWorkers
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.problems.discovery import read_problem
from kernelsweep.problems.solutions import as_module

PROBLEMS = (210, 211, 212, 213, 230, 231, 232, 233, 234, 235)
TARGET = 5
_CLOSE_SHARE, _CLOSE_US = 0.05, 0.3

# Each prints a JSON trace for each workload, and then its seconds.
_SOL = """
import contextlib, sys, time
from sol_execbench.cli import cli
started = time.perf_counter()
with contextlib.suppress(SystemExit):
    cli([sys.argv[1], "--solution", f"{sys.argv[1]}/solution.json", "--json", "--compile-timeout", "600"])
print(time.perf_counter() - started)
"""
_FLASHINFER = """
import sys, time
from flashinfer_bench import Benchmark, TraceSet
if __name__ == "__main__":
    started = time.perf_counter()
    benchmark = Benchmark(TraceSet.from_path(sys.argv[1]))
    done = benchmark.run_all(dump_traces=False)
    seconds = time.perf_counter() - started
    benchmark.close()
    for traces in done.traces.values():
        print(*(trace.model_dump_json() for trace in traces), sep="\\n")
    print(seconds)
"""


class Result(NamedTuple):
    seconds: float
    times_us: list[float]  # the kernel's, at each workload


class Comparison(NamedTuple):
    ratio: float  # the peer's wall time over ours
    close: list[bool]  # for each workload, whether the kernel's two times agree


def solution(definition: dict, language: str, /, **spec: object) -> str:
    file = "kernel.py" if language == "triton" else "kernel.cu"
    spec |= {"entry_point": f"{file}::run", "target_hardware": ["LOCAL"], "destination_passing_style": False}
    spec |= {"binding": "torch"} if language == "cuda" else {}
    sources = [{"path": file, "content": kernel_for(definition, language)}]
    label = {"name": "plain", "author": "kernelsweep", "definition": definition["name"]}
    return json.dumps({**label, "spec": spec, "sources": sources})


def files_for_sol(definition: dict, workloads: list[dict], language: str) -> dict[str, str]:
    return {
        "definition.json": json.dumps(definition),
        "workload.jsonl": "\n".join(map(json.dumps, workloads)),
        "solution.json": solution(definition, language, languages=[language.replace("cuda", "cuda_cpp")]),
    }


def files_for_flashinfer(definition: dict, workloads: list[dict], language: str) -> dict[str, str]:
    kind = "gemm" if "gemm" in definition["name"] else "rmsnorm"
    traces = ({"definition": definition["name"], "workload": each} for each in workloads)
    return {
        "definitions/one.json": json.dumps(definition | {"op_type": kind}),
        "workloads/one.jsonl": "\n".join(map(json.dumps, traces)),
        "solutions/one.json": solution(definition, language, language=language),
    }


def run_peer(script: str, source: Path, files: dict[str, str]) -> Result | None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for path, text in (files | {"peer.py": script}).items():
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_text(text)
        caches = dict.fromkeys(
            ("TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "FIB_CACHE_PATH"), f"{name}/cache"
        )
        env = os.environ | find_toolchain(with_cuda=True).env | caches
        env["PYTHONPATH"] = f"{source}:{os.environ.get('PYTHONPATH', '')}"
        done = subprocess.run(
            [sys.executable, folder / "peer.py", name], env=env, capture_output=True, text=True
        )
    lines = done.stdout.splitlines()
    traces = [json.loads(line)["evaluation"] for line in lines if line.startswith("{")]
    if done.returncode or not traces or any(each["status"] != "PASSED" for each in traces):
        print(
            f"  {source} did not pass the kernel:\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}", flush=True
        )
        return None
    return Result(float(lines[-1]), [1000 * each["performance"]["latency_ms"] for each in traces])


def run_ours(workers: LocalWorkers, place: Path, source: str, language: str) -> Result | None:
    settings, started = EvalSettings(backend=language, compile_baseline=False), time.perf_counter()
    answer = asyncio.run(
        AsyncEvaluator(workers).call("submit", read_problem(place, "cuda"), source, settings)
    )
    seconds, verdict = time.perf_counter() - started, answer.verdict
    assert verdict
    if not (answer.ok and verdict.speedup):
        print(f"{place} ended as {verdict.status}: {verdict.error or verdict.untimed_reason}", flush=True)
        return None
    return Result(seconds, [each.kernel_time_us for each in verdict.workloads])


def compare(peer: str, ours: Result, theirs: Result, workloads: list[dict]) -> Comparison:
    ratio, close = theirs.seconds / ours.seconds, []
    print(f"  {peer} {theirs.seconds:.1f} s, {ratio:.1f} times ours. The kernel's µs, ours and theirs:")
    for workload, our_us, their_us in zip(workloads, ours.times_us, theirs.times_us, strict=True):
        close.append(abs(our_us - their_us) <= _CLOSE_SHARE * their_us + _CLOSE_US)
        axes = " ".join(f"{axis}={size}" for axis, size in workload["axes"].items())
        times = f"{our_us:7.2f} {their_us:7.2f} {our_us / their_us - 1:+5.0%}"
        print(f"    {axes:18} {times} {'within' if close[-1] else 'APART'}", flush=True)
    return Comparison(ratio, close)


def summarise(peer: str, found: list[Comparison], problems: int) -> bool:
    """Returns whether the targets hold."""
    ahead, close = sum(each.ratio > 1 for each in found), [one for each in found for one in each.close]
    median = statistics.median([each.ratio for each in found] or [0])
    print(f"{peer}: both sides passed {len(found)} of {problems} problems, and we are ahead on {ahead}")
    print(f"  median ratio of wall times: {median:.1f}, target {TARGET}")
    print(f"  kernel times within {_CLOSE_SHARE:.0%} + {_CLOSE_US} µs: {sum(close)} of {len(close)}")
    return ahead == problems and median >= TARGET and all(close)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("problems", type=Path)
    parser.add_argument("--sol", type=Path, help="a checkout of NVIDIA/SOL-ExecBench")
    parser.add_argument("--flashinfer-bench", type=Path, help="a checkout of flashinfer-ai/flashinfer-bench")
    parser.add_argument("--language", choices=("triton", "cuda"), default="triton")
    parser.add_argument("--only", type=int, nargs="+", choices=PROBLEMS, default=PROBLEMS)
    args = parser.parse_args()
    peers = {"SOL-ExecBench": (_SOL, args.sol.absolute() / "src", files_for_sol)} if args.sol else {}
    if args.flashinfer_bench:
        peers["flashinfer-bench"] = (_FLASHINFER, args.flashinfer_bench.absolute(), files_for_flashinfer)
    if not peers:
        parser.error("name at least one peer")
    found: dict[str, list[Comparison]] = {name: [] for name in peers}
    with fresh_cache(reuse_headers=True), LocalWorkers() as workers:
        workers.builder.warm(args.language, workers.station("cuda").info().arch).join()
        for place in (args.problems / str(number) for number in args.only):
            definition = json.loads((place / "definition.json").read_text())
            workloads = [json.loads(line) for line in (place / "workload.jsonl").read_text().splitlines()]
            source = as_module(files_for_sol(definition, workloads, args.language)["solution.json"])
            if not (ours := run_ours(workers, place, source, args.language)):
                continue
            print(f"{definition['name']}, {len(workloads)} workloads: ours {ours.seconds:.1f} s", flush=True)
            for name, (script, checkout, files) in peers.items():
                if theirs := run_peer(script, checkout, files(definition, workloads, args.language)):
                    found[name].append(compare(name, ours, theirs, workloads))
    held = [summarise(name, each, len(args.only)) for name, each in found.items()]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
