"""What a station and its judge say to each other. These travel as pickles, except from a confined judge."""

from dataclasses import dataclass

from kernelsweep.evaluator.build.cache import digest
from kernelsweep.evaluator.judge.supervision import Phase
from kernelsweep.evaluator.records.device import DeviceInfo
from kernelsweep.evaluator.records.job import Evaluation, Job


@dataclass(frozen=True)
class Order:
    job: Job
    # Alterations of the inputs that have killed a judge on this problem.
    barred_transforms: frozenset[str]


@dataclass(frozen=True)
class Outcome:
    """One of the first four is set."""

    evaluation: Evaluation | None = None
    harness_error: str | None = None
    bad_problem: str | None = None
    bar_transform: str | None = None
    judge_lost: bool = False  # its context is unusable, so it exits


Report = DeviceInfo | Outcome | Phase | None  # all that a judge says


def tenant_of(job: Job) -> str | None:
    """Jobs with equal tenants may share a confined judge. None for a trusted problem.

    The limits are part of it, so that one caller's short timeout cannot spoil another's baseline.
    """
    settings = job.settings
    if not settings.confine_problem:
        return None
    return digest(job.problem.digest, settings.timeout_s, settings.timing_budget_s, settings.memory_limit_gb)
