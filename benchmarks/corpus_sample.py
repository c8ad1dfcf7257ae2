"""The held-out submissions of technoabsurdist/KernelBench, and their stock builds.

    python -m benchmarks.corpus_sample CHECKOUT WORK_DIR [--count 64] [--jobs 1]

A stock build takes minutes, so each is kept in WORK_DIR and never repeated.
"""

import argparse
import json
import random
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelsweep.evaluator.build.toolchain import default_arch_list, find_toolchain

SEED = 2026
# The first this many of the shuffled corpus were never looked at while the fast path was tuned.
HELD_OUT = 99
_TUNED_ON = "gemini_level2_run-75"
_BUILT_FOR_THE_WRONG_GPU = "qwen3_level1_run"


@dataclass(frozen=True)
class Sample:
    name: str
    problem: Path
    submission: Path


def shuffled_corpus(checkout: Path) -> list[Sample]:
    samples = []
    for path in sorted(checkout.glob("runs/*/*_kernel.py")):
        run = path.parent.name
        if run == _BUILT_FOR_THE_WRONG_GPU or "load_inline" not in path.read_text():
            continue
        level, number = re.findall(r"level(\d)", run)[0], re.findall(r"problem_(\d+)", path.name)[0]
        problem = next(checkout.glob(f"KernelBench/level{level}/{number}_*.py"))
        samples.append(Sample(f"{run}-{number}", problem, path))
    if not samples:
        raise SystemExit(f"{checkout} holds no runs/*/*_kernel.py")
    random.Random(SEED).shuffle(samples)
    return [sample for sample in samples if sample.name != _TUNED_ON]


def stored_stock_build(sample: Sample, work: Path) -> dict[str, Any] | None:
    record = work / sample.name / "stock.json"
    return json.loads(record.read_text()) if record.exists() else None


def stock_build(sample: Sample, work: Path, arch: str) -> dict[str, Any]:
    if stored := stored_stock_build(sample, work):
        return stored
    out = work / sample.name
    shutil.rmtree(out, ignore_errors=True)  # a killed stock build leaves its lock behind
    out.mkdir(parents=True)
    env = find_toolchain(with_cuda=True).env | {
        "HOME": str(out),
        "TORCH_CUDA_ARCH_LIST": default_arch_list(arch),
        "MAX_JOBS": "1",
    }
    script = Path(__file__).with_name("stock_build.py")
    with (out / "stock.log").open("w") as log:
        subprocess.run(
            [sys.executable, script, sample.problem, sample.submission, out],
            env=env,
            cwd=out,
            stdout=log,
            stderr=log,
            check=False,
        )
    if (stored := stored_stock_build(sample, work)) is None:
        raise RuntimeError(
            f"the stock build of {sample.name} did not run to its end: see {out / 'stock.log'}"
        )
    return stored


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--count", type=int, default=64)
    parser.add_argument("--arch", default="9.0")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    samples = shuffled_corpus(args.checkout.resolve())[: args.count]
    with ThreadPoolExecutor(args.jobs) as pool:
        builds = pool.map(lambda sample: stock_build(sample, args.work.resolve(), args.arch), samples)
        for sample, build in zip(samples, builds, strict=True):
            print(sample.name, [round(call["cpu_s"]) for call in build["calls"]], "CPU seconds", flush=True)


if __name__ == "__main__":
    main()
