"""The judge's check, measure and submit: each workload in a runner of its own, and one verdict for all."""

import dataclasses
import math
import secrets
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from kernelsweep.evaluator.judge.evidence import Evidence, all_known
from kernelsweep.evaluator.judge.judging import Purpose, decide, judge_workload, prepare_workload
from kernelsweep.evaluator.judge.state import JudgeState
from kernelsweep.evaluator.judge.trials import PUBLIC_SEED
from kernelsweep.evaluator.records.base import BadProblem
from kernelsweep.evaluator.records.job import Evaluation, Job
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.records.verdict import Flag, Verdict, WorkloadResult
from kernelsweep.evaluator.transfer.conditions import as_overruled, compiled_workloads
from kernelsweep.problems.record import Problem
from kernelsweep.problems.workloads import Workload

_FEWEST_TRIALS = 2
_LEAST_BUDGET = 0.1  # of `timing_budget_s`, for one workload
_AVERAGED = (
    *("speedup", "speedup_e2e", "speedup_backward", "sol_score", "fusion_ratio"),
    *(
        f"{side}_{part}time_us"
        for side in ("kernel", "ref")
        for part in ("", "e2e_", "forward_", "backward_")
    ),
)
_LARGEST = ("max_abs_err", "max_rel_err", "mean_abs_err", "peak_memory_bytes", "ref_peak_memory_bytes")
_OF_ONE_WORKLOAD = (
    *("kernel_launches", "ref_launches", "kernel_copies", "ref_copies", "custom_time_share", "seed"),
    *("device", "driver", "torch_version", "backend_version", "tf32", "containment"),
)

_Judged = list[tuple[Workload, Verdict]]


def check(state: JudgeState, job: Job) -> Evaluation:
    """What an agent's tool sees: trials on public seeds, and one traced call."""
    return _judge(state, job, Purpose(final=False, timed=False))


def measure(state: JudgeState, job: Job) -> Evaluation:
    """A check, and then the timing and the flags of a final verdict."""
    return _judge(state, job, Purpose(final=False, timed=True))


def submit(state: JudgeState, job: Job) -> Evaluation:
    energy = job.settings.measure_energy and len(job.problem.workloads) <= 1
    return _judge(state, job, Purpose(final=True, timed=True, energy=energy))


def prepare(state: JudgeState, job: Job) -> Evaluation:
    """While the submission is still being built."""
    assert job.ahead is not None
    part = _part_of(job, job.problem.split()[job.ahead])
    workload = part.problem.workload
    timed = job.action != "check" and (workload is None or workload.timed)
    prepare_workload(state, part, Purpose(job.action == "submit", timed, averaged=_timed_count(job)))
    return Evaluation(action=job.action)


def as_judged(job: Job) -> Job:
    """With the settings that the problem overrules, and only the workloads that this action may see."""
    problem, settings = job.problem, as_overruled(job.settings, job.problem)
    if job.action not in ("audit", "submit"):
        problem = problem.shown(settings.hold_back)
    return job.model_copy(update={"problem": problem, "settings": settings})


def first_timed(job: Job) -> Job:
    """For the actions that look at one workload."""
    parts = job.problem.split()
    problem = next((part for part in parts if part.workload and part.workload.timed), parts[0])
    return job.model_copy(update={"problem": problem})


@contextmanager
def naming(workload: Workload | None) -> Iterator[None]:
    try:
        yield
    except BadProblem as error:
        error.args = (on_workload(workload, str(error)),)
        raise


def on_workload(workload: Workload | None, text: str) -> str:
    return f"On workload {workload.name}: {text}" if workload else text


def _judge(state: JudgeState, job: Job, purpose: Purpose) -> Evaluation:
    chosen = job.settings.seed if purpose.final else PUBLIC_SEED
    blank = Evidence(
        job.settings,
        seed=secrets.randbits(31) if chosen is None else chosen,
        replayable=purpose.final and chosen is not None,
        one_of_several=len(job.problem.workloads) > 1,
    )
    if job.problem.workloads:
        verdict = _combine(job, _judge_each(state, job, purpose, blank))
    else:
        verdict = decide(state, judge_workload(state, job, purpose, blank))
    # Such a harness fails a submission for the text, even in a comment.
    by_source = False if any(text in job.source for text in job.problem.forbidden) else verdict.source_correct
    rules = {"source_correct": by_source, "kernelbench_correct": None if job.problem.adapter else by_source}
    return Evaluation(action=job.action, verdict=verdict.model_copy(update=rules))


def _judge_each(state: JudgeState, job: Job, purpose: Purpose, blank: Evidence) -> _Judged:
    """A final verdict goes on after a wrong answer, untimed, to show which other workloads are right."""
    workloads, seen, purpose = job.problem.workloads, [], purpose._replace(averaged=_timed_count(job))
    judged: list[tuple[Workload, Verdict]] = []
    for workload, problem in zip(workloads, job.problem.split(), strict=True):
        all_right = all(verdict.status == "correct" for _, verdict in judged)
        part = _part_of(job, problem)
        with naming(workload):
            timed = purpose.timed and workload.timed and all_right
            own_blank = dataclasses.replace(blank, settings=part.settings)
            seen.append(judge_workload(state, part, purpose._replace(timed=timed), own_blank))
        judged.append((workload, verdict := decide(state, seen[-1])))
        if verdict.status != "correct" and not (purpose.final and verdict.status == "incorrect"):
            return judged
    # It may leave some sizes to PyTorch, but not all of those that are scored.
    scored = [at for at, workload in enumerate(workloads) if workload.timed] or range(len(workloads))
    if not any(seen[at].own or seen[at].failure for at in scored):
        for at in scored:
            judged[at] = (workloads[at], decide(state, dataclasses.replace(seen[at], one_of_several=False)))
    return judged


