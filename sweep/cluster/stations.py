"""One serial actor owns each device. One call to it is one exclusive lease."""

import asyncio
import time
from collections import Counter, defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import ray

from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.device import DeviceInfo, DeviceKind
from kernelsweep.evaluator.records.job import Evaluation, Job
from kernelsweep.evaluator.station.station import Station
from kernelsweep.sweep.cluster import remote
from kernelsweep.sweep.cluster.remote import ActorLost, Background, Node, Notify, Unusable, call
from kernelsweep.sweep.config.schema import ClusterSettings

CORES_FOR_A_CPU_STATION = 4  # the rest are for builds, which would disturb its timings less that way
MAX_CPU_STATIONS_ON_A_NODE = 8
# A device is set aside at this many points with no success between. Actors die for many other reasons.
FAULT_POINTS, DEATH_POINTS, SET_ASIDE_POINTS = 3, 1, 15
# Turning to another confined problem takes a new judge, so its calls may jump the queue for this long.
JUMPING_S = 60
NOTICE_AFTER_S, GIVE_UP_AFTER_S = 60, 1800


class StationActor:
    def __init__(self, version: str) -> None:
        remote.require_version(version)

    def place(self) -> tuple[str, str]:
        return ray.get_runtime_context().get_node_id(), ",".join(map(str, ray.get_gpu_ids()))

    def open(self, device_type: str) -> DeviceInfo:
        self._station = Station(device_type)
        return self._station.info()

    def run(self, job: Job) -> Evaluation:
        return self._station.run(job)

    def close(self) -> None:
        self._station.close()


@dataclass(eq=False)
class Member:
    key: Hashable
    actor: Any
    place: Hashable = None  # the physical device, which outlives its actors
    node_id: str | None = None
    card: str | None = None  # its name, once it is open
    state: str = "starting"  # then idle, leased, aside or gone
    seen: set[int] = field(default_factory=set)  # problems whose reference it has timed
    confined: int | None = None  # the problem that its judge is confined to
    in_turn_at: float = 0.0  # when it last took the call at the head of the queue


@dataclass(eq=False)
class _Waiter:
    future: "asyncio.Future[Member]"
    avoid: set[Hashable]
    problem: int


