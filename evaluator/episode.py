"""One episode's evaluator: builds off the device, then takes the device for one call."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.build import Build, BuildOrder, Goal
from kernelsweep.evaluator.records.device import DeviceInfo
from kernelsweep.evaluator.records.job import Action, Evaluation, Job
from kernelsweep.evaluator.records.settings import MAX_SOURCE_BYTES, EvalSettings
from kernelsweep.evaluator.records.verdict import Verdict
from kernelsweep.problems.record import Problem

MAX_LATE_BUILDS = 16
_WITHOUT_SOURCE = ("audit", "roofline")
_JUDGED = ("check", "measure", "submit")


class Workers(Protocol):
    """A builder and a station, in this process or behind Ray. Both raise HarnessError for our faults."""

    async def build(self, order: BuildOrder) -> Build: ...

    async def run(self, job: Job) -> Evaluation: ...


@runtime_checkable
class WorksAhead(Protocol):
    """Workers whose one station may stand idle during a build."""

    async def run_if_idle(self, job: Job) -> Evaluation | None: ...


class ProblemEvaluator(Protocol):
    """What an episode and its tools know of their EpisodeEvaluator, which may be in another process."""

    problem: Problem
    settings: EvalSettings
    device: DeviceInfo

    async def call(self, action: Action, source: str = "", options: Mapping[str, str] = {}) -> Evaluation: ...


class EpisodeEvaluator:
    def __init__(
        self, workers: Workers, problem: Problem, settings: EvalSettings, device: DeviceInfo
    ) -> None:
        self.problem = problem
        self.settings = settings
        self.device = device
        self._workers = workers
        self._answers: dict[tuple[object, ...], Evaluation] = {}
        self._late_requests: dict[str, list[dict[str, Any]]] = {}
        self._last_build: tuple[BuildOrder, Build] | None = None
        self._busy: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def call(self, action: Action, source: str = "", options: Mapping[str, str] = {}) -> Evaluation:
        """Calls may overlap. Those about one source take turns, so that it is built and measured once."""
        async with self._busy[source]:
            return await self._answer(action, source, options)

    async def _answer(self, action: Action, source: str, options: Mapping[str, str]) -> Evaluation:
        key = (action, source, *sorted(options.items()))
        if key in self._answers:
            free = {"repeated": True, "compiled": 0, "build_s": 0.0, "gpu_s": 0.0, "queue_s": 0.0}
            return self._answers[key].model_copy(update=free)
        job = Job(
            action=action, problem=self.problem, settings=self.settings, source=source, options=dict(options)
        )
        answer = await (self._workers.run(job) if action in _WITHOUT_SOURCE else self._build_and_run(job))
        self._keep(key, answer)
        return answer

    def remember(self, source: str, measured: Evaluation) -> None:
        """A measurement from before a resume, so that a stop gives no kernel a second draw."""
        self._keep((measured.action, source), measured)

    def _keep(self, key: tuple[object, ...], answer: Evaluation) -> None:
        untimed = (
            answer.action == "measure" and answer.ok and answer.verdict and answer.verdict.speedup is None
        )
        if not untimed:  # the device was busy, and may not be the next time
            self._answers[key] = answer

    async def _build_and_run(self, job: Job) -> Evaluation:
        if refusal := _refusal(job.source):
            return _failed(job, Build(failure="compile_error", error=refusal, cause="other"))
        reference = asyncio.ensure_future(self._compile_reference(job))
        built = asyncio.Event()
        ahead = asyncio.ensure_future(self._work_ahead(job, built))

        async def ready() -> bytes | None:
            cache = await reference
            built.set()
            await ahead
            return cache

        try:
            answer = await self._run_when_built(job, ready)
            return _with_time_of(ahead.result() if ahead.done() else [], answer)
        finally:
            reference.cancel()
            ahead.cancel()

    async def _work_ahead(self, job: Job, built: asyncio.Event) -> list[Evaluation]:
        """One workload's reference at a time, until the build is done. The real job reports any trouble."""
        done: list[Evaluation] = []
        if not (job.action in _JUDGED and self.device.kind.is_gpu and isinstance(self._workers, WorksAhead)):
            return done
        problem = job.problem if job.action == "submit" else job.problem.shown(job.settings.hold_back)
        with contextlib.suppress(HarnessError):
            for number in range(len(problem.workloads) or 1):
                part = job.model_copy(update={"source": "", "ahead": number})
                if built.is_set() or (answer := await self._workers.run_if_idle(part)) is None:
                    break
                done.append(answer)
                if not answer.ok:
                    break
        return done

    async def _run_when_built(self, job: Job, ready: Callable[[], Awaitable[bytes | None]]) -> Evaluation:
        late = self._late_requests.setdefault(job.source, [])
        spent = {"compiled": 0, "build_s": 0.0, "gpu_s": 0.0, "queue_s": 0.0}
        while True:
            build = await self._build(job.source, late)
            if build.failure:
                answer = _failed(job, build)
            elif job.action == "compile":
                answer = Evaluation(action="compile")
            else:
                answer = await self._workers.run(
                    job.model_copy(update={"build": build, "reference_cache": await ready()})
                )
            spent["compiled"] += build.compiled
            spent["build_s"] += build.build_s
            spent["gpu_s"] += answer.gpu_s
            spent["queue_s"] += build.queue_s + answer.queue_s
            if (request := answer.late_request) is None:
                break
            if request in late:
                raise HarnessError("the device asked twice for an extension that was already built")
            if len(late) == MAX_LATE_BUILDS:
                error = f"The submission keeps compiling as it runs: over {MAX_LATE_BUILDS} extensions."
                answer = _failed(job, Build(failure="compile_error", error=error, cause="other"))
                break
            late.append(request)
        return answer.model_copy(update={**spent, "build_path": build.build_path})

    async def _compile_reference(self, job: Job) -> bytes | None:
        if job.action != "submit" or not self.settings.compile_baseline:
            return None
        return await prepare_reference(self._workers, "reference", self.problem, self.settings, self.device)

    async def _build(self, source: str, late: list[dict[str, Any]]) -> Build:
        order = BuildOrder(
            problem=self.problem,
            source=source,
            settings=self.settings,
            arch=self.device.arch,
            late_requests=list(late),
            device=self.device if self.device.kind.is_gpu else None,
        )
        if self._last_build and self._last_build[0] == order:
            return self._last_build[1].model_copy(update={"compiled": 0, "build_s": 0.0, "queue_s": 0.0})
        build = await self._workers.build(order)
        self._last_build = (order, build)
        return build


