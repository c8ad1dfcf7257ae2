import pytest

from kernelsweep.evaluator.build.builder import Builder


@pytest.fixture(scope="session")
def builder():
    builder = Builder()
    yield builder
    builder.close()
