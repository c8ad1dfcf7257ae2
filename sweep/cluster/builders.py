"""One builder actor on each node that has cores. Builds hold no GPU."""

import contextlib
import os
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import ray

from kernelsweep.evaluator.build.builder import Builder
from kernelsweep.evaluator.build.toolchain import require_toolchain
from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.build import Build, BuildOrder
from kernelsweep.sweep.cluster import remote
from kernelsweep.sweep.cluster.remote import ActorLost, Attempts, Background, Node, Notify, Unusable, call

# The Builder rations compilers itself. These threads mostly wait, and a cached build must not queue.
BUILDER_THREADS = 128
BUILDER_NICENESS = 3  # on a busy node, compilers give way to the station and its timings
MAX_FAULTS_IN_A_ROW = 6
_REMEMBERED_SOURCES = 10_000


class BuilderActor:
    def __init__(self, version: str) -> None:
        remote.require_version(version)
        os.nice(BUILDER_NICENESS)

    def open(self, slots: int | None, backends: Sequence[str]) -> dict[str, str]:
        """Returns what this node lacks, for each backend that it cannot build."""
        self._builder = Builder(slots)
        lacks = {}
        for backend in backends:
            try:
                require_toolchain(backend)
            except HarnessError as error:
                lacks[backend] = str(error)
        return lacks

    def warm(self, backend: str, arch: str | None) -> None:
        self._builder.warm(backend, arch)

    def build(self, order: BuildOrder) -> Build:
        return self._builder.build(order)

    def close(self) -> None:
        self._builder.close()


@dataclass(eq=False)
class _Member:
    node: Node
    actor: Any
    ready: bool = False
    lacks: dict[str, str] = field(default_factory=dict)
    load: int = 0
    faults: int = 0


class BuilderPool:
    def __init__(self, backends: Sequence[str], slots: int | None, notify: Notify, tasks: Background) -> None:
        self._backends, self._slots, self._notify, self._tasks = backends, slots, notify, tasks
        self._members: dict[str, _Member] = {}
        self._warm: list[tuple[str, str | None]] = []
        self._built_on: OrderedDict[int, str] = OrderedDict()  # each node has a cache of its own

    def reconcile(self, nodes: list[Node]) -> None:
        """Starts a builder on each node that has none. Raises Unusable if no node can build a backend."""
        for node_id in self._members.keys() - {node.id for node in nodes}:
            self._drop(self._members[node_id])
        for node in nodes:
            if node.cpus and node.id not in self._members:
                actor = remote.start_actor(BuilderActor, node.id, max_concurrency=BUILDER_THREADS)
                self._members[node.id] = _Member(node, actor)
                self._tasks.start(self._open(self._members[node.id]))
        for backend in self._backends:
            lacks = [member.lacks.get(backend) for member in self._members.values()]
            if lacks and all(lacks):
                raise Unusable(f"no node can build for the {backend} backend: {lacks[0]}")

    @property
    def ready(self) -> bool:
        return all(self._able(backend) for backend in self._backends)

    def warm(self, backend: str, arch: str | None) -> None:
        """Precompiles headers on every builder, those that come later too."""
        self._warm.append((backend, arch))
        for member in self._able(backend):
            member.actor.warm.remote(backend, arch)

    async def build(self, order: BuildOrder) -> Build:
        attempts, began, failed_on = Attempts(), time.monotonic(), None
        while True:
            member = await self._choose(order, failed_on)
            member.load += 1
            try:
                build: Build = await call(member.actor.build, order)
            except HarnessError as error:
                self._failed(member, order.settings.backend, error)
                attempts.failed(error)
                failed_on = member
            else:
                member.faults = 0
                return build.model_copy(
                    update={"queue_s": max(time.monotonic() - began - build.build_s, 0.0)}
                )
            finally:
                member.load -= 1

    async def close(self) -> None:
        for member in [each for each in self._members.values() if each.ready]:
            with contextlib.suppress(HarnessError):
                await call(member.actor.close)

    async def _open(self, member: _Member) -> None:
        try:
            member.lacks = await call(member.actor.open, self._slots, self._backends)
        except ActorLost:
            self._drop(member)
            return
        except HarnessError as error:
            member.lacks = dict.fromkeys(self._backends, str(error))
            return
        member.ready = True
        for backend, arch in self._warm:
            if backend not in member.lacks:
                member.actor.warm.remote(backend, arch)

    async def _choose(self, order: BuildOrder, failed_on: _Member | None) -> _Member:
        await remote.until(lambda: bool(self._able(order.settings.backend)))
        source = hash(order.source or order.problem.source)

        def preference(member: _Member) -> tuple[bool, bool, bool, bool, float]:
            full = member.load >= (self._slots or member.node.cpus)
            elsewhere = self._built_on.get(source) != member.node.id
            # Nodes with no GPU come first, so that compilers do not disturb the timings.
            return (member is failed_on, elsewhere, full, not full and member.node.gpus > 0, _share(member))

        member = min(self._able(order.settings.backend), key=preference)
        self._built_on[source] = member.node.id
        if len(self._built_on) > _REMEMBERED_SOURCES:
            self._built_on.popitem(last=False)
        return member

    def _able(self, backend: str) -> list[_Member]:
        return [each for each in self._members.values() if each.ready and backend not in each.lacks]

    def _failed(self, member: _Member, backend: str, error: HarnessError) -> None:
        if isinstance(error, ActorLost):
            self._drop(member)
            return
        member.faults += 1
        if member.faults >= MAX_FAULTS_IN_A_ROW and member in (able := self._able(backend)) and len(able) > 1:
            member.lacks[backend] = str(error)
            self._notify(f"The builder on {member.node.name} keeps failing, and is set aside: {error}")

    def _drop(self, member: _Member) -> None:
        if self._members.get(member.node.id) is member:
            del self._members[member.node.id]
            ray.kill(member.actor)


def _share(member: _Member) -> float:
    return member.load / member.node.cpus
