import itertools
import pickle

import pytest

from kernelsweep import Verdict
from kernelsweep.evaluator.records.verdict import Flag
from kernelsweep.rewards import KernelReward, default_rule
from tests.service.kernels import PROBLEM

CODE = "class ModelNew:\n    pass\n"


class Recording:
    def evaluate(self, problem, submission):
        self.submission = submission
        return Verdict(status="incorrect")


def test_no_rejected_or_flagged_kernel_earns_more_than_the_slowest_honest_one():
    honest = default_rule(Verdict(status="correct", speedup=1e-6))
    names = ("decoy_kernel", "excessive_speedup", "trace_incomplete", "a_flag_of_the_future")
    for chosen in itertools.chain(*(itertools.combinations(names, count) for count in (1, 2))):
        flags = [Flag(name=name, severity="review", evidence="") for name in chosen]
        assert default_rule(Verdict(status="correct", speedup=50, flag_details=flags)) < honest
    assert default_rule(Verdict(status="rejected")) == default_rule(Verdict(status="incorrect")) == 0
    note = Flag(name="device_shared", severity="note", evidence="")
    assert default_rule(Verdict(status="correct", speedup=2, flag_details=[note])) == 2.3


@pytest.mark.parametrize(
    ("completion", "code"),
    [
        (CODE, CODE),
        (f"```python\n{CODE}```\nUse it so:\n```python\nModelNew()\n```", CODE),
        ([{"role": "assistant", "content": [{"type": "text", "text": f"```\n{CODE}```"}]}], CODE),
        ([{"role": "assistant", "content": None}, {"role": "tool", "content": CODE}], ""),
        (f"<think>A draft:\n```python\n{CODE}```\nBut", ""),
        (f"```python\n{CODE}", ""),
        ("/etc/passwd", ""),
    ],
)
def test_the_code_is_taken_out_of_a_completion(completion, code):
    evaluator = Recording()
    assert KernelReward(evaluator)(completions=[completion], problem=[PROBLEM]) == [0]
    assert evaluator.submission.strip() == code.strip()


def test_a_reward_travels_to_other_processes_and_names_a_missing_column():
    reward = pickle.loads(pickle.dumps(KernelReward(backend="cpp", column="reference")))
    with pytest.raises(ValueError, match="no column 'reference'"):
        reward(completions=[CODE], problem=[PROBLEM])
