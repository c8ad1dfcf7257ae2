"""Plays a recorded episode's kernels back from a loopback endpoint, through Ray and litellm, on a GPU.

    python -m benchmarks.moe_episode FOLDER

FOLDER holds problem.py and attempt_1.py, attempt_2.py and so on. Each attempt is compiled and then
checked, and the last is submitted. The build cache starts empty, so that builds can be
counted; the first turn therefore waits for the headers. The exit code is 1 if an expectation fails.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

from kernelsweep.agents.events import ToolResult
from kernelsweep.sweep.store.directory import RunDirectory
from tests.agents.provider import Provider, call, playback
from tests.sweep.harness import kernelsweep, rows, served_by, write_config

SHOWN = ("status", "error", "flags", "kernel_time_us", "ref_time_us", "speedup", "kernel_launches")
EFFORT = ("ref_launches", "fusion_ratio", "turns", "wall_s", "build_s", "gpu_s", "queue_s", "device")


def play(example, folder):
    attempts = [path.read_text() for path in sorted(example.glob("attempt_*.py"))]
    replies = [
        each
        for code in attempts
        for each in (call("compile_kernel", kernel_code=code), call("run_correctness"))
    ]
    with Provider(playback([*replies, call("submit_kernel")])) as provider:
        config = write_config(
            folder,
            models={"playback": served_by(provider, "playback")},
            problems={"paths": [str(example / "problem.py")]},
            variants={"cuda": {"backend": "cuda", "max_turns": len(replies) + 1, "compile_baseline": False}},
            run_dir="run",
        )
        print(
            kernelsweep("run", "--config", config, env={"KERNELSWEEP_CACHE_DIR": str(folder / "cache")}),
            file=sys.stderr,
        )
    (row,) = rows(folder / "run")
    events = RunDirectory(folder / "run").journals.read(row["episode_id"])
    return row, [event for event in events if isinstance(event, ToolResult)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("example", type=Path, metavar="FOLDER")
    with tempfile.TemporaryDirectory() as folder:
        row, results = play(parser.parse_args().example.absolute(), Path(folder))
    builds = Counter()
    for result in results:
        builds[result.kernel_code] += result.evaluation.compiled if result.evaluation else 0
        print(f"turn {result.turn} {result.name}: {result.output[:400]}", file=sys.stderr)
    expectations = {
        "ends correct": row["status"] == "correct",
        "attempt 1 passes as written": len(results) > 1 and results[1].ok,
        "takes tens of microseconds": 10 <= (row["kernel_time_us"] or 0) < 100,
        "shows 2 launches": row["kernel_launches"] == 2,
        "no source is built twice": max(builds.values(), default=0) == 1,
    }
    figures = {name: row[name] for name in (*SHOWN, *EFFORT)} | {
        "builds_of_each_source": list(builds.values())
    }
    print(json.dumps({**figures, "expectations": expectations}, indent=1))
    return int(not all(expectations.values()))


if __name__ == "__main__":
    sys.exit(main())
