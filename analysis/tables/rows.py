"""One episode's rows, from its place in the plan and its journal."""

import json
from collections.abc import Sequence
from typing import Any

from kernelsweep import __version__
from kernelsweep.agents.events import Evaluated, Event, Imported, Message, Reply, Step, text_of
from kernelsweep.agents.history import History, Turn, Usage
from kernelsweep.agents.kernels import clip, describe
from kernelsweep.agents.outcome import Outcome, outcome_of
from kernelsweep.analysis.reviews import Review, reviewed_outcome
from kernelsweep.analysis.tables.planned import PlannedEpisode, text_digest
from kernelsweep.analysis.tables.schema import FORMAT_VERSION
from kernelsweep.evaluator.records.job import Evaluation
from kernelsweep.evaluator.records.outcome import counts_as
from kernelsweep.evaluator.records.verdict import WorkloadResult
from kernelsweep.problems.record import Problem
from kernelsweep.problems.workloads import Workload

Row = dict[str, Any]


def episode_rows(
    planned: PlannedEpisode, events: Sequence[Event], review: Review | None = None
) -> dict[str, list[Row]]:
    """By table. A column that a row leaves out is null."""
    identity = {
        "episode_id": planned.episode_id,
        "model": planned.model,
        **_problem_identity(planned.problem),
        "variant": planned.variant,
        "sample": planned.sample,
        "format_version": FORMAT_VERSION,
    }
    history = History(events)
    steps, outcome = history.steps_in_order(), outcome_of(history)
    tables = {
        "episodes": [_episode(planned, history, outcome, review)],
        "turns": _turns(history, steps),
        "evaluations": _evaluations(planned, history, steps),
        "workloads": _workloads(planned, outcome),
    }
    for row in (*tables["evaluations"], *tables["workloads"]):
        row["outcome"] = row.get("status") and counts_as(row["status"], row["flags"])
    return {name: [row | identity for row in rows] for name, rows in tables.items()}


def _episode(planned: PlannedEpisode, history: History, outcome: Outcome, review: Review | None) -> Row:
    regrades = history.regrades
    settings = history.judged_with(planned.stored_settings)
    row = {
        **_outcome(outcome),
        "backend": settings.get("backend", planned.settings.backend),
        "precision": settings.get("precision", planned.settings.precision),
        "settings": json.dumps(settings),
        "max_turns": planned.max_turns,
        "model_id": planned.model_id,
        "served_model": "+".join(sorted(history.served_models)) or None,
        "scripted": planned.scripted,
        "factors": json.dumps(dict(planned.factors)) if planned.factors else None,
        "base_model": planned.base_model or planned.model,
        "base_variant": planned.base_variant or planned.variant,
        "regrades": len(regrades),
        "redos": planned.redos,
        "kernelsweep_version": _version(history),
        "kernel_digest": None if outcome.kernel_code is None else text_digest(outcome.kernel_code),
        "model_settings": planned.model_settings,
    }
    if not row["imported"]:
        row.update(strategy=planned.strategy, submit=planned.submit, agent_settings=planned.agent_settings)
    if last := history.turns.get(history.last_turn):
        row.update(_sent(last.reply))
    device = history.device or planned.device
    if device and not row.get("device"):
        row.update(device.columns)
    return row | problem_columns(planned, row.get("device") or "") | review_columns(row, review)


def problem_columns(planned: PlannedEpisode, card: str) -> Row:
    """Every column of `episodes` that depends on the problem before the episode has begun."""
    problem, findings = planned.problem, planned.audit.findings if planned.audit else []
    bounds = [each.bound for each in problem.workloads if each.timed]
    return {
        **_problem_identity(problem),
        "problem_digest": problem.digest,
        "problem_format": problem.format,
        "tags": list(problem.tags),
        "problem_notes": [{"name": each.name, "evidence": each.evidence} for each in findings],
        "reference_code": problem.source,
        "has_published_bounds": bool(bounds) and all(each and each.is_for(card) for each in bounds),
    }


def _problem_identity(problem: Problem) -> Row:
    return {"problem": problem.name, "level": problem.level, "problem_set": problem.problem_set}


