"""Drives the pools on a real two-node Ray whose GPUs are only declared, and prints what happened.

Of the head's four, GPU 0 fails every call and GPU 3 is another kind of card. The other node has none.
"""

import asyncio
import json
import sys
import time

from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.build import Build, BuildOrder
from kernelsweep.evaluator.records.device import DeviceInfo
from kernelsweep.evaluator.records.job import Evaluation, Job
from kernelsweep.problems.record import Problem
from kernelsweep.sweep.cluster.connection import connected
from kernelsweep.sweep.config.schema import ClusterSettings, Variant

VARIANT = Variant(backend="cuda", stock_build=True)


def pretend():
    import ray

    from kernelsweep.sweep.cluster import builders, stations

    class Station(stations.StationActor):
        def open(self, device_type):
            self.gpu = self.place()[1]
            time.sleep(0 if self.gpu == "3" else 5)  # so the odd card is the first to open
            sizes = {"memory_bytes": 1, "cache_bytes": 1, "processors": 1}
            return DeviceInfo(type="cuda", name="B" if self.gpu == "3" else "A", torch_version="", **sizes)

        def run(self, job):
            if self.gpu == "0" or job.source == "poison":
                raise HarnessError("it has fallen off the bus")
            return Evaluation(action=job.action, report=self.gpu)

        def close(self):
            pass

    class Builder(builders.BuilderActor):
        def open(self, slots, backends):
            return {}

        def build(self, order):
            return Build(error=ray.get_runtime_context().get_node_id())

    stations.StationActor, builders.BuilderActor = Station, Builder


def job(number, source=""):
    problem = Problem(name=str(number), source="")
    return Job(action="check", problem=problem, settings=VARIANT.eval_settings(), source=source)


async def scenario():
    from kernelsweep.sweep.cluster.pools import Pools
    from kernelsweep.sweep.cluster.remote import Background, live_nodes, until

    notices, broke = [], []
    tasks = Background(broke.append)
    pools = Pools(ClusterSettings(), {}, [VARIANT], None, notices.append, tasks)
    await pools.open()
    members = [*pools._stations["cuda"]._members.values(), *pools._builders._members.values()]
    await until(
        lambda: all(
            getattr(m, "ready", None) or getattr(m, "state", "starting") != "starting" for m in members
        )
    )

    async def gpu_of(*arguments):
        return (await pools.workers("cuda").run(job(*arguments))).report

    seen = {"gpus": await asyncio.gather(*map(gpu_of, range(60)))}
    seen["again"] = [await gpu_of(number) for number in range(60)]
    seen["poison"] = str((await asyncio.gather(gpu_of(0, "poison"), return_exceptions=True))[0])
    pinned = [pools.workers("cuda") for _ in range(3)]
    pins = [asyncio.create_task(workers.pin(job(0).problem)) for workers in pinned]
    await asyncio.wait(pins[:2])
    seen["pinned"] = [[(await workers.run(job(n))).report for n in range(6)] for workers in pinned[:2]]
    seen["third_waited"] = not pins[2].done()
    pinned[0].close()
    await pins[2]
    order = BuildOrder(problem=job(0).problem, source="", settings=VARIANT.eval_settings(), arch=None)
    built_on = (await pinned[1].build(order)).error
    seen["builder_gpus"] = [node.gpus for node in live_nodes() if node.id == built_on]
    await tasks.cancel()
    return seen | {"notices": notices, "broke": list(map(repr, broke))}


if __name__ == "__main__":
    with connected(sys.argv[1]):
        pretend()
        print(json.dumps(asyncio.run(scenario())))
