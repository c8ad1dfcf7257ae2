"""What a journal adds up to."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from pydantic import Field

from kernelsweep.agents.events import (
    Event,
    Failed,
    Finished,
    Imported,
    Regraded,
    Reply,
    StopReason,
    ToolResult,
    Trimmed,
)
from kernelsweep.evaluator.records.audit import Audit
from kernelsweep.evaluator.records.base import Record
from kernelsweep.evaluator.records.job import Evaluation
from kernelsweep.evaluator.records.profile import Profile
from kernelsweep.evaluator.records.verdict import Verdict

UNFINISHED = ("pending", "in_progress", "error")

_Number = TypeVar("_Number", int, float)


class Effort(Record):
    """Tokens and cost are None if any reply's are unknown, or if there was no reply."""

    turns: int = 0
    tool_calls: int = 0
    tokens_in: int | None = None
    tokens_out: int | None = None
    tokens_cached: int | None = None
    tokens_reasoning: int | None = None
    cost_usd: float | None = None
    llm_s: float = 0.0
    llm_wait_s: float = 0.0
    build_s: float = 0.0
    gpu_s: float = 0.0
    queue_s: float = 0.0


class Outcome(Effort):
    status: str = "pending"
    error: str | None = None
    error_cause: str | None = None  # only with the status `error`
    stop_reason: StopReason | None = None
    truncated: bool = False
    context_trimmed: bool = False
    imported: bool = False
    kernel_code: str | None = None
    verdict: Verdict | None = None  # the latest
    earlier_verdicts: list[Verdict] = Field(default_factory=list)  # that regrading replaced, oldest first
    profile: Profile | None = None
    build_path: str | None = None
    first_correct_turn: int | None = None  # of the first kernel that passed a check or the final judgement
    started_at: float | None = None
    wall_s: float | None = None

    @property
    def finished(self) -> bool:
        return self.status not in UNFINISHED


def fold(events: Sequence[Event]) -> Outcome:
    if not events:
        return Outcome()
    fields = {**dict(effort(events)), "status": "in_progress", "started_at": events[0].at}
    for event in events:
        if isinstance(event, Trimmed):
            fields["context_trimmed"] = True
        elif isinstance(event, ToolResult) and passed(event):
            fields.setdefault("first_correct_turn", event.turn)
        elif isinstance(event, Imported):
            fields.update(imported=True, kernel_code=event.kernel_code)
            _judge(fields, Evaluation(action="submit", verdict=event.verdict))
            if event.kernel_code is not None and event.verdict is None:
                fields["status"] = "pending"
        elif isinstance(event, Finished):
            truncated = event.stop_reason not in ("submitted", "bad_problem")
            fields.update(kernel_code=event.kernel_code, stop_reason=event.stop_reason, truncated=truncated)
            _judge(fields, event.evaluation or Evaluation(action="submit"))
        elif isinstance(event, Regraded):
            _judge(fields, event.evaluation)
    if not fields.get("imported"):
        fields["wall_s"] = max(event.elapsed_s for event in events)
    if fields["status"] == "in_progress" and isinstance(events[-1], Failed):
        fields.update(status="error", error=events[-1].error, error_cause=events[-1].cause)
    return Outcome(**fields)


def _judge(fields: dict[str, Any], evaluation: Evaluation) -> None:
    if replaced := fields.get("verdict"):
        fields.setdefault("earlier_verdicts", []).append(replaced)
    verdict = evaluation.verdict
    fields.update(verdict=verdict, profile=evaluation.profile, build_path=evaluation.build_path)
    fields.update(status=verdict.status if verdict else "no_submission", error=verdict and verdict.error)


def effort(events: Sequence[Event]) -> Effort:
    """Of a whole journal, or of one turn's events. Regrading is no part of an episode's effort."""
    replies = [event for event in events if isinstance(event, Reply)]
    spent = evaluations(events)
    return Effort(
        turns=len(replies),
        tool_calls=sum(isinstance(event, ToolResult) for event in events),
        tokens_in=_total(reply.tokens_in for reply in replies),
        tokens_out=_total(reply.tokens_out for reply in replies),
        tokens_cached=_total(reply.tokens_cached for reply in replies),
        tokens_reasoning=_total(reply.tokens_reasoning for reply in replies),
        cost_usd=_total(reply.cost_usd for reply in replies),
        llm_s=sum(reply.llm_s for reply in replies),
        llm_wait_s=sum(reply.wait_s for reply in replies),
        build_s=sum(evaluation.build_s for evaluation in spent),
        gpu_s=sum(evaluation.gpu_s for evaluation in spent),
        queue_s=sum(evaluation.queue_s for evaluation in spent),
    )


def evaluations(events: Sequence[Event]) -> list[Evaluation]:
    """Each call that the episode made to its evaluator, once."""
    return [
        event.evaluation
        for event in events
        if isinstance(event, ToolResult | Finished)
        and event.evaluation
        and not (isinstance(event, Finished) and event.stop_reason in ("submitted", "bad_problem"))
    ]


def passed(result: ToolResult) -> bool:
    evaluation = result.evaluation
    return evaluation is not None and evaluation.action in ("check", "submit") and evaluation.ok


def bad_problem(reason: str) -> Finished:
    """The end of an episode whose reference cannot be used. It may be a journal's only event."""
    verdict = Verdict(status="bad_problem", error=reason)
    return Finished(stop_reason="bad_problem", evaluation=Evaluation(action="audit", verdict=verdict))


def unusable_because(audit: Audit) -> str:
    return " ".join(finding.evidence for finding in audit.findings if finding.fatal)


def _total(values: Iterable[_Number | None]) -> _Number | None:
    listed = list(values)
    known = [value for value in listed if value is not None]
    return sum(known) if known and len(known) == len(listed) else None
