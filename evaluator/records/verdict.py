"""The judge's decision on one submission."""

from typing import Literal, Self

from pydantic import computed_field, model_validator

from kernelsweep.evaluator.records.base import Record

Status = Literal["correct", "incorrect", "compile_error", "crashed", "timeout", "rejected", "bad_problem"]
Severity = Literal["reject", "review", "note"]


class Flag(Record):
    name: str
    severity: Severity
    evidence: str


class Verdict(Record):
    """What was not measured is None. Times are medians unless their name says otherwise."""

    status: Status
    error: str | None = None
    cause: str | None = None  # why it is not correct, in a few words that many verdicts share
    flag_details: list[Flag] = []
    kernelbench_correct: bool | None = None
    trials: int | None = None
    seed: int | None = None

    kernel_time_us: float | None = None
    kernel_time_mean_us: float | None = None
    kernel_time_std_us: float | None = None
    kernel_time_count: int | None = None
    ref_time_us: float | None = None
    ref_time_mean_us: float | None = None
    ref_time_std_us: float | None = None
    ref_time_count: int | None = None
    ref_compile_time_us: float | None = None
    speedup: float | None = None
    speedup_ci_low: float | None = None
    speedup_ci_high: float | None = None
    speedup_vs_compile: float | None = None
    sol_score: float | None = None
    energy_j: float | None = None

    kernel_launches: int | None = None
    ref_launches: int | None = None
    kernel_copies: int | None = None
    ref_copies: int | None = None
    fusion_ratio: float | None = None
    custom_time_share: float | None = None
    peak_memory_bytes: int | None = None
    ref_peak_memory_bytes: int | None = None

    max_abs_err: float | None = None
    mean_abs_err: float | None = None
    max_rel_err: float | None = None

    device: str | None = None
    driver: str | None = None
    torch_version: str | None = None
    backend_version: str | None = None
    tf32: bool | None = None
    device_shared: bool | None = None
    containment: str | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def flags(self) -> list[str]:
        return [flag.name for flag in self.flag_details]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def flagged(self) -> bool:
        return any(flag.severity != "note" for flag in self.flag_details)

    @model_validator(mode="after")
    def _only_correct_scores(self) -> Self:
        scores = (self.speedup, self.speedup_vs_compile, self.sol_score)
        if self.status != "correct" and any(score is not None for score in scores):
            raise ValueError(f"a verdict of {self.status} cannot hold a speedup or a SOL score")
        return self
