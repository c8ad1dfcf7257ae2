import sys

import pytest

from kernelsweep.evaluator.isolation.forkserver import ForkServer
from kernelsweep.evaluator.isolation.policy import LAYERS, Policy

NESTING = """
import os
from pathlib import Path
from kernelsweep.evaluator.isolation.command import start_confined
from kernelsweep.evaluator.isolation.policy import Policy


def main(channel):
    outside = channel.receive()["outside"]
    Path("child").mkdir()
    Path("parents").write_text("text")
    parents = os.path.abspath("parents")
    hog = "import time; x = b'1' * 2**27; time.sleep(9)"

    def run(*argv, **policy):
        return start_confined(argv, Policy(Path("child"), **policy), 60).wait()

    channel.send({
        "level": start_confined(["true"], Policy(Path("child")), 60).containment,
        "given": run("cat", parents, readable=[parents]).ok,
        "not given": run("cat", parents).ok,
        "outside": run("cat", outside, readable=[outside]).ok or run("cat", outside, layers=()).ok,
        "privileges": run("grep", "CapEff", "/proc/self/status", nests=True, layers=()).output.split()[1],
        "too large": run("python", "-c", hog, memory_bytes=2**26).limit,
    })
"""


@pytest.mark.parametrize("layers", [LAYERS, ("landlock",)])
def test_a_nested_process_is_confined_as_well_and_gets_nothing_that_its_parent_lacks(layers, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    (scratch / "nesting.py").write_text(NESTING)
    (tmp_path / "secret").write_text("text")
    policy = Policy(scratch, layers=layers, nests=True, memory_bytes=2**28)
    policy.env["PYTHONPATH"] = f"{scratch}:{':'.join(filter(None, sys.path))}"
    with ForkServer(preload=()).spawn("nesting:main", policy) as child:
        if layers[0] not in child.containment:
            pytest.skip(f"this machine has no {layers[0]}")
        child.channel.send({"outside": str(tmp_path / "secret")})
        assert child.channel.receive(120) == {
            "level": child.containment,
            "given": True,
            "not given": False,
            "outside": False,
            "privileges": "0" * 16,
            "too large": "memory",
        }