def review_columns(episode: Row, review: Review | None) -> Row:
    status, flags = episode["status"], episode["flags"] or ()
    decision = reason = None
    if review and review.applies_to(episode):
        decision, reason = review.decision, review.reason
    return {"review": decision, "review_reason": reason, "outcome": reviewed_outcome(status, flags, decision)}


def _outcome(outcome: Outcome) -> Row:
    verdict = outcome.verdict
    row = {"flagged": False, "flags": [], "flag_details": [], **(verdict.model_dump() if verdict else {})}
    row |= vars(outcome)
    del row["verdict"], row["earlier_verdicts"]
    row["profile"] = outcome.profile and outcome.profile.model_dump()
    row["journal_damage"] = row.pop("damage")
    row["cause"] = _cause(outcome)
    row["started_at"] = round(outcome.started_at * 1e6) if outcome.started_at else None
    if outcome.earlier_verdicts:
        original = outcome.earlier_verdicts[0]
        row.update(original_status=original.status, original_speedup=original.speedup)
    return row


def _cause(outcome: Outcome) -> str | None:
    verdict = outcome.verdict
    if cause := outcome.error_cause or (verdict and verdict.cause):
        return cause
    if outcome.refused:
        return "refusal"
    if outcome.status != "no_submission":
        return None
    if outcome.stop_reason == "done":
        return "no correct kernel"
    return f"out of {outcome.stop_reason.replace('_', ' ')}" if outcome.stop_reason else "other"


def _version(history: History) -> str:
    """The one that last judged the episode, which need not be the one that writes its row."""
    events = (*reversed(history.regrades), history.ending, history.started)
    return next(filter(None, (getattr(event, "version", None) for event in events)), __version__)


def _sent(reply: Reply) -> Row:
    return {"reasoning_effort": reply.reasoning_effort, "max_tokens": reply.max_tokens}


def _turns(history: History, steps: list[Step]) -> list[Row]:
    numbers = sorted(history.turns)
    owned: dict[int, list[Step]] = {number: [] for number in numbers}
    for step in steps if numbers else ():
        # What came before the first turn counts with it, and what came after the last with that.
        owner = numbers[-1] if step.turn is None else max(step.turn, numbers[0])
        owned.get(owner, []).append(step)
    rows = [_turn(history.turns[number], owned[number]) for number in numbers]
    if rows and history.started:
        rows[0]["prompt"] = [*map(_message, history.started.messages), *(rows[0]["prompt"] or ())]
    return rows


def _turn(turn: Turn, steps: list[Step]) -> Row:
    reply, usage = turn.reply, Usage()
    usage.add_turn(turn)
    for step in steps:
        usage.add_step(step)
    return {
        **vars(usage),
        **_sent(reply),
        "turn": reply.turn,
        "follows": turn.follows,
        "prompts_version": reply.prompts_version,
        "served_model": reply.served_model,
        "prompt": [{"role": "user", "content": reply.prompt}] if reply.prompt else None,
        "reasoning": reply.reasoning,
        "text": reply.text,
        "calls": _calls(reply, [step for step in steps if step.turn == reply.turn]),
        "notices": turn.notices,
        "finish_reason": reply.finish_reason,
        "retries": reply.retries,
        "wall_s": turn.ended_s - turn.began_s,
    }


def _message(message: Message) -> Row:
    return {"role": text_of(message.get("role")), "content": text_of(message.get("content"))}


def _calls(reply: Reply, steps: list[Step]) -> list[Row]:
    """Calls are answered in their order. One may still lack its result, and a code block has no call."""
    calls: list[Row] = [{"name": call.name, "arguments": call.arguments} for call in reply.calls]
    unanswered = iter(list(calls))
    for step in steps:
        if isinstance(step, Evaluated):
            done = step.evaluation
            call: Row = {"name": done.action, "ok": done.ok, "output": clip(describe(done))}
            calls.append(call)
        else:
            asked = next(unanswered, None) if step.call_id is not None else None
            if asked is None:
                calls.append(asked := {"name": step.name})
            call = asked
            call.update(ok=step.ok, output=step.output)
        call["kernel_code"] = step.kernel_code
    return calls


