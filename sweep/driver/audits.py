"""Each reference is audited once, before any token is spent on it."""

import asyncio

from kernelsweep.evaluator.records.audit import Audit, Finding
from kernelsweep.evaluator.records.base import BadProblem, HarnessError
from kernelsweep.evaluator.records.job import Job
from kernelsweep.sweep.cluster.pools import Pools
from kernelsweep.sweep.cluster.remote import Background, Notify
from kernelsweep.sweep.plan import Episode
from kernelsweep.sweep.store.directory import RunDirectory


class Audits:
    """An audit runs when its first episode is due, so that the device's time overlaps the models'."""

    def __init__(self, run: RunDirectory, pools: Pools, notify: Notify, tasks: Background) -> None:
        self._run, self._pools, self._notify, self._tasks = run, pools, notify, tasks
        self._running: dict[str, asyncio.Task[Audit | HarnessError]] = {}

    async def of(self, episode: Episode) -> Audit:
        if known := self._run.audit(episode):
            return known
        name = self._run.audit_name(episode)
        if name not in self._running:
            self._running[name] = self._tasks.start(self._audit(episode))
        found = await asyncio.shield(self._running[name])
        if isinstance(found, HarnessError):
            self._running.pop(name, None)  # a later episode tries again
            raise found
        return found

    async def _audit(self, episode: Episode) -> Audit | HarnessError:
        settings = self._run.plan.config.variants[episode.variant].eval_settings()
        job = Job(action="audit", problem=episode.problem, settings=settings)
        try:
            answer = await self._pools.workers(settings.device_type).run(job)
            audit = answer.audit or _unusable(answer.verdict.error if answer.verdict else None)
        except BadProblem as error:
            audit = _unusable(str(error))
        except HarnessError as error:
            return error
        await asyncio.to_thread(self._run.save_audit, episode, audit)
        if not audit.usable:
            reason = next(finding.evidence for finding in audit.findings if finding.fatal)
            self._notify(f"{episode.problem.name} is a bad_problem in {episode.variant}: {reason}")
        return audit


def _unusable(reason: str | None) -> Audit:
    evidence = reason or "The reference cannot be run."
    return Audit(findings=[Finding(name="does_not_run", fatal=True, evidence=evidence)])
