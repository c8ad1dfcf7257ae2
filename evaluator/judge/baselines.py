"""The reference's times alone, taken in a runner exactly as a submission's are, once for each problem.

No submission's runner may be alive meanwhile: it could slow the baseline that all others are held to.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from kernelsweep.evaluator.build.jit_cache import unpack_jit_cache
from kernelsweep.evaluator.judge.evidence import Baseline, Evidence, Series
from kernelsweep.evaluator.judge.examiner import Examiner, Mismatch
from kernelsweep.evaluator.judge.interleaving import Interleaving
from kernelsweep.evaluator.judge.prepared import PreparedProblem
from kernelsweep.evaluator.judge.reference import TIMED_SHAPE_SEED, Reference
from kernelsweep.evaluator.judge.runners import RunnerFailed, RunnerKilled, RunnerOutOfMemory
from kernelsweep.evaluator.judge.session import Session
from kernelsweep.evaluator.judge.state import JudgeState, conditions_of
from kernelsweep.evaluator.judge.timing import FINAL_MARGIN, TOOL_MARGIN, time_calls
from kernelsweep.evaluator.judge.tracing import launches, trace_reference
from kernelsweep.evaluator.profiling.ceilings import Ceilings, ceilings
from kernelsweep.evaluator.profiling.floor import floor_us
from kernelsweep.evaluator.profiling.work import RequiredWork, measure_work
from kernelsweep.evaluator.records.base import BadProblem, HarnessError
from kernelsweep.evaluator.records.job import Job
from kernelsweep.evaluator.records.settings import MOST_LAUNCHES_COMPILED

# How many times the device's usual drift shows that a kept time is out of date.
_OUT_OF_DATE = 3


def add_baseline(
    state: JudgeState, prepared: PreparedProblem, job: Job, evidence: Evidence, final: bool, averaged: int
) -> None:
    """Interleaved calls stand only if the reference is as fast alone, since the submission was alive in them.

    A final verdict without them never rests on an earlier judge's times.
    """
    assert evidence.series
    key, drift, patient = _key("eager", job), state.device.drift, not evidence.series.busy
    baseline: Baseline | None = state.measured.get(key)
    if baseline is None or not _still_fits(baseline.series, evidence.series):
        doubted = True
    elif evidence.interleaved:
        doubted = not -_OUT_OF_DATE * drift <= _slowdown(evidence.interleaved, baseline.series) <= drift
    else:
        doubted = final and key not in state.measured.own
    if baseline is None or doubted:
        baseline = _measure_eager(state, prepared, job, baseline, patient, averaged)
        _keep(state, key, baseline)
    if evidence.interleaved and _slowdown(evidence.interleaved, baseline.series) > drift:
        evidence.interleaved = None
    evidence.baseline = baseline


def time_baseline_ahead(state: JudgeState, prepared: PreparedProblem, job: Job, averaged: int) -> None:
    if state.measured.get(key := _key("eager", job)) is None:
        _keep(state, key, _measure_eager(state, prepared, job, None, patient=False, averaged=averaged))


def compiled_baseline(
    state: JudgeState, prepared: PreparedProblem, job: Job, evidence: Evidence
) -> Series | str:
    """Or the reason why there is none, which is never kept: it may pass."""
    eager = evidence.reference_series
    assert evidence.series and evidence.baseline and eager
    key = _key("compiled", job)
    known: tuple[Series, Series] | None = state.measured.get(key)  # with the eager times of that moment
    if known and _still_fits(known[0], evidence.series):
        same_pace = abs(_slowdown(eager, known[1])) <= _OUT_OF_DATE * state.device.drift
        if same_pace or key in state.measured.own:
            return known[0]
    measured = _measure_compiled(state, prepared, job, evidence.baseline)
    if isinstance(measured, Series):
        if measured.busy:
            return "other programs kept the card busy"
        state.measured.put(key, (measured, eager), lasting=not measured.shared)
    return measured


def ceilings_of(state: JudgeState) -> Ceilings:
    key = ("ceilings", torch.get_num_threads())
    limits: Ceilings | None = state.measured.own.get(key)
    if limits is None:
        shared = state.is_shared()
        limits = ceilings(state.info, keep=not shared)
        if not (shared and state.device.is_busy()):
            state.measured.put(key, limits, lasting=False)
    return limits


def work_of(state: JudgeState, job: Job) -> RequiredWork | None:
    """At the shapes that are timed. That of a backward pass is not counted."""
    if job.settings.with_backward:
        return None
    reference, key = state.prepare(job).reference, ("work", conditions_of(job))
    if key not in state.measured.own:
        inputs = reference.loaded.adapted.call_arguments(reference.model, reference.draw(TIMED_SHAPE_SEED))
        with reference.guard("its work was counted", allowance=10):
            state.measured.put(key, measure_work(lambda: reference.model(*inputs)), lasting=False)
        reference.rewind()
    work: RequiredWork | None = state.measured.own[key]
    return work


def _key(kind: str, job: Job) -> object:
    return kind, conditions_of(job), job.settings.timing_budget_s


def _keep(state: JudgeState, key: object, baseline: Baseline) -> None:
    if not baseline.series.busy:
        state.measured.put(key, baseline, lasting=not baseline.series.shared)


def _still_fits(known: Series, beside: Series) -> bool:
    """What was timed in company is used only for as long as there is company."""
    return not (known.shared and beside.shared is False)


def _slowdown(now: Series, before: Series) -> float:
    return now.median_us / before.median_us - 1


def _measure_eager(
    state: JudgeState,
    prepared: PreparedProblem,
    job: Job,
    known: Baseline | None,
    patient: bool,
    averaged: int,
) -> Baseline:
    """Of one that is known, only the times are taken again."""
    reference = prepared.reference
    # A final verdict takes its figure from these calls only where it cannot interleave.
    margin = TOOL_MARGIN if Interleaving.suits(state, reference) else FINAL_MARGIN
    with _blaming_the_problem(state):
        session = _reference_session(state, reference)
        examiner = Examiner(prepared, session, Evidence(job.settings, seed=0))
        series = time_calls(state, examiner, margin.for_one_of(averaged), patient=patient)
    if not state.has_room_for_two(reference):
        state.reference_runner.rest()
    if known:
        return dataclasses.replace(known, series=series)
    baseline = Baseline(series, trace_reference(reference, examiner.fresh()), dict(session.runner.observed))
    if not series.busy:
        _add_floors(state, prepared, job, baseline)
    return baseline


def _reference_session(state: JudgeState, reference: Reference) -> Session:
    """Its model and the judge's start from the same state."""
    reference.rewind()
    if reference.traits.stateful:
        state.reference_runner.rewind()
    session = state.reference_runner.session(reference)
    session.runner.renew()
    return session


