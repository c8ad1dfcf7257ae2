"""The way to a verdict that every door shares: audit the problem and build the kernel, then judge."""

import asyncio
import dataclasses
from collections.abc import Mapping
from typing import Protocol

from kernelsweep.evaluator.backends.backend import BACKENDS
from kernelsweep.evaluator.episode import EpisodeEvaluator, Workers, WorksAhead, prepare_reference
from kernelsweep.evaluator.memo import Memo
from kernelsweep.evaluator.records.audit import Audit
from kernelsweep.evaluator.records.base import BadProblem, HarnessError
from kernelsweep.evaluator.records.build import Build, BuildOrder
from kernelsweep.evaluator.records.device import DeviceInfo
from kernelsweep.evaluator.records.job import Action, Evaluation, Job
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.records.verdict import Failure, Verdict
from kernelsweep.problems.record import Problem

MOST_IN_FLIGHT = 256  # calls, so that built libraries do not pile up while they wait for the device
_MAY_BE_THE_MACHINE = ("compile_error", "crashed")
_KEPT_AUDITS = 4096
_KEPT_BUILDS = 64  # each holds its libraries


class Machines(Workers, Protocol):
    """This machine, or a cluster."""

    async def device(self, device_type: str) -> DeviceInfo: ...


class AuditedEvaluator:
    """For any number of problems and callers, on one event loop. It raises only HarnessError."""

    def __init__(self, machines: Machines) -> None:
        self._machines = machines
        self._workers = _RecentBuilds(machines)
        self._audits: Memo[Audit] = Memo(_KEPT_AUDITS)
        self._proven: Memo[None] = Memo(len(BACKENDS))

    async def audit(self, problem: Problem, settings: EvalSettings) -> Audit:
        job = Job(action="audit", problem=problem, settings=settings)
        key = (problem.digest, repr(dataclasses.replace(settings, seed=None)))
        return await self._audits.get(key, lambda: self._audit(job))

    async def call(
        self,
        action: Action,
        problem: Problem,
        source: str,
        settings: EvalSettings,
        options: Mapping[str, str] = {},
    ) -> Evaluation:
        """Unlike an episode's calls, one that is repeated is judged again."""
        try:
            answer = await self._judge(action, problem, source, settings, options)
        except BadProblem as error:
            return Evaluation(action=action, verdict=Verdict.failed(Failure.of_problem(str(error))))
        if answer.verdict and answer.verdict.status in _MAY_BE_THE_MACHINE:
            await self.prove(settings.backend)
        return answer

    async def prove(self, backend: str) -> None:
        """Builds and runs a kernel that is known to be good, once. Raises HarnessError if it fails here."""
        await self._proven.get(backend, lambda: self._prove(EvalSettings(backend=backend, trials=1)))

    async def _judge(
        self,
        action: Action,
        problem: Problem,
        source: str,
        settings: EvalSettings,
        options: Mapping[str, str],
    ) -> Evaluation:
        """The build need not wait for the audit. The device does."""
        device, usable = await self._machines.device(settings.device_type), asyncio.Event()
        evaluator = EpisodeEvaluator(_Gated(self._workers, self._machines, usable), problem, settings, device)
        judging = asyncio.ensure_future(evaluator.call(action, source, options))
        try:
            if not (audit := await self.audit(problem, settings)).usable:
                raise BadProblem(audit.reason)
            usable.set()
            return await judging
        finally:
            if not judging.cancel() and not judging.cancelled():
                judging.exception()  # or asyncio would log one that the audit's has overtaken

    async def _prove(self, settings: EvalSettings) -> None:
        problem, source = BACKENDS[settings.backend].known_good(settings)
        device = await self._machines.device(settings.device_type)
        evaluator = EpisodeEvaluator(
            self._workers, Problem(name="known_good", source=problem), settings, device
        )
        verdict = (await evaluator.call("check", source)).verdict
        if verdict and verdict.status != "correct":
            raise HarnessError(
                f"the {settings.backend} backend does not work on {device.name}: a known-good kernel "
                f"ends as {verdict.status}. `kernelsweep doctor` may say why.\n{verdict.error}"
            )

    async def _audit(self, job: Job) -> Audit:
        device = await self._machines.device(job.settings.device_type)
        await prepare_reference(self._machines, "weights", job.problem, job.settings, device)
        try:
            answer = await self._machines.run(job)
        except BadProblem as error:
            return Audit.failure("will_not_run", str(error))
        assert answer.audit
        return answer.audit


class _Gated:
    """Builds at once, and gives the device nothing until the gate is open."""

    def __init__(self, workers: Workers, machines: Machines, gate: asyncio.Event) -> None:
        self._workers, self._machines, self._gate = workers, machines, gate

    async def build(self, order: BuildOrder) -> Build:
        return await self._workers.build(order)

    async def run(self, job: Job) -> Evaluation:
        await self._gate.wait()
        return await self._workers.run(job)

    async def run_if_idle(self, job: Job) -> Evaluation | None:
        await self._gate.wait()
        return await self._machines.run_if_idle(job) if isinstance(self._machines, WorksAhead) else None


class _RecentBuilds:
    """Even with every library in the disk's cache, a build imports the submission in a new process."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._builds: Memo[Build] = Memo(_KEPT_BUILDS, keep=lambda build: not build.failure)

    async def build(self, order: BuildOrder) -> Build:
        key = order.model_dump_json()
        repeated = key in self._builds
        build = await self._builds.get(key, lambda: self._workers.build(order))
        return build.model_copy(update={"compiled": 0, "build_s": 0.0, "queue_s": 0.0}) if repeated else build

    async def run(self, job: Job) -> Evaluation:
        return await self._workers.run(job)
