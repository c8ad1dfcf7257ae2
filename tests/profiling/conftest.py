import pytest

from kernelsweep.evaluator.local import LocalWorkers


@pytest.fixture(scope="module")
def workers():
    with LocalWorkers() as started:
        yield started
