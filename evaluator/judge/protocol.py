"""What a station and its judge say to each other. Both are trusted, so these travel as pickles."""

from dataclasses import dataclass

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
