"""What the sweep itself costs: five-turn episodes with an instant model and no evaluation.

    taskset -c 0,1 python -m benchmarks.scale [--episodes 5000] [--at-once 500]

Requests go through litellm and HTTP to a provider in this process. CPU and memory are those of the driver
and all its descendants (Ray, the actors, the judge), start-up included; memory is the peak of their summed
proportional set size. The provider shares the cores, and is not counted.
"""

import argparse
import contextlib
import itertools
import json
import tempfile
import time
from pathlib import Path

import psutil

from tests.agents.provider import Provider, call, playback
from tests.sweep.harness import Command, kernelsweep, rows, served_by, write_config, write_problems

TURNS = 5


def watch(driver):
    """Peak memory in bytes, and CPU seconds by the name of the process."""
    peak, cpu_s = 0, {}
    while driver.running:
        memory = 0
        with contextlib.suppress(psutil.Error):
            for process in (psutil.Process(driver.process.pid), *driver.descendants()):
                with contextlib.suppress(psutil.Error):
                    memory += process.memory_full_info().pss
                    cpu_s[process.pid] = (process.name(), sum(process.cpu_times()[:2]))
        peak = max(peak, memory)
        time.sleep(1)
    return peak, cpu_s


def measure(folder, episodes, at_once):
    folder.mkdir()
    with Provider(playback([call("get_gpu_specs")]), keep_requests=False) as provider:
        config = write_config(
            folder,
            models={"instant": served_by(provider, "instant", max_concurrency=at_once)},
            problems={"paths": [str(write_problems(folder))]},
            variants={"v": {"backend": "cpp", "max_turns": TURNS, "stock_build": True}},
            samples=episodes,
            cluster={"concurrency": at_once},
            run_dir="run",
        )
        began = time.monotonic()
        with Command("run", "--config", config) as driver:
            peak, cpu_s = watch(driver)
            driver.finish()
        wall_s = time.monotonic() - began
    table = rows(folder / "run")
    assert len(table) == episodes and provider.count == sum(row["turns"] for row in table) == episodes * TURNS
    return {
        "episodes": episodes,
        "most_at_once": most_at_once(table),
        "wall_s": round(wall_s, 1),
        "cpu_ms_a_turn": round(1000 * sum(seconds for _, seconds in cpu_s.values()) / provider.count, 1),
        "busiest_cpu_s": [[name, round(s)] for name, s in sorted(cpu_s.values(), key=lambda x: -x[1])[:4]],
        "peak_memory_gb": round(peak / 1e9, 2),
        "resume_s": timed("resume", folder / "run"),
        "status_s": timed("status", folder / "run"),
    }


def most_at_once(table):
    changes = [
        (row["started_at"].timestamp() + s * row["wall_s"], 1 - 2 * s) for row in table for s in (0, 1)
    ]
    return max(itertools.accumulate(change for _, change in sorted(changes)))


def timed(*words):
    began = time.monotonic()
    kernelsweep(*words)
    return round(time.monotonic() - began, 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--episodes", type=int, default=5000)
    parser.add_argument("--at-once", type=int, default=500)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tenth = measure(Path(folder, "tenth"), args.episodes // 10, args.at_once)
        whole = measure(Path(folder, "whole"), args.episodes, args.at_once)
    ratio = round(whole["wall_s"] / tenth["wall_s"], 1)
    print(json.dumps({"tenth": tenth, "whole": whole, "time_ratio": ratio}, indent=1))


if __name__ == "__main__":
    main()
