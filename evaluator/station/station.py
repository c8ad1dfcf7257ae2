"""Owns one device, through a judge process that it watches and replaces. Imports no torch."""

import contextlib
import os
import threading
import time

import pynvml
from cachetools import LRUCache

from kernelsweep.evaluator.judge.supervision import CHECKING_AN_ANSWER
from kernelsweep.evaluator.records.audit import Audit
from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.device import CPU, GPU, DeviceInfo
from kernelsweep.evaluator.records.job import Evaluation, Job
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.records.verdict import Failure, Verdict
from kernelsweep.evaluator.station.judge_handle import JudgeHandle, JudgeLost
from kernelsweep.evaluator.station.protocol import FillDeviceCaches, JobEnded, RunJob, SpareAtRest, tenant_of
from kernelsweep.evaluator.station.spares import SpareJudges
from kernelsweep.evaluator.workers import WorkersUnusable

_MOST_BARRED = 64  # more than there are transforms; a confined judge could name new ones for ever
_KEPT_BARRED = 4096  # problems
_KEPT_NOTES_CHARS = 64 << 20


def default_device_type() -> str:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return CPU.type
    try:
        pynvml.nvmlInit()
        return GPU.type if pynvml.nvmlDeviceGetCount() else CPU.type
    except pynvml.NVMLError:
        return CPU.type


class Station:
    """One job at a time, on the CPU or a GPU: the first visible, or `card` as in CUDA_VISIBLE_DEVICES.

    Trusted problems share one judge. A confined problem, a tenant, gets a judge of its own, which is gone
    before another's job begins. So whatever a tenant does to its judge reaches only its own verdicts.
    A job with `cards` gets a judge of its own too, once the stations of the other cards have vacated them.
    """

    def __init__(self, device_type: str, card: str | None = None) -> None:
        self._device_type, self._card = device_type, card
        self._lock = threading.Lock()
        self._closed = False
        self._info: DeviceInfo | None = None
        self._barred = LRUCache[str, set[str]](_KEPT_BARRED)
        self._notes = LRUCache[str | None, str](_KEPT_NOTES_CHARS, getsizeof=len)  # by tenant
        self._spares = SpareJudges(device_type)
        self._waited_s = 0.0  # in this job, for spares
        self._tenant: str | None = None
        self._judge = JudgeHandle(device_type, card=card)
        self._judge.open()

    def info(self) -> DeviceInfo:
        if self._info is None:
            with self._lock:
                ready = self._judge_for(None).ready()
                self._info, self._card = ready.info, ready.card or self._card
        return self._info

    def opens(self) -> bool:
        """Whether a trusted judge can open the device, which no problem or setting can prevent."""
        with self._lock, contextlib.suppress(HarnessError):
            self._judge_for(None).ready()
            return True
        return False

    def run(self, job: Job) -> Evaluation:
        """Its `gpu_s` counts every card, and not the starting of judges, which is not the job's doing."""
        if job.settings.device_type != self._device_type:
            raise HarnessError(
                f"the {job.settings.backend} backend cannot run on a {self._device_type} device"
            )
        with self._lock:
            if job.cards:
                self._end_judges()
            try:
                self._info = self._judge_for(job).ready().info
                started, self._waited_s = time.perf_counter(), 0.0
                answer = self._run(job)
                busy_s = time.perf_counter() - started - self._waited_s
                return answer.model_copy(update={"gpu_s": busy_s * (len(job.cards) or 1)})
            finally:
                if job.cards:
                    self._end_judges()

    def vacate(self) -> str:
        """Leaves its card to another station, until its own next job. Only after `info`. Names the card."""
        with self._lock:
            self._end_judges()
            return self._card or ""

    def close(self) -> None:
        """From any thread. A job in flight ends with a HarnessError."""
        self._closed = True
        while not self._lock.acquire(timeout=0.05):
            self._judge.kill()
            self._spares.kill()
        try:
            self._end_judges()
        finally:
            self._lock.release()

    def _end_judges(self) -> None:
        self._judge.end()
        self._spares.end()

    def _run(self, job: Job) -> Evaluation:
        """Runs it again only to learn whether the problem is to blame. Our own faults are raised at once."""
        tenant, crashes = tenant_of(job), 0
        barred = self._barred.setdefault(tenant or job.problem.digest, set())
        while True:
            judge = self._judge_for(job)
            judge.ready()
            try:
                ended = judge.serve(
                    RunJob(job, frozenset(barred), self._notes.get(tenant)), self._await_spares
                )
            except JudgeLost as lost:
                if lost.phase is None:
                    raise HarnessError(f"the judge {lost.how}") from None
                crashes += 1
                if crashes == 1 and not lost.hung:  # it may have been killed from outside
                    continue
                reason = f"The reference {lost.how} while {lost.phase.what}."
                ended = JobEnded(bad_problem=reason, bar_transform=lost.phase.transform)
            if ended.judge_lost:
                judge.end()
            if ended.notes:
                self._notes[tenant] = ended.notes
            if ended.bar_transform == CHECKING_AN_ANSWER:
                said = f"The problem's checker cannot take this output. {ended.bad_problem}"
                return Evaluation(
                    action=job.action, verdict=Verdict.failed(Failure("incorrect", "other", said))
                )
            if ended.bar_transform and ended.bar_transform not in barred and len(barred) < _MOST_BARRED:
                barred.add(ended.bar_transform)
            elif ended.evaluation:
                return ended.evaluation.model_copy(update={"steps_s": ended.steps_s})
            elif ended.bad_problem:
                return _bad_problem(job, ended.bad_problem)
            else:
                raise HarnessError(ended.harness_error)

    def _judge_for(self, job: Job | None) -> JudgeHandle:
        if self._closed:
            raise WorkersUnusable("the station is closed")
        tenant = tenant_of(job) if job else None
        if job and job.cards:
            if not self._judge.alive:
                self._judge.end()
                self._judge = JudgeHandle(
                    self._device_type, job.settings if tenant else None, ",".join(job.cards)
                )
        elif tenant != self._tenant or not self._judge.alive:
            if job and tenant and not self._tenant and self._judge.alive:
                with contextlib.suppress(HarnessError, JudgeLost):  # it only saves time
                    self._card = self._judge.ready().card or self._card
                    self._judge.serve(FillDeviceCaches(job.settings), self._await_spares)
            self._judge.kill()
            self._judge = (
                self._next_confined_judge(job.settings) if job and tenant else self._next_trusted_judge()
            )
            self._tenant = tenant
        return self._judge

    def _next_trusted_judge(self) -> JudgeHandle:
        self._end_judges()
        return JudgeHandle(self._device_type, card=self._card)

    def _next_confined_judge(self, settings: EvalSettings) -> JudgeHandle:
        try:
            spare = self._spares.take(settings)
            if self._tenant:  # from the second tenant on, since one alone has no use for spares
                self._spares.fill(settings, self._card)
        finally:
            self._judge.end()
        return spare or JudgeHandle(self._device_type, settings, self._card)

    def _await_spares(self) -> SpareAtRest:
        asked = time.perf_counter()
        processes = self._spares.wait_until_at_rest()
        self._waited_s += time.perf_counter() - asked
        return SpareAtRest(processes)


def _bad_problem(job: Job, reason: str) -> Evaluation:
    audit = Audit.failure("will_not_run", reason)
    verdict = Verdict.failed(Failure.of_problem(reason))
    return Evaluation(action=job.action, verdict=verdict, audit=audit if job.action == "audit" else None)
