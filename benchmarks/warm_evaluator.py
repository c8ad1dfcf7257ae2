"""A warm Evaluator against one-shot `kernelsweep.evaluate`, on a small cpp kernel that is already built."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kernelsweep
from kernelsweep.evaluator.backends.backend import BACKENDS
from kernelsweep.evaluator.records.settings import EvalSettings

_ONE_SHOT = """
import sys, time, kernelsweep
for _ in range(4):
    began = time.perf_counter()
    assert kernelsweep.evaluate(*sys.argv[1:], backend="cpp", compile_baseline=False).status == "correct"
    print(time.perf_counter() - began)
"""


def one_shot_s(files: list[Path]) -> float:
    times = subprocess.check_output([sys.executable, "-P", "-c", _ONE_SHOT, *files], text=True)
    return statistics.median(map(float, times.split()[1:]))  # the first call builds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--callers", type=int, default=200)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, "problem.py"), Path(folder, "submission.py")]
        for file, source in zip(files, BACKENDS["cpp"].known_good(EvalSettings(backend="cpp")), strict=True):
            file.write_text(source)
        figures = {"evaluate_s": one_shot_s(files)}
        with kernelsweep.Evaluator(backend="cpp", compile_baseline=False) as judge:

            def check_s(_: object = None) -> float:
                began = time.perf_counter()
                assert judge.check(*files).status == "correct"
                return time.perf_counter() - began

            figures["warm_check_s"] = statistics.median([check_s() for _ in range(21)][1:])
            with ThreadPoolExecutor(args.callers) as pool:
                waits = list(pool.map(check_s, range(args.callers)))
    ratio = figures["evaluate_s"] / figures["warm_check_s"]
    print(
        json.dumps(figures | {"ratio": ratio, "callers_answered": len(waits), "longest_wait_s": max(waits)})
    )


if __name__ == "__main__":
    main()