@contextmanager
def _dropping_on_failure(state: JudgeState) -> Iterator[None]:
    try:
        yield
    except BaseException:
        state.reference_runner.drop()
        raise


@contextmanager
def _blaming_the_problem(state: JudgeState) -> Iterator[None]:
    try:
        with _dropping_on_failure(state):
            yield
    except RunnerOutOfMemory as error:
        raise torch.OutOfMemoryError(str(error)) from error
    except RunnerKilled as error:
        raise HarnessError(f"the reference's runner was killed: {error}") from error
    except RunnerFailed as error:
        raise BadProblem(f"The reference cannot be timed in a runner: {error}") from error
    except Mismatch as error:
        raise BadProblem(f"The reference does not agree with itself: {error}") from error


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
    if (count := len(launches(eager.trace))) > MOST_LAUNCHES_COMPILED:
        return f"it was not tried on a reference with {count:,} launches"
    measured = _time_compiled(state, prepared, job, job.reference_cache)
    if isinstance(measured, str) and job.reference_cache:  # what was compiled without a card may be at fault
        measured = _time_compiled(state, prepared, job, None)
    return measured


def _time_compiled(
    state: JudgeState, prepared: PreparedProblem, job: Job, cache: bytes | None
) -> Series | str:
    try:
        with _dropping_on_failure(state):
            session = _reference_session(state, prepared.reference)
            unpack_jit_cache(cache, session.runner.scratch)
            observed = dict(session.runner.observed)
            session.ask("use_compiler", wanted=True)
            examiner = Examiner(prepared, session, Evidence(job.settings, seed=0))
            # It is never interleaved, so a narrower interval would be lost in the drift.
            series = time_calls(state, examiner, TOOL_MARGIN, end_to_end=False)
            session.ask("use_compiler", wanted=False)
            if session.runner.observed != observed:  # which would be put down to the eager reference
                state.reference_runner.drop()
            return series
    except RunnerKilled as error:
        raise HarnessError(f"the reference's runner was killed: {error}") from error
    except RunnerFailed as error:
        return f"it failed: {str(error)[-300:]}"
    except Mismatch as error:
        return f"its output is not the eager one: {error}"
