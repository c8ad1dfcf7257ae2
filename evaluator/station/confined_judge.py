"""A judge for one untrusted problem, as its station sees it. Imports no torch.

The problem's code runs in the judge, so the whole judge is confined, and its runners are nested inside it.
It serves one problem, and ends before the station turns to another. Whatever the problem does to it
therefore reaches only that problem's own verdicts.
"""

import contextlib
import pickle
import shutil
import tempfile
import time
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from kernelsweep.evaluator.isolation.channel import ChannelClosed, ChannelGarbled
from kernelsweep.evaluator.isolation.environment import cache_root
from kernelsweep.evaluator.isolation.forkserver import shared_server
from kernelsweep.evaluator.isolation.memory_file import memory_file
from kernelsweep.evaluator.isolation.policy import Policy
from kernelsweep.evaluator.judge.supervision import Phase
from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.device import DeviceInfo
from kernelsweep.evaluator.records.job import Job
from kernelsweep.evaluator.station.protocol import Order, Outcome, Report, tenant_of

REPORTS: dict[str, TypeAdapter[Report]] = {
    kind.__name__: TypeAdapter(kind) for kind in (DeviceInfo, Outcome, Phase, type(None))
}

_OWN_MEMORY_GB = 8  # torch is counted once in each of the judge, its server, its wardens and its runners
_MOST_PROCESSES = 1024
# The judge names its own limit for each step, so the whole job needs one that it cannot move.
_JOB_S, _JOB_TIMEOUTS = 300, 20
_KEPT_NOTES_CHARS = 64 << 20


class Notes:
    """What each tenant's last judge had measured, for its next one. The station never looks inside."""

    def __init__(self) -> None:
        self._notes: dict[str | None, str] = {}

    def get(self, tenant: str | None) -> str | None:
        return self._notes.get(tenant)

    def put(self, tenant: str | None, note: str) -> None:
        self._notes.pop(tenant, None)
        self._notes[tenant] = note
        while sum(map(len, self._notes.values())) > _KEPT_NOTES_CHARS:
            del self._notes[next(iter(self._notes))]


class ConfinedProcess:
    def __init__(self, job: Job, notes: Notes) -> None:
        self._tenant, self._notes, settings = tenant_of(job), notes, job.settings
        self._deadline = time.monotonic() + _JOB_S
        self._folder = Path(tempfile.mkdtemp(prefix="kernelsweep-"))
        # Its cache is its own. It may read the device's ceilings, if a trusted judge has measured them.
        cache, ceilings = self._folder / "cache", cache_root() / "ceilings"
        cache.mkdir()
        (cache / ceilings.name).symlink_to(ceilings)
        policy = Policy(
            self._folder,
            readable=[ceilings],
            env={"KERNELSWEEP_CACHE_DIR": str(cache)},
            gpu=settings.device_kind.is_gpu,
            memory_bytes=int((2 * settings.memory_limit_gb + _OWN_MEMORY_GB) * 2**30),
            max_processes=_MOST_PROCESSES,
            nests=True,
        )
        try:
            self._child = shared_server().spawn(
                "kernelsweep.evaluator.station.confined_judge_process:main", policy
            )
        except HarnessError:
            shutil.rmtree(self._folder, ignore_errors=True)
            raise
        with contextlib.suppress(ChannelClosed):  # reading tells what became of it
            self._child.channel.send({"device": settings.device_type, "note": notes.get(self._tenant)})

    @property
    def alive(self) -> bool:
        return self._child.running

    def send(self, order: Order) -> None:
        """Through a file, since built libraries can be larger than a message."""
        self._deadline = time.monotonic() + _JOB_S + _JOB_TIMEOUTS * order.job.settings.timeout_s
        with open(memory_file("order"), "w+b") as file, contextlib.suppress(ChannelClosed, OSError):
            pickle.dump(order, file)
            file.seek(0)
            self._child.channel.send({}, [file.fileno()])

    def receive(self, limit_s: float) -> Report:
        if (left_s := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        try:
            message = self._child.channel.receive(min(left_s, limit_s))
            report = REPORTS[message["kind"]].validate_python(message["report"])
        except (ChannelClosed, ChannelGarbled, KeyError, TypeError, ValidationError) as error:
            raise EOFError from error
        if isinstance(note := message.get("note"), str):
            self._notes.put(self._tenant, note)
        return report

    def end(self) -> None:
        self._child.stop()
        shutil.rmtree(self._folder, ignore_errors=True)

    def how_it_died(self) -> str:
        ending = self._child.cause_of_death()
        if ending.stopped:
            return "wrote to the harness's channel"
        printed = ending.output.strip()[-600:]
        return f"crashed (it {ending.describe()}{f': {printed}' if printed else ''})"
