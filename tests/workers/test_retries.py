"""A fault of ours gets the same tries, whichever front end asked."""

import asyncio

import pytest

import kernelsweep
from kernelsweep.evaluator.evaluator import MAX_DEATHS, MAX_FAULTS, with_retries
from kernelsweep.evaluator.records.base import BadProblem, HarnessError
from kernelsweep.evaluator.station.station import Station
from kernelsweep.evaluator.workers import WorkerLost, WorkersUnusable
from tests.exchange.runs import command
from tests.exchange.test_regrade import imported
from tests.service.kernels import BROKEN, PROBLEM, QUICK


@pytest.mark.parametrize(
    ("fault", "tries"),
    [(HarnessError, MAX_FAULTS), (WorkerLost, MAX_DEATHS), (WorkersUnusable, 1), (BadProblem, 1)],
)
def test_each_kind_of_fault_has_its_tries(fault, tries):
    made = []

    async def work():
        made.append(fault(f"try {len(made) + 1}"))
        raise made[-1]

    with pytest.raises(fault, match=f"^try {tries}$"):
        asyncio.run(with_retries(work))


@pytest.fixture
def tried(monkeypatch):
    """The jobs that reached a station. Each fails there."""
    jobs = []

    def run(_, job):
        jobs.append(job.action)
        raise HarnessError("the device is on fire")

    monkeypatch.setattr(Station, "run", run)
    return jobs


@pytest.mark.parametrize("name", ["eval", "check", "prompt", "regrade"])
def test_every_command_tries_as_often(name, tried, tmp_path, capsys):
    problem, kernel = tmp_path / "problem.py", tmp_path / "kernel.py"
    problem.write_text(PROBLEM)
    kernel.write_text(BROKEN)
    arguments = {
        "eval": lambda: [problem, kernel, "--backend", "cpp"],
        "check": lambda: [problem, "--backend", "cpp"],
        "prompt": lambda: [f"problems.paths=[{problem}]"],
        "regrade": lambda: [imported(tmp_path, {(1, 0): BROKEN}, None)],
    }
    assert command(name, *arguments[name]()) == 1
    assert tried == ["audit"] * MAX_FAULTS and "on fire" in "".join(capsys.readouterr())


def test_python_tries_as_often(tried):
    with pytest.raises(HarnessError, match="on fire"):
        kernelsweep.evaluate(PROBLEM, BROKEN, **QUICK)
    assert tried == ["audit"] * MAX_FAULTS