async def prepare_reference(
    workers: Workers, goal: Goal, problem: Problem, settings: EvalSettings, device: DeviceInfo
) -> bytes | None:
    """A meta run, which the device can do without. What it leaves is shared, so the problem is trusted."""
    if not device.kind.is_gpu or settings.confine_problem:
        return None
    order = BuildOrder(
        problem=problem, source="", settings=settings, arch=device.arch, device=device, goal=goal
    )
    with contextlib.suppress(HarnessError):
        return (await workers.build(order)).jit_cache
    return None


def _with_time_of(earlier: Sequence[Evaluation], answer: Evaluation) -> Evaluation:
    steps: Counter[str] = Counter()
    for each in (*earlier, answer):
        steps.update(each.steps_s)
    gpu_s = sum(each.gpu_s for each in (*earlier, answer))
    return answer.model_copy(update={"gpu_s": gpu_s, "steps_s": dict(steps)})


def _refusal(source: str) -> str | None:
    try:
        size = len(source.encode())
    except UnicodeEncodeError as error:
        return f"The submission is not valid Unicode text: {error}."
    if size > MAX_SOURCE_BYTES:
        return f"The submission has {size:,} bytes; the limit is {MAX_SOURCE_BYTES:,}."
    return None


def _failed(job: Job, build: Build) -> Evaluation:
    assert build.failure
    counts = None if build.failure == "bad_problem" else False
    verdict = Verdict(
        status=build.failure,
        error=build.error,
        cause=build.cause,
        source_correct=counts,
        kernelbench_correct=None if job.problem.adapter else counts,
    )
    return Evaluation(action=job.action, verdict=verdict)
