"""How long `profile_kernel` takes, and how its time compares with the verdict's.

python benchmarks/profile_speed.py PROBLEM.py SUBMISSION.py [--backend B]
"""

import argparse
import time
from pathlib import Path

from kernelsweep.evaluator.local import LocalWorkers, local_settings
from kernelsweep.problems.discovery import read_problem, read_source


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", type=Path)
    parser.add_argument("submission", type=Path)
    parser.add_argument("--backend")
    args = parser.parse_args()
    settings = local_settings(args.backend, compile_baseline=False)
    problem, source = read_problem(args.problem, settings.device_type), read_source(args.submission)
    with LocalWorkers() as workers:
        verdict = workers.call("submit", problem, source, settings).verdict
        if not verdict or verdict.status != "correct":
            raise SystemExit(f"the submission must be correct: {verdict}")
        print(f"{verdict.device}: the verdict's time is {verdict.kernel_time_us:.1f} µs")
        for label in ("first", "warm", "warm"):
            started = time.perf_counter()
            answer = workers.call("profile", problem, source, settings)
            took = time.perf_counter() - started
            if not answer.profile:
                raise SystemExit(f"no profile: {answer.report or answer.verdict}")
            print(f"{label} profile: {took:.1f} s ({answer.profile.source}), {answer.profile.time_us:.1f} µs")
        print(answer.report)


if __name__ == "__main__":
    main()
