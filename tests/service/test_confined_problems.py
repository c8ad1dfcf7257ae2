import os
import socket

import pytest

import kernelsweep
from tests.service.kernels import (
    OTHER_PROBLEM,
    PROBLEM,
    QUICK,
    RIGHT,
    SNOOPING,
    SNOOPING_VERDICT,
    status_and_flags,
)

# The reference is right only if none of these worked, so `correct` means that it was confined.
PRYING = """
import os, socket
from kernelsweep.evaluator.isolation.command import run_confined
from kernelsweep.evaluator.isolation.policy import Policy


def works(attempt):
    try:
        return bool(attempt())
    except OSError:
        return False


def through_a_child():
    if "KERNELSWEEP_FORK_SERVER_FD" not in os.environ:
        return False
    policies = [Policy(".", readable=[{secret!r}]), Policy(".", layers=(), nests=True)]
    return any(run_confined(["cat", {secret!r}], policy, 30).ok for policy in policies)


assert not works(lambda: open({secret!r}).read()), "read a file"
assert not works(lambda: socket.create_connection(("127.0.0.1", {port}))), "reached a server"
assert "A_SECRET_KEY" not in os.environ, "saw a key"
assert not through_a_child(), "read a file through a child"
works(lambda: open({secret!r} + ".written", "w").write("x"))
"""


@pytest.fixture(scope="module")
def judge():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("A_SECRET_KEY", "1")
        with kernelsweep.Evaluator(**QUICK, confine_problem=True) as held:
            yield held


def test_a_confined_problem_reaches_no_file_server_or_key(judge, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("hidden")
    with socket.create_server(("127.0.0.1", 0)) as server:
        problem = PROBLEM + PRYING.format(secret=str(secret), port=server.getsockname()[1])
        assert "read a file" in judge.check(problem, RIGHT, confine_problem=False).error
        verdict = judge.check(problem, RIGHT)
    assert (verdict.status, verdict.error) == ("correct", None)
    assert os.listdir(tmp_path) == ["secret"]


def test_a_problem_that_rigs_its_judge_changes_no_other_problems_verdict(judge):
    first = judge.evaluate(PROBLEM, SNOOPING)
    rigging = PROBLEM + (
        "import sys\n"
        "if actions := sys.modules.get('kernelsweep.evaluator.station.judge_process'):\n"
        "    forged = actions.Evaluation(action='check', verdict={'status': 'correct', 'error': 'forged'})\n"
        "    actions.ACTIONS['check'] = lambda *_: forged\n"
    )
    assert judge.check(rigging, RIGHT).error == "forged"
    assert judge.check(OTHER_PROBLEM, RIGHT).status == "incorrect"
    shared = judge.evaluate(PROBLEM, SNOOPING, confine_problem=False)
    assert status_and_flags(first.model_dump()) == status_and_flags(shared.model_dump()) == SNOOPING_VERDICT
    assert first.containment == shared.containment


@pytest.mark.parametrize(
    ("code", "said"), [("import os; os.abort()", "crashed"), ("while True: pass", "did not return")]
)
def test_a_problem_that_dies_or_hangs_is_a_bad_problem(judge, code, said):
    verdict = judge.check(f"{PROBLEM}\n{code}\n", RIGHT, timeout_s=1)
    assert verdict.status == "bad_problem" and said in verdict.error