class StationPool:
    def __init__(
        self,
        kind: DeviceKind,
        settings: ClusterSettings,
        pinned: str | None,
        notify: Notify,
        tasks: Background,
    ) -> None:
        """`pinned` is the name of the card that a resumed run has already measured on."""
        self.kind = kind
        self.device: DeviceInfo | None = None
        self._settings, self._pinned, self._notify, self._tasks = settings, pinned, notify, tasks
        self._gpu_type = settings.gpu_type
        self._members: dict[Hashable, Member] = {}
        self._waiters: deque[_Waiter] = deque()
        self._failures: dict[Hashable, list[tuple[int, object]]] = defaultdict(list)
        self._aside: dict[Hashable, str] = {}
        self._empty_since: float | None = time.monotonic()
        self._noticed = False

    def reconcile(self, nodes: list[Node]) -> None:
        """Starts an actor for each device that has none. Raises Unusable when none can be had."""
        alive = {node.id for node in nodes}
        for member in list(self._members.values()):
            if member.node_id and member.node_id not in alive:
                self._drop(member)
        wanted = self._gpu_slots(nodes) if self.kind.is_gpu else self._cpu_slots(nodes)
        limit = self._settings.max_devices
        for key in list(wanted)[: limit and limit + len(self._aside)]:
            if key not in self._members:
                member = self._members[key] = Member(key, remote.start_actor(StationActor, **wanted[key]))
                self._tasks.start(self._open(member))
        self._check_health(nodes)

    async def lease(self, problem: int, avoid: set[Hashable]) -> Member:
        idle = [each for each in self._members.values() if each.state == "idle" and self._suits(each, avoid)]
        if idle:
            member = max(idle, key=lambda m: (problem == m.confined, problem in m.seen, -len(m.seen)))
            member.state = "leased"
            return member
        waiter = _Waiter(asyncio.get_running_loop().create_future(), avoid, problem)
        # A call that is being repeated has queued once already.
        (self._waiters.appendleft if avoid else self._waiters.append)(waiter)
        try:
            return await waiter.future
        except asyncio.CancelledError:
            if not waiter.future.cancelled():
                self.release(waiter.future.result())
            raise

    def release(self, member: Member) -> None:
        if member.state in ("leased", "starting"):
            member.state = "idle"
        self._hand_out()

    async def run_on(self, member: Member, job: Job) -> Evaluation:
        try:
            answer: Evaluation = await call(member.actor.run, job)
        except HarnessError as error:
            # A stranger's problems can fail at will, so together they count as one job.
            culprit = None if job.settings.confine_problem else hash((job.problem, job.source))
            self._failed(member, error, culprit)
            raise
        self._failures.pop(member.place, None)
        member.seen.add(hash(job.problem))
        member.confined = hash(job.problem) if job.settings.confine_problem else None
        return answer

    async def close(self) -> None:
        idle = [each for each in self._members.values() if each.state == "idle"]
        await asyncio.gather(*(call(each.actor.close) for each in idle), return_exceptions=True)

    def _gpu_slots(self, nodes: list[Node]) -> dict[Hashable, dict[str, Any]]:
        counts: Counter[str | None] = Counter()
        for node in nodes:
            counts[node.gpu_type] += node.gpus
        if self._gpu_type is None and +counts:
            self._gpu_type = max(+counts, key=lambda t: (str(t) in (self._pinned or ""), counts[t]))
        labels = {remote.GPU_TYPE_LABEL: self._gpu_type} if self._gpu_type else None
        return {number: {"num_gpus": 1, "label_selector": labels} for number in range(counts[self._gpu_type])}

    def _cpu_slots(self, nodes: list[Node]) -> dict[Hashable, dict[str, Any]]:
        return {
            (node.id, number): {"node_id": node.id}
            for number in range(MAX_CPU_STATIONS_ON_A_NODE)
            for node in nodes
            if node.cpus and number < max(1, node.cpus // CORES_FOR_A_CPU_STATION)
        }

    async def _open(self, member: Member) -> None:
        member.place = member.key
        try:
            member.node_id, gpu = await call(member.actor.place)
            member.place = (member.node_id, gpu) if gpu else member.key
            if member.place in self._aside or member.key in self._aside:
                member.state = "aside"  # the actor stays, so that Ray does not offer this card again
                return
            device: DeviceInfo = await call(member.actor.open, self.kind.type)
        except HarnessError as error:
            self._failed(member, error, object())
            if member.state == "starting":
                self._drop(member)
            return
        member.card = device.name
        if self.kind.is_gpu and not self._pinned:
            await self._choose_card()
        if self.kind.is_gpu and device.name != self._pinned:
            reason = f"it is a {device.name}, and this sweep measures on a {self._pinned}"
            self._set_aside(member, f"{reason}; `kernelsweep regrade` judges a run on another GPU")
            return
        self.device = self.device or device
        self.release(member)

    async def _choose_card(self) -> None:
        """Ray gives a node one type even if its cards differ, and the first to open must not decide."""
        members = self._members.values()
        await remote.until(
            lambda: not any(m.state == "starting" and m.node_id and not m.card for m in members)
        )
        cards = Counter(sorted(member.card for member in members if member.card))
        wanted = self._settings.gpu_type or ""
        self._pinned = self._pinned or max(
            cards, key=lambda name: (wanted in name, cards[name]), default=None
        )

    def _failed(self, member: Member, error: HarnessError, culprit: object) -> None:
        failures = self._failures[member.place]
        failures.append((DEATH_POINTS if isinstance(error, ActorLost) else FAULT_POINTS, culprit))
        # One job that fails everywhere says nothing about a device.
        if sum(points for points, _ in failures) >= SET_ASIDE_POINTS and len({c for _, c in failures}) > 1:
            self._set_aside(member, f"it failed {len(failures)} times in a row, last with: {error}")
        if isinstance(error, ActorLost):
            self._drop(member)

    def _set_aside(self, member: Member, reason: str) -> None:
        if member.place not in self._aside:
            self._aside[member.place] = reason
            number = member.place[1] if isinstance(member.place, tuple) else member.place
            self._notify(f"{self._label} {number} on node {str(member.node_id)[:8]} is set aside: {reason}")
        member.state = "aside"
        self._hand_out()

    def _drop(self, member: Member) -> None:
        member.state = "gone"
        if self._members.get(member.key) is member:
            del self._members[member.key]
            ray.kill(member.actor)
        self._hand_out()

    def _suits(self, member: Member, avoid: set[Hashable]) -> bool:
        """A call that failed goes to another device, if there is one."""
        return member.place not in avoid or all(each.place in avoid for each in self._working())

    def _working(self) -> list[Member]:
        return [each for each in self._members.values() if each.state in ("idle", "leased")]

    def _hand_out(self) -> None:
        for member in [each for each in self._members.values() if each.state == "idle"]:
            if waiter := self._next_waiter(member):
                self._waiters.remove(waiter)
                member.state = "leased"
                waiter.future.set_result(member)

    def _next_waiter(self, member: Member) -> _Waiter | None:
        self._waiters = deque(each for each in self._waiters if not each.future.done())
        waiting = [each for each in self._waiters if self._suits(member, each.avoid)]
        same = next((each for each in waiting if each.problem == member.confined), None)
        if same and same is not waiting[0] and time.monotonic() - member.in_turn_at < JUMPING_S:
            return same
        member.in_turn_at = time.monotonic()
        return next(iter(waiting), None)

    def _check_health(self, nodes: list[Node]) -> None:
        states = {each.state for each in self._members.values()}
        if states == {"aside"}:
            raise Unusable(f"no {self._label} is usable: {list(self._aside.values())[-1]}")
        if not states and self.device is None:
            types = ", ".join(sorted({str(node.gpu_type) for node in nodes if node.gpus})) or "no GPU"
            raise Unusable(f"the sweep needs a {self._gpu_type or self._label}, and Ray has {types}")
        if self._working():
            self._empty_since, self._noticed = None, False
            return
        self._empty_since = self._empty_since or time.monotonic()
        waited = time.monotonic() - self._empty_since
        if waited > GIVE_UP_AFTER_S:
            raise Unusable(f"no {self._label} became free in {GIVE_UP_AFTER_S // 60} minutes")
        if waited > NOTICE_AFTER_S and not self._noticed:
            self._noticed = True
            self._notify(f"Waiting for a {self._label} to start, or for Ray to free one.")

    @property
    def _label(self) -> str:
        return "GPU" if self.kind.is_gpu else "CPU station"