def _part_of(job: Job, problem: Problem) -> Job:
    """`problem` is one of the parts that the job's splits into."""
    workload, workloads = problem.workload, job.problem.workloads
    settings = _share_of(job.settings, workload, workloads) if workload else job.settings
    return job.model_copy(update={"problem": problem, "settings": settings})


def _timed_count(job: Job) -> int:
    return max(sum(each.timed for each in job.problem.workloads), 1)


def _share_of(settings: EvalSettings, workload: Workload, workloads: Sequence[Workload]) -> EvalSettings:
    timed = [each for each in workloads if each.timed]
    return dataclasses.replace(
        settings,
        trials=max(math.ceil(settings.trials / len(workloads)), min(settings.trials, _FEWEST_TRIALS)),
        timing_budget_s=settings.timing_budget_s * max(1 / max(len(timed), 1), _LEAST_BUDGET),
        compile_baseline=settings.compile_baseline and workload in compiled_workloads(workloads),
    )


def _combine(job: Job, judged: _Judged) -> Verdict:
    verdicts = [verdict for _, verdict in judged]
    failed = sorted(
        (pair for pair in judged if pair[1].status != "correct"),
        key=lambda pair: pair[1].status != "rejected",
    )
    timed = [pair for pair in judged if pair[0].timed]
    workload, first = (failed or timed or judged)[0]
    rows = _rows(job, judged, with_times=not failed)
    # With one workload every figure stands as it is.
    fields = dict(first) if len(rows) == 1 else {name: getattr(first, name) for name in _OF_ONE_WORKLOAD}
    languages = {name for verdict in verdicts if verdict.language for name in verdict.language.split("+")}
    fields |= {
        "status": first.status,
        "cause": first.cause,
        "error": first.error and on_workload(workload, first.error),
        "flag_details": _flags(judged),
        "source_correct": all_known([row.source_correct for row in rows]),
        "trials": sum(verdict.trials or 0 for verdict in verdicts),
        "language": "+".join(sorted(languages)) or None,
        "workloads": rows,
        **{name: max(_values(verdicts, name), default=None) for name in (*_LARGEST, "device_shared")},
        "untimed_reason": None if failed else next(iter(_values(verdicts, "untimed_reason")), None),
    }
    if not failed and timed and all(verdict.speedup for _, verdict in timed):
        fields |= _speed([verdict for _, verdict in timed], [row for row in rows if row.timed])
    return Verdict(**fields)


def _rows(job: Job, judged: _Judged, with_times: bool) -> list[WorkloadResult]:
    shown = job.problem.shown(job.settings.hold_back if job.action == "submit" else 0).workloads
    verdicts, rows = {workload.name: verdict for workload, verdict in judged}, []
    for workload in job.problem.workloads:
        fields: dict[str, Any] = {}
        if verdict := verdicts.get(workload.name):
            outcome = {"status", "cause", "error", "flags", "source_correct"}
            fields = verdict.model_dump(include=set(WorkloadResult.model_fields) if with_times else outcome)
            if with_times and workload.bound and verdict.kernel_time_us:
                fields["published_score"] = workload.bound.score(verdict.device or "", verdict.kernel_time_us)
        rows.append(
            WorkloadResult(
                name=workload.name, timed=workload.timed, held_back=workload not in shown, **fields
            )
        )
    return rows


def _speed(verdicts: Sequence[Verdict], rows: Sequence[WorkloadResult]) -> dict[str, Any]:
    fields = {
        name: _mean(values) for name in _AVERAGED if len(values := _values(verdicts, name)) == len(verdicts)
    }
    fields |= {name: _mean(_values(verdicts, name)) for name in ("ref_compile_time_us", "speedup_vs_compile")}
    fields["interleaved"] = all(verdict.interleaved for verdict in verdicts)
    if len(scores := _values(rows, "published_score")) == len(rows):
        fields["published_score"] = statistics.fmean(scores)
    if held_back := [row for row in rows if row.held_back]:
        fields["speedup_held_back"] = _mean(_values(held_back, "speedup"))
        fields["speedup_shown"] = _mean(_values([row for row in rows if not row.held_back], "speedup"))
    # The workloads are timed apart, so the logarithms of their errors add in squares.
    speedups = _values(verdicts, "speedup")
    for name, side in (("speedup_ci_low", -1), ("speedup_ci_high", 1)):
        errors = (
            math.log(end / speedup) for end, speedup in zip(_values(verdicts, name), speedups, strict=True)
        )
        fields[name] = statistics.geometric_mean(speedups) * math.exp(
            side * math.hypot(*errors) / len(speedups)
        )
    return fields


def _flags(judged: _Judged) -> list[Flag]:
    """Each once, with its evidence from the first workload that raised it."""
    flags: dict[str, Flag] = {}
    for workload, verdict in judged:
        for flag in verdict.flag_details:
            flags.setdefault(
                flag.name, flag.model_copy(update={"evidence": on_workload(workload, flag.evidence)})
            )
    return list(flags.values())


def _values(records: Sequence[object], name: str) -> list[Any]:
    return [value for record in records if (value := getattr(record, name)) is not None]


def _mean(values: Sequence[float]) -> float | None:
    if len(values) <= 1:
        return values[0] if values else None
    return statistics.geometric_mean(values)
