"""The reference's times, taken in a runner exactly as a submission's are.

No submission's runner may be alive meanwhile: it could slow the baseline that all others are held to.
"""

import dataclasses
import functools
import time

import torch

from kernelsweep.evaluator.judge import timing
from kernelsweep.evaluator.judge.evidence import Baseline, Evidence, Timing
from kernelsweep.evaluator.judge.prepared import PreparedProblem
from kernelsweep.evaluator.judge.reference import TIMED_SHAPE_SEED, Reference, Trial
from kernelsweep.evaluator.judge.runners import RunnerFailed, RunnerKilled, RunnerOutOfMemory
from kernelsweep.evaluator.judge.state import JudgeState, conditions_of
from kernelsweep.evaluator.judge.tracing import at_its_quickest, launches, looks_needed, trace_reference
from kernelsweep.evaluator.judge.verifier import Mismatch, Verifier
from kernelsweep.evaluator.profiling.ceilings import Ceilings, ceilings
from kernelsweep.evaluator.profiling.floor import floor_us
from kernelsweep.evaluator.profiling.work import RequiredWork, measure_work
from kernelsweep.evaluator.records.base import BadProblem, HarnessError
from kernelsweep.evaluator.records.job import Job
from kernelsweep.evaluator.records.settings import MOST_LAUNCHES_COMPILED
from kernelsweep.evaluator.transfer.messages import Observation, Trace


def eager_baseline(
    state: JudgeState, prepared: PreparedProblem, job: Job, workloads: int, patient: bool
) -> Baseline:
    """A device's pace drifts, so only a tool takes old times, and only those of a quiet device."""
    key = _key("eager", job)
    known: Baseline | None = state.measured.get(key)
    if known and (state.measured.recent(key) or not (job.action == "submit" or known.timing.shared)):
        return known
    started = time.perf_counter()
    goal = timing.FINAL.for_one_of(workloads)._replace(checks=0)
    try:
        times, observed = _time_reference(state, prepared, goal, patient, compiled=False)
    except RunnerOutOfMemory as error:
        raise torch.OutOfMemoryError(str(error)) from error
    except RunnerFailed as error:
        raise BadProblem(f"The reference cannot be timed in a runner: {error}") from error
    except Mismatch as error:
        raise BadProblem(f"The reference does not agree with itself: {error}") from error
    cost_s = time.perf_counter() - started
    if known:
        baseline = dataclasses.replace(known, timing=times)
    else:
        trial = prepared.inputs.timed(TIMED_SHAPE_SEED)
        trace = functools.partial(_trace_ranks, state) if job.ranks > 1 else trace_reference
        traces = trace(prepared.reference, trial, looks_needed(state.device, times.shared))
        baseline = Baseline(times, at_its_quickest(traces), observed)
        del trial
        if not times.busy:
            _add_floors(state, prepared, job, baseline)
    if not times.busy:
        state.measured.put(key, baseline, lasting=not times.shared, cost_s=cost_s)
    return baseline


def compiled_baseline(
    state: JudgeState, prepared: PreparedProblem, job: Job, evidence: Evidence
) -> Timing | str:
    """Or the reason why there is none, which is never kept: it may pass."""
    assert evidence.baseline
    key = _key("compiled", job)
    known: Timing | None = state.measured.get(key)
    if known and (state.measured.recent(key) or not known.shared):
        return known
    if (count := len(launches(evidence.baseline.trace))) > MOST_LAUNCHES_COMPILED:
        return f"it was not tried on a reference with {count:,} launches"
    started = time.perf_counter()
    measured = _time_compiled(state, prepared)
    if isinstance(measured, Timing):
        if measured.busy:
            return "other programs kept the card busy"
        state.measured.put(key, measured, lasting=not measured.shared, cost_s=time.perf_counter() - started)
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
    """At the shapes that are timed. That of a backward pass or of several ranks is not counted."""
    if job.settings.with_backward or job.ranks > 1:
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


def _time_reference(
    state: JudgeState, prepared: PreparedProblem, goal: timing.Goal, patient: bool, compiled: bool
) -> tuple[Timing, dict[Observation, str]]:
    """Also gives what the reference was seen to do to its process."""
    reference, runner = prepared.reference, state.reference_runner
    verifiers: list[Verifier] = []

    def verifier() -> Verifier:
        if not verifiers:
            session = runner.session(reference)
            if compiled:
                session.ask("use_compiler", wanted=True)
            verifiers.append(Verifier(prepared, session, Evidence(reference.settings, seed=0)))
        return verifiers[0]

    def drop() -> None:
        verifiers.clear()
        runner.drop()

    try:
        state.runners.wait_for_retired()
        readings = timing.time_model(state, verifier, drop, goal, patient)
        session = verifier().session
        session.ask("use_compiler", wanted=False)
        session.ask("look")
    except BaseException as error:
        runner.drop()
        if isinstance(error, RunnerKilled):
            raise HarnessError(f"the reference's runner was killed: {error}") from error
        raise
    return timing.settle(state, readings, reference.settings, recent=True), dict(session.runner.observed)


def _trace_ranks(state: JudgeState, reference: Reference, trial: Trial, looks: int) -> list[Trace]:
    """Only real ranks show their collectives. A profiler slows later launches, so these then end."""
    try:
        session = state.reference_runner.session(reference)
        return [trace for _ in range(looks) if (trace := session.call(trial, "trace").reply.trace)]
    except RunnerFailed as error:
        raise HarnessError(f"the reference's runners failed: {error}") from error
    finally:
        state.reference_runner.drop()


def _time_compiled(state: JudgeState, prepared: PreparedProblem) -> Timing | str:
    goal = timing.TOOL._replace(checks=0, loop_calls=0)
    try:
        times, observed = _time_reference(state, prepared, goal, patient=True, compiled=True)
    except RunnerFailed as error:
        return f"it failed: {str(error)[-300:]}"
    except Mismatch as error:
        return f"its output is not the eager one: {error}"
    if observed:  # which would be put down to the eager reference
        state.reference_runner.drop()
    return times


def _add_floors(state: JudgeState, prepared: PreparedProblem, job: Job, baseline: Baseline) -> None:
    if work := work_of(state, job):
        limits = ceilings_of(state)
        baseline.floor_us = floor_us(work, limits, job.settings)
        # What is written last may still be in the cache when the clock stops.
        cached = min(state.info.cache_bytes, sum(prepared.reference.traits.output_sizes))
        baseline.bandwidth_floor_us = max(work.bytes - cached, 0) / limits.bandwidth_gb_s / 1000
