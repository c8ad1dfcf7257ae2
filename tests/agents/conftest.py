import pytest

from kernelsweep.agents import retry


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_WAIT_S", 0.001)
