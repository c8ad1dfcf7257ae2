"""Feeds the real trackers inside a network namespace, and reports what their local stores hold.

Started by `unshare -rn`, so nothing can leave the machine.
"""

import json
import os
import socket
import struct
import sys
from pathlib import Path

from kernelsweep.agents.events import Finished
from kernelsweep.agents.model_settings import ModelSettings
from kernelsweep.evaluator.records.job import Evaluation
from kernelsweep.evaluator.records.verdict import Verdict
from kernelsweep.problems.record import Problem
from kernelsweep.sweep.config.schema import Config, Variant
from kernelsweep.sweep.plan import make_plan
from kernelsweep.sweep.store.directory import create_run
from kernelsweep.sweep.tracking.launch import tracking
from kernelsweep.sweep.tracking.settings import MlflowSettings, TrackSettings, WandbSettings
from tests.exchange.runs import DOUBLE
from tests.sweep.harness import kernelsweep, wait_until
from tests.sweep.sealed_network import captured, route_everything_to_loopback, start_capture

SPEEDUPS = [2.0, None, 8.0, 0.5]


def finish(run, *numbers):
    for number in numbers:
        speedup = SPEEDUPS[number]
        verdict = Verdict(status="correct" if speedup else "incorrect", speedup=speedup)
        evaluation = Evaluation(action="submit", verdict=verdict)
        ending = Finished(stop_reason="submitted", kernel_code="pass", evaluation=evaluation)
        run.journals.append(run.plan.episodes[number].episode_id, ending)
    run.tables().repair()


def logged(run, name):
    file = run.path / "tracking" / f"{name}.json"
    return json.loads(file.read_text())["logged"] if file.exists() else 0


def in_mlflow(uri):
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("kernelsweep").experiment_id])
    history = {name: client.get_metric_history(run.info.run_id, name) for name in run.data.metrics}
    return {
        "history": {name: [[each.step, each.value] for each in points] for name, points in history.items()},
        "latest": run.data.metrics,
        "parameters": run.data.params,
        "status": run.info.status,
        "episodes": json.loads(Path(client.download_artifacts(run.info.run_id, "episodes.json")).read_text()),
    }


def in_wandb(folder):
    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    records = [record for file in sorted(folder.glob("offline-*/*.wandb")) for record in _records(file)]
    return {
        "ids": [record.run.run_id for record in records if record.HasField("run")],
        "history": [values(record.history.item) for record in records if record.HasField("history")],
        "summary": values(item for record in records for item in record.summary.update),
    }


def _records(file):
    """LevelDB's log format, after a header of 7 bytes. These files are shorter than one of its blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place = file.read_bytes(), 7
    while place < len(data):
        (size,) = struct.unpack_from("<H", data, place + 4)
        yield Record.FromString(data[place + 7 : place + 7 + size])
        place += 7 + size


def main(folder):
    route_everything_to_loopback()
    capture = start_capture()
    os.chdir(folder)
    uri = f"sqlite:///{folder}/store.db"
    config = Config(
        models={"careful": ModelSettings(id="scripted/careful")},
        variants={"plain": Variant(backend="cpp")},
        samples=len(SPEEDUPS),
        track=TrackSettings(MlflowSettings(uri), WandbSettings(mode="offline")),
    )
    report = {"troubles": []}
    with create_run("run", make_plan(config, {"plain": [Problem(name="double", source=DOUBLE)]})) as run:
        finish(run)
        with tracking(run, report["troubles"].append):
            finish(run, 2, 1)
            report["live"] = wait_until(lambda: logged(run, "mlflow") == logged(run, "wandb") == 2, 600)
        finish(run, 0, 3)
    # As if a kill had come between MLflow's write and our note of it.
    ledger = run.path / "tracking" / "mlflow.json"
    ledger.write_text(json.dumps(json.loads(ledger.read_text()) | {"logged": 0}))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        away = f"http://127.0.0.1:{closed.getsockname()[1]}"
        report["unreachable"] = kernelsweep("resume", "run", f"track.mlflow.tracking_uri={away}")
    report["resumed"] = kernelsweep("resume", "run", f"track.mlflow.tracking_uri={uri}")
    report |= {"packets": captured(capture), "ids": [episode.episode_id for episode in run.plan.episodes]}
    report |= {"mlflow": in_mlflow(uri), "wandb": in_wandb(run.path / "tracking" / "wandb")}
    Path("report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1])
