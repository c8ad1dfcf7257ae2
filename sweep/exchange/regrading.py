"""Judging a run's stored submissions again, on this machine. No model is asked anything."""

import asyncio
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from kernelsweep.agents.events import Regraded
from kernelsweep.agents.history import History
from kernelsweep.agents.outcome import Outcome, fold
from kernelsweep.evaluator.audited import AuditedEvaluator
from kernelsweep.evaluator.build.toolchain import require_toolchain
from kernelsweep.evaluator.local import LocalWorkers
from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.job import Evaluation
from kernelsweep.evaluator.records.rules import RULES_VERSION
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.sweep.config.validation import build
from kernelsweep.sweep.exchange.stored import StoredEpisode, stored_episodes
from kernelsweep.sweep.store.directory import RunDirectory

_ATTEMPTS = 2


@dataclass(frozen=True)
class Task:
    episode: StoredEpisode  # without its history, which is large
    regrades: list[Regraded]
    settings: EvalSettings

    def passes(self, device: str) -> int:
        """How many times in a row it has just been regraded in this way."""
        wanted = (asdict(self.settings), device, RULES_VERSION)
        alike = (
            (event.settings, event.device and event.device.name, event.rules_version) == wanted
            for event in reversed(self.regrades)
        )
        return sum(itertools.takewhile(bool, alike))


@dataclass(frozen=True)
class Change:
    episode: StoredEpisode  # as it was before
    after: Outcome | None  # None after a fault of ours, which leaves the old verdict standing
    fault: str | None = None


Progress = Callable[[Change, int, int], None]  # with how many are done, and of how many


def plan_regrade(run: RunDirectory, overrides: Mapping[str, Any]) -> list[Task]:
    """Overrides apply to the settings that each variant was planned with.

    Episodes that submitted nothing take part too. Left behind on the old device or precision, they would
    drop out of the new figures' denominators. An imported success whose kernel is lost keeps its verdict.
    """
    settings = {
        name: build(EvalSettings, {**asdict(variant.eval_settings()), **overrides})
        for name, variant in run.plan.config.variants.items()
    }
    return [
        Task(replace(episode, history=History()), episode.history.regrades, settings[episode.planned.variant])
        for episode in stored_episodes(run)
        if episode.outcome.kernel_code is not None
        or (
            episode.outcome.finished
            and episode.outcome.stop_reason != "bad_problem"
            and episode.outcome.status != "correct"
        )
    ]


def regrade(run: RunDirectory, tasks: Sequence[Task], progress: Progress) -> list[Change]:
    for backend in sorted({task.settings.backend for task in tasks}):
        require_toolchain(backend)
    try:
        with LocalWorkers() as workers:
            return asyncio.run(_Pass(run, workers, tasks, progress).play())
    finally:
        run.tables().repair()


class _Pass:
    def __init__(
        self, run: RunDirectory, workers: LocalWorkers, tasks: Sequence[Task], progress: Progress
    ) -> None:
        self._run, self._evaluator, self._progress = run, AuditedEvaluator(workers), progress
        self._devices = {
            kind: workers.station(kind).info() for kind in {t.settings.device_type for t in tasks}
        }
        # What an interrupted pass left undone, or else all: so one command resumes, and then repeats.
        passes = [task.passes(self._devices[task.settings.device_type].name) for task in tasks]
        fewest = min(passes, default=0)
        self._tasks = [task for task, count in zip(tasks, passes, strict=True) if count == fewest]
        self._episodes = {episode.episode_id: episode for episode in run.plan.episodes}
        # Enough to keep every compiler busy, and few enough that built libraries do not pile up in memory.
        self._in_flight = asyncio.Semaphore(2 * (os.cpu_count() or 1))
        self._done = itertools.count(1)

    async def play(self) -> list[Change]:
        return await asyncio.gather(*map(self._regrade, self._tasks))

    async def _regrade(self, task: Task) -> Change:
        async with self._in_flight:
            for _ in range(_ATTEMPTS):
                try:
                    evaluation = await self._judge(task)
                except HarnessError as error:
                    change = Change(task.episode, None, str(error))
                    continue
                device = self._devices[task.settings.device_type]
                event = Regraded(evaluation=evaluation, device=device, settings=asdict(task.settings))
                self._run.journals.append(task.episode.planned.episode_id, event)
                change = Change(task.episode, fold([event]))
                break
        self._progress(change, next(self._done), len(self._tasks))
        return change

    async def _judge(self, task: Task) -> Evaluation:
        planned, outcome = task.episode.planned, task.episode.outcome
        audit = await self._evaluator.audit(planned.problem, task.settings)
        if outcome.imported:  # it had no preflight, and its rows get the problem's notes from here
            self._run.save_audit(self._episodes[planned.episode_id], audit)
        if outcome.kernel_code is None and audit.usable:
            return Evaluation(action="submit")
        return await self._evaluator.call("submit", planned.problem, outcome.kernel_code or "", task.settings)
