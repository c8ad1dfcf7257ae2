"""Judges public, model-written TileLang and CuTe submissions. It needs a GPU and both extras.

    python -m benchmarks.language_samples CHECKOUT RESULTS.jsonl [--count 25] [--jobs 1]

CHECKOUT is hzeng2000/KernelBench, which holds the problems too. Each sample is judged in the precision that
it was written for, with no audit of its problem. Those that RESULTS.jsonl already holds are not repeated.
"""

import argparse
import contextlib
import json
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from kernelsweep.evaluator.local import LocalWorkers
from kernelsweep.evaluator.records.base import BadProblem, HarnessError
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.problems.discovery import read_problem, read_source

SEED = 2026
PRECISIONS = {"tilelang": "fp16", "cute": "fp32"}


def choose(checkout: Path, language: str, count: int) -> list[Path]:
    samples = sorted(checkout.glob(f"runs/level_2_backend_{language}_*/*_kernel.py"))
    if len(samples) < count:
        raise SystemExit(f"{checkout} holds {len(samples)} samples in {language}, not {count}")
    return random.Random(SEED).sample(samples, count)


def name_of(sample: Path) -> str:
    return f"{sample.parent.name}/{sample.name}"


def problem_path(checkout: Path, sample: Path) -> Path:
    number = re.findall(r"problem_(\d+)", sample.name)[0]
    return next(checkout.glob(f"KernelBench/level2/{number}_*.py"))


def judge(workers: LocalWorkers, checkout: Path, language: str, sample: Path) -> dict[str, Any]:
    problem = read_problem(problem_path(checkout, sample), "cuda")
    settings = EvalSettings(
        backend=language,
        precision=PRECISIONS[language],
        compile_baseline=False,
        timing_budget_s=0.2,
        seed=SEED,
    )
    started = time.perf_counter()
    try:
        verdict = workers.call("submit", problem, read_source(sample), settings).verdict
        assert verdict
        found = verdict.model_dump(exclude_none=True)
    except BadProblem as error:
        found = {"status": "bad_problem", "error": str(error)}
    except HarnessError as error:
        found = {"status": "error", "error": str(error)}
    return {"sample": name_of(sample), "backend": language, "wall_s": time.perf_counter() - started, **found}


def read_results(path: Path) -> dict[str, dict[str, Any]]:
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return {row["sample"]: row for row in map(json.loads, lines)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--count", type=int, default=25, help="for each language")
    parser.add_argument("--jobs", type=int, default=1, help="judges that share the card, which spoils times")
    options = parser.parse_args()
    known = read_results(options.results)
    waiting: SimpleQueue[tuple[str, Path]] = SimpleQueue()
    for language in PRECISIONS:
        for sample in choose(options.checkout, language, options.count):
            if name_of(sample) not in known:
                waiting.put((language, sample))

    def work() -> None:
        with LocalWorkers() as workers, contextlib.suppress(Empty):
            while True:
                row = judge(workers, options.checkout, *waiting.get_nowait())
                with options.results.open("a", encoding="utf-8") as results:
                    results.write(json.dumps(row) + "\n")
                print(f"{row['sample']}  {row['wall_s']:.0f} s  {row['status']}  {row.get('cause', '')}")

    with ThreadPoolExecutor(options.jobs) as pool:
        for job in [pool.submit(work) for _ in range(options.jobs)]:
            job.result()
    rows = read_results(options.results).values()
    for language in PRECISIONS:
        print(language, dict(Counter(row["status"] for row in rows if row["backend"] == language)))


if __name__ == "__main__":
    main()
