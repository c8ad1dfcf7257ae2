"""The evaluator as one episode sees it: one problem, and no call paid for twice."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from typing import Protocol

from kernelsweep.evaluator.evaluator import AsyncEvaluator, BuildHistory
from kernelsweep.evaluator.records.device import DeviceInfo
from kernelsweep.evaluator.records.job import Action, Evaluation, Job
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.problems.record import Problem


class ProblemEvaluator(Protocol):
    """What an episode and its tools know of their EpisodeEvaluator, which may be in another process."""

    problem: Problem
    settings: EvalSettings
    device: DeviceInfo

    async def call(self, action: Action, source: str = "", options: Mapping[str, str] = {}) -> Evaluation: ...


class EpisodeEvaluator:
    """For a problem that has passed its audit. `pinned_by` names the episode, if it has pinned a device."""

    def __init__(
        self,
        evaluator: AsyncEvaluator,
        problem: Problem,
        settings: EvalSettings,
        device: DeviceInfo,
        pinned_by: str | None = None,
    ) -> None:
        self.problem, self.settings, self.device = problem, settings, device
        self._evaluator, self._pinned_by = evaluator, pinned_by
        self._answers: dict[tuple[object, ...], Evaluation] = {}
        self._histories: dict[str, BuildHistory] = defaultdict(BuildHistory)
        self._busy: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def call(self, action: Action, source: str = "", options: Mapping[str, str] = {}) -> Evaluation:
        """Calls may overlap. Those about one source take turns, so that it is built and measured once."""
        key = (action, source, *sorted(options.items()))
        async with self._busy[source]:
            if key in self._answers:
                free = {"repeated": True, "compiled": 0, "build_s": 0.0, "gpu_s": 0.0, "queue_s": 0.0}
                return self._answers[key].model_copy(update=free)
            job = Job(
                action=action,
                problem=self.problem,
                settings=self.settings,
                source=source,
                options=dict(options),
                pinned_by=self._pinned_by,
            )
            answer = await self._evaluator.judge(job, self.device, self._histories[source])
            self._keep(key, answer)
            return answer

    def remember(self, source: str, measured: Evaluation) -> None:
        """Takes a measurement from before a resume, so that no kernel gets a second chance at a good time."""
        self._keep((measured.action, source), measured)

    def _keep(self, key: tuple[object, ...], answer: Evaluation) -> None:
        untimed = (
            answer.action == "measure" and answer.ok and answer.verdict and answer.verdict.speedup is None
        )
        if not untimed:  # the device was too busy to time it, and may be free the next time
            self._answers[key] = answer
