import asyncio
import subprocess
import sys

import pytest

from kernelsweep import HarnessError


def test_a_cluster_that_becomes_unusable_fails_its_calls_and_then_starts_over():
    """In a process of its own, since Ray must not be imported before it is configured."""
    subprocess.run([sys.executable, "-P", __file__], check=True, timeout=300)


def main():
    from kernelsweep.sweep.cluster import machines

    made = []

    class Pools:
        def __init__(self, *arguments):
            made.append(self)
            self.tasks = arguments[-1]

        async def open(self):
            pass

        close = open

        async def run(self, job):
            if self is not made[0]:
                return "an answer"
            self.tasks.start(self.fail())
            await asyncio.Event().wait()

        async def fail(self):
            raise RuntimeError("no GPU is usable")

    async def serve():
        cluster = machines.ClusterMachines(None, None)
        await cluster.open()
        with pytest.raises(HarnessError, match="no GPU is usable"):
            await cluster.run(None)
        assert cluster.trouble() == "no GPU is usable"
        while cluster.trouble():
            await asyncio.sleep(0.01)
        return await cluster.run(None)

    machines.Pools, machines._REOPEN_AFTER_S = Pools, 0.1
    assert asyncio.run(serve()) == "an answer"


if __name__ == "__main__":
    main()
