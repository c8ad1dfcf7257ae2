import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.sweep.loopback_cluster import LoopbackCluster


def module(name, *words, env=None):
    command = [sys.executable, "-m", name, *words]
    environment = os.environ | (env or {})
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def test_leases_go_round_a_failing_gpu_and_builds_go_to_a_node_with_none(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with LoopbackCluster(num_gpus=4, labels={"ray.io/accelerator-type": "A"}) as cluster:
        cluster.add_node()
        seen = module("tests.sweep.pretend_gpus", cluster.address, env=cluster.env)
    assert set(seen["gpus"]) == {"1", "2"} and seen["broke"] == []
    assert seen["again"] == seen["gpus"], "a problem goes back to the GPU that has timed its reference"
    other_card, failing = seen["notices"]
    assert "GPU 3" in other_card and "it is a B" in other_card
    assert "GPU 0" in failing and "fallen off the bus" in failing
    assert seen["poison"] == "it has fallen off the bus"
    assert sorted(seen["pinned"]) == [["1"] * 6, ["2"] * 6] and seen["third_waited"]
    assert seen["builder_gpus"] == [0]


@pytest.mark.slow
def test_chaos_changes_no_result():
    report = module("benchmarks.chaos", "--short")
    assert sum(report["kills"].values()) == 6 and len(report["kills"]) >= 5, report
    assert report["failed_requests"] and report["statuses"]["correct"] == 4, report
