"""Judging a run's stored submissions again. No model is asked anything."""

import asyncio
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from kernelsweep.agents.events import Regraded
from kernelsweep.agents.history import History
from kernelsweep.agents.outcome import Outcome, fold
from kernelsweep.evaluator.build.toolchain import require_toolchain
from kernelsweep.evaluator.evaluator import MOST_IN_FLIGHT, AsyncEvaluator
from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.device import DeviceInfo
from kernelsweep.evaluator.records.job import Evaluation
from kernelsweep.evaluator.records.rules import RULES_VERSION
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.sweep.cluster.opening import workers_at
from kernelsweep.sweep.config.validation import build
from kernelsweep.sweep.exchange.stored import StoredEpisode, stored_episodes
from kernelsweep.sweep.store.directory import RunDirectory


@dataclass(frozen=True)
class RegradeTask:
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
    after: Outcome | None  # None after a fault of ours, which leaves the old verdict in place
    fault: str | None = None


Progress = Callable[[Change, int, int], None]  # with how many are done, and of how many


def plan_regrade(run: RunDirectory, overrides: Mapping[str, Any]) -> list[RegradeTask]:
    """Overrides apply to the settings that each variant was planned with.

    Episodes that submitted nothing take part too. Left behind on the old device or precision, they would
    drop out of the new figures' denominators. An imported success whose kernel is lost keeps its verdict.
    """
    settings = {
        name: build(EvalSettings, {**asdict(variant.eval_settings()), **overrides})
        for name, variant in run.plan.config.variants.items()
    }
    return [
        RegradeTask(
            replace(episode, history=History()), episode.history.regrades, settings[episode.planned.variant]
        )
        for episode in stored_episodes(run)
        if episode.outcome.kernel_code is not None
        or (
            episode.outcome.finished
            and episode.outcome.stop_reason != "bad_problem"
            and episode.outcome.status != "correct"
        )
    ]


def regrade(
    run: RunDirectory, tasks: Sequence[RegradeTask], progress: Progress, address: str | None = None
) -> list[Change]:
    """On the Ray cluster at `address`, or else on this machine."""
    variants = list({task.settings.backend: task.settings for task in tasks}.values())
    for settings in () if address else variants:  # a cluster's builders check their own nodes
        require_toolchain(settings.backend)

    async def play() -> list[Change]:
        async with workers_at(address, variants) as workers:
            evaluator = AsyncEvaluator(workers)
            devices = {each.device_type: await evaluator.device(each.device_type) for each in variants}
            return await _RegradePass(run, evaluator, devices, tasks, progress).play()

    try:
        return asyncio.run(play())
    finally:
        run.tables().repair()


class _RegradePass:
    def __init__(
        self,
        run: RunDirectory,
        evaluator: AsyncEvaluator,
        devices: Mapping[str, DeviceInfo],
        tasks: Sequence[RegradeTask],
        progress: Progress,
    ) -> None:
        self._run, self._evaluator, self._devices, self._progress = run, evaluator, devices, progress
        # What an interrupted pass left undone, or else all: so one command resumes, and then repeats.
        passes = [task.passes(self._devices[task.settings.device_type].name) for task in tasks]
        fewest = min(passes, default=0)
        self._tasks = [task for task, count in zip(tasks, passes, strict=True) if count == fewest]
        self._episodes = {episode.episode_id: episode for episode in run.plan.episodes}
        self._in_flight = asyncio.Semaphore(MOST_IN_FLIGHT)
        self._done = itertools.count(1)

    async def play(self) -> list[Change]:
        return await asyncio.gather(*map(self._regrade, self._tasks))

    async def _regrade(self, task: RegradeTask) -> Change:
        async with self._in_flight:
            try:
                evaluation = await self._judge(task)
            except HarnessError as error:
                change = Change(task.episode, None, str(error))
            else:
                device = self._devices[task.settings.device_type]
                event = Regraded(evaluation=evaluation, device=device, settings=asdict(task.settings))
                self._run.journals.append(task.episode.planned.episode_id, event)
                change = Change(task.episode, fold([event]))
        self._progress(change, next(self._done), len(self._tasks))
        return change

    async def _judge(self, task: RegradeTask) -> Evaluation:
        planned, outcome = task.episode.planned, task.episode.outcome
        audit = await self._evaluator.audit(planned.problem, task.settings)
        if outcome.imported:  # it had no preflight, and its rows get the problem's notes from here
            self._run.save_audit(self._episodes[planned.episode_id], audit)
        if outcome.kernel_code is None and audit.usable:
            return Evaluation(action="submit")
        return await self._evaluator.call("submit", planned.problem, outcome.kernel_code or "", task.settings)
