"""A station's turns from one confined problem to another."""

import contextlib
import json
import os
import tempfile
from pathlib import Path

import psutil
import pytest

from kernelsweep.evaluator.isolation.environment import cache_root
from kernelsweep.evaluator.isolation.forkserver import shared_server
from kernelsweep.evaluator.records.job import Job
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.station.station import Station
from kernelsweep.problems.record import Problem
from tests.service.kernels import PROBLEM
from tests.sweep.harness import alive, wait_until

# Once its audit has loaded it, this problem answers a check with what its judge can see.
LOOKING = """
import json, os, sys

def look(state, job):
    visits = state.measured.own["visits"] = state.measured.own.get("visits", 0) + 1
    state.device.watch_neighbours = lambda own_processes: own_processes
    beside = state.watch_neighbours() - 1 - state.runners.count
    seen = {"folder": os.getcwd(), "visits": visits, "processes_beside": beside}
    seen["ceilings"] = os.listdir(os.environ["KERNELSWEEP_CACHE_DIR"] + "/ceilings")
    return judge.Evaluation(action="check", report=json.dumps(seen))

if judge := sys.modules.get("kernelsweep.evaluator.station.judge_process"):
    judge.ACTIONS["check"] = look
"""


class Visitor:
    def __init__(self, station, root):
        self.station, self._root = station, root

    def visit(self, name, **settings):
        problem = Problem(name=name, source=f"{PROBLEM}\n{LOOKING}\n# {name}\n")
        chosen, before = EvalSettings(backend="cpp", confine_problem=True, **settings), self.folders()
        assert self.station.run(Job(action="audit", problem=problem, settings=chosen)).audit.usable
        seen = json.loads(self.station.run(Job(action="check", problem=problem, settings=chosen)).report)
        return seen | {"was_spare": seen["folder"] in before}

    def folders(self):
        return set(map(str, self._root.glob("kernelsweep-*")))

    def processes(self, folders):
        found = []
        for process in alive(psutil.Process().children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                if process.cwd().removesuffix(" (deleted)").startswith(tuple(folders)):
                    found.append(process)
        return found


@pytest.fixture(scope="module")
def visitor():
    shared_server()
    with tempfile.TemporaryDirectory() as root, pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", os.path.realpath(root))
        patch.setenv("KERNELSWEEP_CACHE_DIR", f"{root}/cache")
        with contextlib.closing(Station("cpu")) as station:
            visiting = Visitor(station, Path(tempfile.tempdir))
            first = visiting.visit("first")
            assert (first["processes_beside"], len(visiting.folders())) == (0, 1), "one tenant needs no spare"
            visiting.visit("second")
            yield visiting
            running = visiting.processes(visiting.folders())
        assert running and not alive(running) and not visiting.folders()


def test_a_turn_takes_a_spare_judge_and_leaves_nothing_of_the_last_tenant(visitor):
    last = visitor.visit("a")
    its_processes = visitor.processes([last["folder"]])
    seen = visitor.visit("b")
    assert last["was_spare"] and seen["was_spare"] and seen["folder"] != last["folder"]
    assert its_processes and not alive(its_processes) and last["folder"] not in visitor.folders()


def test_a_judge_does_not_take_the_spare_and_its_runner_for_neighbours(visitor):
    assert visitor.visit("c")["processes_beside"] == 2


def test_the_devices_ceilings_are_measured_once_and_by_a_trusted_judge(visitor):
    (kept,) = os.listdir(cache_root() / "ceilings")
    assert visitor.visit("c")["ceilings"] == [kept]


def test_what_a_judge_measured_goes_only_to_its_own_tenants_next(visitor):
    assert [visitor.visit(name)["visits"] for name in "ded"] == [1, 1, 2]


def test_a_spare_serves_only_the_memory_limit_that_it_was_confined_with(visitor):
    assert not visitor.visit("f", memory_limit_gb=4)["was_spare"]
    assert visitor.visit("g", memory_limit_gb=4)["was_spare"]


def test_spares_that_are_killed_cost_no_answer(visitor):
    working = visitor.visit("h")["folder"]
    victims = visitor.processes(visitor.folders() - {working})
    for process in victims:
        with contextlib.suppress(psutil.Error):
            process.kill()
    assert victims and wait_until(lambda: not alive(victims), 30)
    assert [visitor.visit(name)["was_spare"] for name in "ij"] == [False, True]
