"""One episode's rows, from its place in the plan and its journal."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from kernelsweep import __version__
from kernelsweep.agents.events import (
    Event,
    Finished,
    Imported,
    Message,
    Notice,
    Regraded,
    Reply,
    Started,
    ToolResult,
)
from kernelsweep.agents.outcome import Outcome, effort, fold
from kernelsweep.analysis.causes import cause_of
from kernelsweep.analysis.reviews import Review
from kernelsweep.analysis.tables.planned import PlannedEpisode
from kernelsweep.analysis.tables.schema import FORMAT_VERSION
from kernelsweep.evaluator.records.job import Evaluation

Row = dict[str, Any]


def episode_rows(
    planned: PlannedEpisode, events: Sequence[Event], review: Review | None = None
) -> dict[str, list[Row]]:
    """By table. A column that a row leaves out is null."""
    identity = {
        "episode_id": planned.episode_id,
        "model": planned.model,
        "problem": planned.problem.name,
        "level": planned.problem.level,
        "problem_set": planned.problem.problem_set,
        "variant": planned.variant,
        "sample": planned.sample,
        "format_version": FORMAT_VERSION,
    }
    tables = {
        "episodes": [_episode(planned, events, review)],
        "turns": list(_turns(events)),
        "evaluations": _evaluations(planned, events),
    }
    return {name: [row | identity for row in rows] for name, rows in tables.items()}


def _episode(planned: PlannedEpisode, events: Sequence[Event], review: Review | None) -> Row:
    outcome = fold(events)
    regrades = [event for event in events if isinstance(event, Regraded)]
    settings = regrades[-1].settings if regrades else vars(planned.settings)
    findings = planned.audit.findings if planned.audit else []
    row = {
        **_outcome(outcome),
        "backend": settings.get("backend", planned.settings.backend),
        "precision": settings.get("precision", planned.settings.precision),
        "settings": json.dumps(settings),
        "max_turns": planned.max_turns,
        "model_id": planned.model_id,
        "scripted": planned.scripted,
        "regrades": len(regrades),
        "problem_digest": planned.problem.digest,
        "problem_notes": [{"name": each.name, "evidence": each.evidence} for each in findings],
        "reference_code": planned.problem.source,
        "kernelsweep_version": _version(events),
    }
    device = (regrades[-1].device if regrades else None) or planned.device
    if device and not row.get("device"):
        row.update(device=device.name, driver=device.driver, torch_version=device.torch_version)
    if review and review.applies(row["status"], row["flags"]):
        row.update(review=review.decision, review_reason=review.reason)
    return row


def _outcome(outcome: Outcome) -> Row:
    verdict = outcome.verdict
    row = {"flagged": False, "flags": [], "flag_details": [], **(verdict.model_dump() if verdict else {})}
    row |= outcome.model_dump(exclude={"verdict", "earlier_verdicts"})
    rejecting = [flag["name"] for flag in row["flag_details"] if flag["severity"] == "reject"]
    row["cause"] = outcome.error_cause or cause_of(
        outcome.status, outcome.error, rejecting, outcome.stop_reason
    )
    row["started_at"] = outcome.started_at and round(outcome.started_at * 1e6)
    if outcome.earlier_verdicts:
        original = outcome.earlier_verdicts[0]
        row.update(original_status=original.status, original_speedup=original.speedup)
    return row


def _version(events: Sequence[Event]) -> str:
    """The one that last judged the episode, which need not be the one that writes its row."""
    versions = (getattr(event, "version", None) for event in reversed(events))
    return next(filter(None, versions), __version__)


def _turns(events: Sequence[Event]) -> Iterator[Row]:
    starts = [index for index, event in enumerate(events) if isinstance(event, Reply)]
    prompt = [_message(each) for event in events if isinstance(event, Started) for each in event.messages]
    for start, end in zip(starts, [*starts[1:], len(events)], strict=False):
        reply = events[start]
        assert isinstance(reply, Reply)
        span = events[start:end]
        before = (
            max((event.elapsed_s for event in events[:start]), default=0.0) if start != starts[0] else 0.0
        )
        yield {
            **dict(effort(span)),
            "turn": reply.turn,
            "prompt": prompt if start == starts[0] else None,
            "reasoning": _text(reply.reasoning),
            "text": _text(reply.text),
            "calls": _calls(reply, [event for event in span if isinstance(event, ToolResult)]),
            "notices": [event.text for event in span if isinstance(event, Notice)],
            "finish_reason": reply.finish_reason,
            "retries": reply.retries,
            "wall_s": max(before, *(event.elapsed_s for event in span)) - before,
        }


def _message(message: Message) -> Row:
    return {"role": message.get("role"), "content": _text(message.get("content"))}


def _text(content: object) -> str:
    """A message's content is a string, or a list of blocks."""
    if isinstance(content, list):
        return "\n".join(_text(block.get("text") if isinstance(block, dict) else block) for block in content)
    return "" if content is None else str(content)


def _calls(reply: Reply, results: list[ToolResult]) -> list[Row]:
    """Calls are answered in their order. One may still lack its result, and a code block has no call."""
    calls: list[Row] = [{"name": call.name, "arguments": call.arguments} for call in reply.calls]
    unanswered = iter(list(calls))
    for result in results:
        call = next(unanswered, None) if result.call_id is not None else None
        if call is None:
            calls.append(call := {"name": result.name})
        call.update(kernel_code=result.kernel_code, ok=result.ok, output=result.output)
    return calls


def _evaluations(planned: PlannedEpisode, events: Sequence[Event]) -> list[Row]:
    rows: list[Row] = []
    submitted, decided = None, False
    for event in events:
        settings = vars(planned.settings)
        if isinstance(event, ToolResult) and event.evaluation:
            rows.append(
                _evaluation(event.evaluation, "tool", event.kernel_code, settings) | {"turn": event.turn}
            )
        elif isinstance(event, Finished):
            submitted, decided = event.kernel_code, event.evaluation is not None
            if event.evaluation and event.stop_reason not in ("submitted", "bad_problem"):
                rows.append(_evaluation(event.evaluation, "limit", submitted, settings))
        elif isinstance(event, Imported):
            submitted, decided = event.kernel_code, event.verdict is not None
            if event.verdict:
                recorded = Evaluation(action="submit", verdict=event.verdict)
                unmeasured = dict.fromkeys(("compiled", "build_s", "gpu_s", "queue_s", "settings"))
                rows.append(_evaluation(recorded, "import", submitted, settings) | unmeasured)
        elif isinstance(event, Regraded) and event.evaluation.verdict:
            rows.append(_evaluation(event.evaluation, "regrade", submitted, event.settings))
            decided = True
    if decided and rows and rows[-1]["action"] == "submit":
        rows[-1]["final"] = True
    return rows


def _evaluation(
    evaluation: Evaluation, origin: str, kernel_code: str | None, settings: dict[str, Any]
) -> Row:
    return {
        **(evaluation.verdict.model_dump() if evaluation.verdict else {}),
        **evaluation.model_dump(exclude={"verdict", "audit", "report", "late_request"}),
        "origin": origin,
        "final": False,
        "ok": evaluation.ok,
        "settings": json.dumps(settings),
        "kernel_code": kernel_code,
    }
