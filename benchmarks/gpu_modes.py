"""Episodes an hour on one GPU, in lease mode against pinned mode.

    python -m benchmarks.gpu_modes [--backend cuda] [--lease 32] [--pinned 3]

A played-back model takes 7 s a turn: it checks a kernel, compiles and checks a second, and submits that.
No two kernels are the same, so each is really built. Headers are precompiled first. A rate runs from the
first episode's start to the last one's end, which leaves out Ray's start and the audit.
"""

import argparse
import contextlib
import json
import tempfile
import time
import uuid
from pathlib import Path

from kernelsweep.agents.scripted import kernel
from kernelsweep.evaluator.build.builder import Builder
from kernelsweep.evaluator.records.settings import BACKENDS
from kernelsweep.evaluator.station.station import Station
from tests.agents.provider import Provider, call
from tests.sweep.harness import kernelsweep, rows, served_by, write_config

TURN_S = 7.0
TURNS = [
    ("run_correctness", "plain"),
    ("compile_kernel", "tuned"),
    ("run_correctness", None),
    ("submit_kernel", None),
]


def model(backend, turn_s):
    def script(request):
        time.sleep(turn_s)
        tool, style = TURNS[request.turn - 1]
        if style is None:
            return call(tool)
        renamed = kernel("swiglu", backend, "fp32", style).replace("swiglu", f"swiglu_{uuid.uuid4().hex[:8]}")
        return call(tool, kernel_code=renamed)

    return script


def rate(mode, episodes, backend="cuda", turn_s=TURN_S):
    with tempfile.TemporaryDirectory() as folder, Provider(model(backend, turn_s)) as provider:
        config = write_config(
            folder,
            models={"playback": served_by(provider, "playback", max_concurrency=episodes)},
            problems={"suite": "demo", "ids": [1]},
            variants={"v": {"backend": backend, "compile_baseline": False}},
            samples=episodes,
            cluster={"gpu_mode": mode, "max_devices": 1, "concurrency": episodes},
            run_dir="run",
        )
        kernelsweep("run", "--config", config)
        table = rows(Path(folder, "run"))
    wrong = [(row["status"], row["error"]) for row in table if row["status"] != "correct"]
    assert not wrong, wrong
    starts = [row["started_at"].timestamp() for row in table]
    span_s = max(start + row["wall_s"] for start, row in zip(starts, table, strict=True)) - min(starts)
    totals = {name: round(sum(row[name] for row in table), 1) for name in ("build_s", "gpu_s", "queue_s")}
    return {
        "episodes": episodes,
        "span_s": round(span_s, 1),
        "episodes_an_hour": 3600 * episodes / span_s,
        **totals,
    }


def compare(backend="cuda", lease=32, pinned=3, turn_s=TURN_S):
    with (
        contextlib.closing(Station(BACKENDS[backend].device_type)) as station,
        contextlib.closing(Builder()) as builder,
    ):
        device = station.info()
        builder.warm(backend, device.arch).join()
    rates = {
        mode: rate(mode, count, backend, turn_s) for mode, count in (("pinned", pinned), ("lease", lease))
    }
    ratio = rates["lease"]["episodes_an_hour"] / rates["pinned"]["episodes_an_hour"]
    return {"device": device.name, **rates, "ratio": round(ratio, 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", choices=BACKENDS, default="cuda")
    parser.add_argument("--lease", type=int, default=32, help="episodes in lease mode")
    parser.add_argument("--pinned", type=int, default=3, help="episodes in pinned mode")
    parser.add_argument("--turn-s", type=float, default=TURN_S)
    args = parser.parse_args()
    print(json.dumps(compare(args.backend, args.lease, args.pinned, args.turn_s), indent=1))


if __name__ == "__main__":
    main()
