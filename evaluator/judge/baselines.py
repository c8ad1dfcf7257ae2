"""The reference's own times, taken in a runner exactly as a submission's are, once for each problem.

No submission's runner may be alive meanwhile: it could slow the baseline that all others are held to.
"""

import torch

from kernelsweep.evaluator.judge.evidence import Baseline, Evidence, Series
from kernelsweep.evaluator.judge.examiner import Examiner, Mismatch
from kernelsweep.evaluator.judge.reference import TIMED_SHAPE_SEED
from kernelsweep.evaluator.judge.runners import RunnerFailed, RunnerKilled, RunnerOutOfMemory
from kernelsweep.evaluator.judge.state import JudgeState, PreparedProblem, conditions_of
from kernelsweep.evaluator.judge.timing import time_calls
from kernelsweep.evaluator.judge.tracing import launches, trace_call
from kernelsweep.evaluator.profiling.ceilings import Ceilings, ceilings
from kernelsweep.evaluator.profiling.floor import floor_us
from kernelsweep.evaluator.profiling.work import Work, measure_work
from kernelsweep.evaluator.records.base import BadProblem, HarnessError
from kernelsweep.evaluator.records.job import Job

# Dynamo unrolls a Python loop, and takes minutes over one this long.
_MOST_LAUNCHES_COMPILED = 3000


def eager_baseline(state: JudgeState, prepared: PreparedProblem, job: Job, beside: Series) -> Baseline:
    """`beside` is the submission's timing, which it will be compared with."""
    key = ("eager", conditions_of(job))
    known: Baseline | None = state.measured.get(key)
    if known and _still_fits(known.series, beside):
        return known
    try:
        baseline = _measure_eager(state, prepared, job, patient=not beside.busy)
    except RunnerOutOfMemory as error:
        raise torch.OutOfMemoryError(str(error)) from error
    except RunnerKilled as error:
        raise HarnessError(f"the reference's runner was killed: {error}") from error
    except RunnerFailed as error:
        raise BadProblem(f"The reference cannot be timed in a runner: {error}") from error
    except Mismatch as error:
        raise BadProblem(f"The reference does not agree with itself: {error}") from error
    if not baseline.series.busy:
        state.measured[key] = baseline
    return baseline


def compiled_baseline(
    state: JudgeState, prepared: PreparedProblem, job: Job, eager: Baseline, beside: Series
) -> Series | str:
    """Or the reason why there is none, which is never kept: it may pass."""
    key = ("compiled", conditions_of(job))
    known: Series | None = state.measured.get(key)
    if known and _still_fits(known, beside):
        return known
    measured = _measure_compiled(state, prepared, job, eager)
    if isinstance(measured, Series):
        if measured.busy:
            return "other programs kept the card busy"
        state.measured[key] = measured
    return measured


def _still_fits(known: Series, beside: Series) -> bool:
    """What was timed in company is used only for as long as there is company."""
    return not (known.shared and beside.shared is False)


def _measure_eager(state: JudgeState, prepared: PreparedProblem, job: Job, patient: bool) -> Baseline:
    with state.session(prepared.reference) as session:
        session.load(None)
        session.give_weights()
        examiner = Examiner(prepared, session, Evidence(job.settings, seed=0))
        series = time_calls(state, examiner, patient)
        baseline = Baseline(series, trace_call(examiner, examiner.fresh()), session.runner.observed)
    if not series.busy:
        _add_floors(state, prepared, job, baseline)
    return baseline


def ceilings_of(state: JudgeState) -> Ceilings:
    key = ("ceilings", torch.get_num_threads())
    limits: Ceilings | None = state.measured.get(key)
    if limits is None:
        shared = state.is_shared()
        limits = ceilings(state.info, keep=not shared)
        if not (shared and state.device.is_busy()):
            state.measured[key] = limits
    return limits


def work_of(state: JudgeState, job: Job) -> Work | None:
    """At the shapes that are timed. That of a backward pass is not counted."""
    if job.settings.with_backward:
        return None
    reference = state.prepare(job).reference
    if (key := ("work", conditions_of(job))) not in state.measured:
        inputs = reference.loaded.adapted.call_arguments(reference.model, reference.draw(TIMED_SHAPE_SEED))
        with reference.guard("its work was counted", allowance=10):
            state.measured[key] = measure_work(lambda: reference.model(*inputs))
        reference.rewind()
    work: Work | None = state.measured[key]
    return work


def _add_floors(state: JudgeState, prepared: PreparedProblem, job: Job, baseline: Baseline) -> None:
    if work := work_of(state, job):
        limits = ceilings_of(state)
        baseline.floor_us = floor_us(work, limits, job.settings)
        # What is written last may still be in the cache when the clock stops.
        cached = min(state.info.cache_bytes, sum(prepared.reference.traits.output_sizes))
        baseline.bandwidth_floor_us = max(work.bytes - cached, 0) / limits.bandwidth_gb_s / 1000


def _measure_compiled(
    state: JudgeState, prepared: PreparedProblem, job: Job, eager: Baseline
) -> Series | str:
    if (count := len(launches(eager.trace))) > _MOST_LAUNCHES_COMPILED:
        return f"it was not tried on a reference with {count:,} launches"
    try:
        with state.session(prepared.reference) as session:
            session.load(None, compiled=True)
            session.give_weights()
            return time_calls(state, Examiner(prepared, session, Evidence(job.settings, seed=0)))
    except RunnerKilled as error:
        raise HarnessError(f"the reference's runner was killed: {error}") from error
    except RunnerFailed as error:
        return f"it failed: {str(error)[-300:]}"
    except Mismatch as error:
        return f"its output is not the eager one: {error}"
