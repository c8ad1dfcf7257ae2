"""The embedded default and a litellm model, run once, in a network namespace of their own."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.sweep.harness import kernelsweep, rows
from tests.sweep.sealed_network import CONTROL


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("demo") / "run"
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rn", "true"]).returncode:
        return run_dir, {"demo": kernelsweep("run", f"run_dir={run_dir}", env={"CUDA_VISIBLE_DEVICES": ""})}
    command = ["unshare", "-rn", sys.executable, "-m", "tests.sweep.sealed_network", run_dir]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return run_dir, json.loads(done.stdout)


def test_the_embedded_default_builds_checks_and_times_real_kernels(demo):
    run_dir, report = demo
    episodes = [row for row in rows(run_dir) if row["model"] != "real"]
    assert len(episodes) == 9
    for row in episodes:
        if row["model"] == "cheating":
            assert row["status"] in ("rejected", "incorrect") and row["speedup"] is None, row
        else:
            assert row["status"] == "correct" and row["kernel_time_us"] > 0 < row["speedup"], row
    assert rows(run_dir, "turns") and rows(run_dir, "evaluations")
    assert "careful (scripted): 3 correct" in kernelsweep("status", run_dir)
    assert "careful (scripted)  1_swiglu" in report["demo"] and "\x1b" not in report["demo"]
    assert "kernelsweep run 'models=" in report["demo"].splitlines()[-1]


def test_a_local_run_contacts_nothing_but_its_model_endpoint(demo):
    _, report = demo
    if "sweep" not in report:
        pytest.skip("needs unprivileged user and network namespaces")
    assert report["control"] == [CONTROL]
    assert (report["sweep"], report["ipv6"]) == ([], 0)
    assert report["asked"] == 30


def contents(run_dir):
    """Rows are in no promised order: those of an extended sweep come last until a rebuild."""
    return {table: sorted(map(repr, rows(run_dir, table))) for table in ("episodes", "turns", "evaluations")}


def test_damaged_and_missing_tables_are_rebuilt(demo, tmp_path):
    moved = Path(shutil.copytree(demo[0], tmp_path / "moved à"))
    before = contents(moved)
    next((moved / "episodes.parquet").glob("*.parquet")).write_bytes(b"PAR1 torn")
    shutil.rmtree(moved / "turns.parquet")
    (moved / "state.json").write_text("{")
    assert "0 of" in kernelsweep("resume", moved)
    assert contents(moved) == before


def test_doctor_checks_the_machine_and_says_how_to_fix_it():
    output = kernelsweep("doctor", "--json", "models.m={id:openai/m,api_key_env:NO_SUCH_KEY}", expected=1)
    found = {finding["check"]: finding for finding in json.loads(output)}
    assert found["cpp backend"]["level"] == "ok" and "containment" in found and "disk for cache" in found
    assert "torch" in (found.get("CPU") or found["GPU"])["detail"]
    assert found["model m"]["level"] == "problem" and "NO_SUCH_KEY" in found["model m"]["detail"]
