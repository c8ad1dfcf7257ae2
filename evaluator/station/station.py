"""Owns one device, through a judge process that it watches and replaces. Imports no torch."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from multiprocessing.connection import Connection
from pathlib import Path

import pynvml

import kernelsweep
from kernelsweep.evaluator.isolation.environment import bytecode_environment
from kernelsweep.evaluator.isolation.forkserver import shared_server
from kernelsweep.evaluator.judge.supervision import Phase
from kernelsweep.evaluator.records.audit import Audit
from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.device import CPU, DEVICE_KINDS, GPU, DeviceInfo
from kernelsweep.evaluator.records.job import Evaluation, Job
from kernelsweep.evaluator.records.verdict import Failure, Verdict
from kernelsweep.evaluator.station.confined_judge import ConfinedProcess, Notes
from kernelsweep.evaluator.station.gpu_troubles import gpu_troubles
from kernelsweep.evaluator.station.protocol import Order, Outcome, Report, tenant_of

_START_TIMEOUT_S = 600
_SILENCE_S = 900  # beyond what a job's own limits allow
_MOST_BARRED = 16  # more than there are transforms; a confined judge could name new ones for ever


def default_device_type() -> str:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return CPU.type
    try:
        pynvml.nvmlInit()
        return GPU.type if pynvml.nvmlDeviceGetCount() else CPU.type
    except pynvml.NVMLError:
        return CPU.type


class Station:
    """One job at a time, on the first visible GPU or on the CPU."""

    def __init__(self, device_type: str) -> None:
        self._device_type = device_type
        self._lock = threading.Lock()
        self._barred: dict[str, set[str]] = defaultdict(set)
        self._closed = False
        self._info: DeviceInfo | None = None
        self._tenant: str | None = None  # whom a confined judge serves; None for the shared one
        self._notes = Notes()
        self._judge = _Judge(device_type, _SharedProcess(device_type))

    def info(self) -> DeviceInfo:
        if self._info is None:
            with self._lock:
                self._info = self._living_judge().info()
        return self._info

    def run(self, job: Job) -> Evaluation:
        if job.settings.device_type != self._device_type:
            raise HarnessError(
                f"the {job.settings.backend} backend cannot run on a {self._device_type} device"
            )
        with self._lock:
            if self._tenant != tenant_of(job):
                self._judge.end()
            self._living_judge(job).info()
            started = time.perf_counter()
            answer = self._run(job)
            return answer.model_copy(update={"gpu_s": time.perf_counter() - started})

    def close(self) -> None:
        """From any thread. A job in flight ends with a HarnessError."""
        self._closed = True
        self._judge.end()

    def _run(self, job: Job) -> Evaluation:
        barred, deaths = self._barred[self._tenant or job.problem.digest], 0
        while True:
            judge = self._living_judge(job)
            try:
                outcome = judge.serve(Order(job, frozenset(barred)))
            except _Lost as lost:
                deaths += 1
                if deaths == 1 and not lost.hung:  # it may have been killed from outside
                    continue
                outcome = lost.outcome()
            if outcome.judge_lost:
                judge.end()
            if outcome.bar_transform and outcome.bar_transform not in barred and len(barred) < _MOST_BARRED:
                barred.add(outcome.bar_transform)
            elif outcome.evaluation:
                return outcome.evaluation
            elif outcome.bad_problem:
                return _bad_problem(job, outcome.bad_problem)
            else:
                raise HarnessError(outcome.harness_error)

    def _living_judge(self, job: Job | None = None) -> "_Judge":
        if self._closed:
            raise HarnessError("the station is closed")
        if not self._judge.alive:
            self._judge.end()
            self._tenant = tenant_of(job) if job else None
            confined = ConfinedProcess(job, self._notes) if job and self._tenant else None
            self._judge = _Judge(self._device_type, confined or _SharedProcess(self._device_type))
        return self._judge


class _Lost(Exception):
    def __init__(self, phase: Phase | None, hung: bool, how: str) -> None:
        self.phase, self.hung, self.how = phase, hung, how

    def outcome(self) -> Outcome:
        if self.phase is None:
            return Outcome(harness_error=f"the judge {self.how}")
        return Outcome(
            bad_problem=f"The reference {self.how} while {self.phase.what}.",
            bar_transform=self.phase.transform,
        )


class _SharedProcess:
    """The judge that trusted problems share."""

    def __init__(self, device_type: str) -> None:
        self._folder = tempfile.mkdtemp(prefix="kernelsweep-")
        self._log = Path(self._folder) / "judge.log"
        ours, theirs = socket.socketpair()
        fds = [theirs.detach(), shared_server().share()]
        # The package may be on the caller's path by other means than its environment.
        path = [str(Path(kernelsweep.__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        arguments = [device_type, self._folder, *map(str, (os.getpid(), *fds))]
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "kernelsweep.evaluator.station.judge_process", *arguments],
                env=os.environ | bytecode_environment() | {"PYTHONPATH": os.pathsep.join(path)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=fds,
                start_new_session=True,
            )
        for fd in fds:
            os.close(fd)
        self._connection = Connection(ours.detach())

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def send(self, order: Order) -> None:
        with contextlib.suppress(OSError):  # reading tells what became of it
            os.truncate(self._log, 0)
        with contextlib.suppress(OSError):
            self._connection.send(order)

    def receive(self, limit_s: float) -> Report:
        if not self._connection.poll(limit_s):
            raise TimeoutError
        return self._connection.recv()

    def end(self) -> None:
        """Its runners' wardens see it go, and end them."""
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def how_it_died(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        code, printed = self._process.returncode, ""
        with contextlib.suppress(OSError):
            printed = self._log.read_text(errors="replace").strip()[-600:]
        ending = f"signal {-code}" if code and code < 0 else f"exit code {code}"
        return f"crashed ({ending}{f': {printed}' if printed else ''})"


class _Judge:
    def __init__(self, device_type: str, process: _SharedProcess | ConfinedProcess) -> None:
        self._kind = DEVICE_KINDS[device_type]
        self._info: DeviceInfo | None = None
        self._process = process

    @property
    def alive(self) -> bool:
        return self._process.alive

    def info(self) -> DeviceInfo:
        if self._info is None:
            try:
                first = self._receive(_START_TIMEOUT_S, None)
            except _Lost as lost:
                raise HarnessError(f"the judge {lost.how} as it started") from None
            if isinstance(first, Outcome):
                self.end()
                troubles = gpu_troubles() if self._kind.is_gpu else []
                raise HarnessError(" ".join([*troubles, first.harness_error or ""]))
            assert isinstance(first, DeviceInfo)
            self._info = first
        return self._info

    def serve(self, order: Order) -> Outcome:
        self.info()
        self._process.send(order)
        phase: Phase | None = None
        while True:
            message = self._receive(
                phase.limit_s if phase else _SILENCE_S + 5 * order.job.settings.timeout_s, phase
            )
            if isinstance(message, Outcome):
                return message
            assert not isinstance(message, DeviceInfo)
            phase = message

    def end(self) -> None:
        self._process.end()

    def _receive(self, limit_s: float, phase: Phase | None) -> Report:
        try:
            return self._process.receive(limit_s)
        except TimeoutError:
            lost = _Lost(phase, True, f"did not return within {limit_s:g} s")
        except (EOFError, OSError):
            lost = _Lost(phase, False, self._process.how_it_died())
        except BaseException:  # interrupted: its answer would be taken for the next job's
            self.end()
            raise
        self.end()
        raise lost


def _bad_problem(job: Job, reason: str) -> Evaluation:
    audit = Audit.failure("will_not_run", reason)
    verdict = Verdict.failed(Failure.of_problem(reason))
    return Evaluation(action=job.action, verdict=verdict, audit=audit if job.action == "audit" else None)
