from pathlib import Path

import pytest

from kernelsweep.evaluator.isolation.level import containment_level
from kernelsweep.evaluator.isolation.policy import Policy

HERE = str(Path(__file__).parent)


@pytest.fixture
def policy(tmp_path):
    """Makes policies under which a child can import targets.py."""
    scratch = tmp_path / "scratch, é"
    scratch.mkdir()

    def make(readable=(), **fields):
        return Policy(scratch, readable=[HERE, *readable], env={"PYTHONPATH": HERE}, **fields)

    return make


@pytest.fixture(params=["namespaces+landlock", "namespaces", "landlock"])
def guarded(request):
    """Each layer must hold by itself."""
    layers = request.param.split("+")
    if not set(layers) <= set(containment_level().split("+")):
        pytest.skip(f"this kernel allows only {containment_level()}")
    return layers