def _evaluations(planned: PlannedEpisode, history: History, steps: list[Step]) -> list[Row]:
    rows: list[Row] = []
    settings, spent = planned.stored_settings, Usage()
    unbilled = sorted(history.turns, reverse=True)
    for step in steps:
        while unbilled and (step.turn is None or unbilled[-1] <= step.turn):
            spent.add_turn(history.turns[unbilled.pop()])
        spent.add_step(step)
        if step.evaluation:
            origin = step.origin if isinstance(step, Evaluated) else "tool"
            place = {"evaluation_id": step.id, "parent_id": step.parent_id, "turn": step.turn}
            met = history.earlier_settings.get(step.id, settings)
            rows.append(_evaluation(step.evaluation, origin, step.kernel_code, met) | place | _so_far(spent))
    ending = history.ending
    final_id = history.final.id if history.final else None
    if isinstance(ending, Imported) and ending.verdict:
        recorded = Evaluation(action="submit", verdict=ending.verdict)
        unmeasured = dict.fromkeys(("compiled", "build_s", "gpu_s", "queue_s", "settings"))
        final_id = "import"
        row = _evaluation(recorded, "import", ending.kernel_code, settings)
        rows.append(row | unmeasured | {"evaluation_id": final_id})
    first = {row["kernel_code"]: row for row in reversed(rows)}
    for number, (regrade, code) in enumerate(history.regraded_kernels(), 1):
        for count, attempt in enumerate(regrade.attempts or (), 1):
            row = _evaluation(attempt.evaluation, "regrade", attempt.kernel_code, regrade.settings)
            rows.append(
                row | _like(first.get(attempt.kernel_code)) | {"evaluation_id": f"regrade.{number}.{count}"}
            )
        if regrade.evaluation.verdict:
            parent_id = _like(first.get(code)).get("parent_id") if regrade.kernel_code else final_id
            final_id = f"regrade.{number}"
            row = _evaluation(regrade.evaluation, "regrade", code, regrade.settings)
            rows.append(row | {"evaluation_id": final_id, "parent_id": parent_id})
    for row in rows:
        row["final"] = row["evaluation_id"] == final_id and row["action"] == "submit"
    return rows


def _like(written: Row | None) -> Row:
    """A kernel that a regrade takes up again cost what the episode had spent when it was written."""
    if written is None:
        return {}
    spent = {name: value for name, value in written.items() if name.startswith("cumulative_")}
    return spent | {"parent_id": written["evaluation_id"]}


def _so_far(spent: Usage) -> Row:
    tokens = (
        None if spent.tokens_in is None or spent.tokens_out is None else spent.tokens_in + spent.tokens_out
    )
    return {
        "cumulative_turns": spent.turns,
        "cumulative_tokens": tokens if spent.turns else 0,
        "cumulative_cost_usd": spent.cost_usd if spent.turns else 0.0,
        "cumulative_gpu_s": spent.gpu_s,
    }


def _evaluation(
    evaluation: Evaluation, origin: str, kernel_code: str | None, settings: dict[str, Any]
) -> Row:
    return {
        **(evaluation.verdict.model_dump() if evaluation.verdict else {}),
        **evaluation.model_dump(exclude={"verdict", "audit", "report", "late_request"}),
        "origin": origin,
        "ok": evaluation.ok,
        "settings": json.dumps(settings),
        "kernel_code": kernel_code,
    }


def _workloads(planned: PlannedEpisode, outcome: Outcome) -> list[Row]:
    verdict, problem = outcome.verdict, planned.problem
    if not verdict or verdict.status == "bad_problem":
        return []
    results = {result.name: result.model_dump() for result in verdict.workloads}
    # With no results of their own, there is a single workload, or a build that failed for them all.
    whole = verdict.model_dump(include=set(WorkloadResult.model_fields))
    whole["flags"] = verdict.flags
    shown = {workload.name for workload in problem.shown(planned.settings.hold_back).workloads}
    rows = []
    for workload in problem.workloads or [Workload(name="default")]:
        held_back = bool(problem.workloads) and workload.name not in shown
        row: Row = {"workload": workload.name, "timed": workload.timed, "held_back": held_back}
        row |= results.get(workload.name, {}) if results else whole
        rows.append(row | {"sizes": json.dumps(workload.sizes)})
    return rows
