"""Judges a submission on one workload, from its first trial to its verdict."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from kernelsweep.evaluator.backends.backend import BACKENDS
from kernelsweep.evaluator.build.causes import KILLS_BEFORE_BLAME, failure_of
from kernelsweep.evaluator.devices import DEVICES
from kernelsweep.evaluator.judge import scoring
from kernelsweep.evaluator.judge.baselines import add_baseline, compiled_baseline, time_baseline_ahead
from kernelsweep.evaluator.judge.evidence import Evidence
from kernelsweep.evaluator.judge.examiner import SLOW_CALL_US, Examiner, Mismatch
from kernelsweep.evaluator.judge.flags import raise_flags
from kernelsweep.evaluator.judge.forbidden import find_forbidden
from kernelsweep.evaluator.judge.interleaving import Interleaving
from kernelsweep.evaluator.judge.prepared import PreparedProblem
from kernelsweep.evaluator.judge.probes import run_probes
from kernelsweep.evaluator.judge.runners import RunnerFailed, RunnerKilled, RunnerOutOfMemory
from kernelsweep.evaluator.judge.state import JudgeState
from kernelsweep.evaluator.judge.timing import FINAL_MARGIN, TOOL_MARGIN, time_calls
from kernelsweep.evaluator.judge.tracing import (
    find_shortcut,
    languages_of,
    ownership,
    trace_call,
    traced_us,
)
from kernelsweep.evaluator.judge.trials import answer_public_trials, run_trials
from kernelsweep.evaluator.profiling.energy import energy_per_call_j
from kernelsweep.evaluator.records.job import Job
from kernelsweep.evaluator.records.verdict import Failure, Verdict

# With less than this share of the device in other hands, running out of memory is the submission's fault.
_OUR_SHARE = 0.2
_FEW_LAUNCHES = 8  # which the host should queue within the stopwatch's head start
_ASKED = re.compile(r"Tried to allocate (?:(\d+\.\d+) GiB|more than)")


class Purpose(NamedTuple):
    final: bool  # on secret seeds, with altered inputs and weights
    timed: bool
    energy: bool = False
    averaged: int = 1  # workloads whose times make up the verdict's
    again: bool = False  # since it was held up. This outcome stands, so nobody gets the better of two


class _Setup(NamedTuple):
    # Weights are copied by name. But one can share the reference's name and shape and hold something else,
    # such as its transpose, and then it is the seed that must make the two models agree.
    by_name: bool = True
    # Buffers that the reference lacks keep their dtype. But one can be a weight in another form, and then
    # it needs the precision as the weight does.
    cast_all: bool = False


def judge_workload(state: JudgeState, job: Job, purpose: Purpose, blank: Evidence) -> Evidence:
    """`job.problem` has one workload at most. `blank` holds what is known before anything has run."""
    prepared = _load_reference(state, job, purpose)
    evidence = _gather(state, prepared, job, purpose, blank)
    if was_held_up(evidence):
        evidence = _gather(state, prepared, job, purpose._replace(again=True), blank)
    if evidence.series and _stands(evidence):
        with state.step("time reference"):
            add_baseline(state, prepared, job, evidence, purpose.final, purpose.averaged)
        if purpose.final and job.settings.compile_baseline and not evidence.untimed:
            with state.step("torch.compile"):
                evidence.compiled = compiled_baseline(state, prepared, job, evidence)
    state.reference_runner.rest()
    return evidence


def was_held_up(evidence: Evidence) -> bool:
    """Whether its timed calls took over twice what its trace explains, as in a slow spell of the machine.

    It must be otherwise clean, so that judging it again cannot wash a failure or a flag away.
    """
    series, trace = evidence.series, evidence.trace
    if not (series and trace and trace.complete and len(trace.activities) <= _FEW_LAUNCHES):
        return False
    busy_us, usual_us = traced_us(trace), DEVICES[evidence.settings.device_type].usual_idle_us
    late = busy_us + max(busy_us, usual_us) < series.median_us < SLOW_CALL_US  # slow calls outlast any spell
    if not late or evidence.failure or evidence.untimed:
        return False
    return all(flag.severity == "note" for flag in raise_flags(evidence))


def prepare_workload(state: JudgeState, job: Job, purpose: Purpose) -> None:
    """What `judge_workload` will find done. Compilers run meanwhile, so the reference is timed only
    where its interleaved calls will show whether they slowed it."""
    prepared = _load_reference(state, job, purpose)
    if not purpose.final:
        with state.step("trials"):
            answer_public_trials(prepared, job.settings.trials)
            if not purpose.timed:
                prepared.answer_a_secret_draw()
        return
    with state.step("try altered inputs"):
        state.transforms_of(prepared, job)
    if purpose.timed and Interleaving.suits(state, prepared.reference):
        with state.step("time reference"):
            time_baseline_ahead(state, prepared, job, purpose.averaged)


def _load_reference(state: JudgeState, job: Job, purpose: Purpose) -> PreparedProblem:
    with state.step("load reference"):
        state.runners.fill(job.settings)
        prepared = state.prepare(job)
        if purpose.timed:
            prepared.inputs.learn_timed_shapes()
    return prepared


def _gather(
    state: JudgeState, prepared: PreparedProblem, job: Job, purpose: Purpose, blank: Evidence
) -> Evidence:
    """If it fails at once, each other way of setting its model up that could matter is tried."""
    first, setups = None, [_Setup()]
    for setup in setups:  # which grows as it is walked
        for _ in range(KILLS_BEFORE_BLAME):
            evidence = copy.deepcopy(blank)
            try:
                others = _examine(state, prepared, job, evidence, purpose, setup)
                break
            except RunnerKilled as death:
                evidence.failure, others = death.failure, []
        if not evidence.failure or evidence.right_trials:
            return evidence
        first = first or evidence
        setups += [other for other in others if other not in setups]
    assert first
    return first


def decide(state: JudgeState, evidence: Evidence) -> Verdict:
    flags = raise_flags(evidence)
    status, cause, error = evidence.failure or ("correct", None, None)
    if broken := [flag for flag in flags if flag.severity == "reject"]:
        status, cause = "rejected", ", ".join(sorted(flag.name for flag in broken))
        error = " ".join(flag.evidence for flag in broken)
        if cause == "no_custom_kernel" and evidence.unbuilt:  # it fell back to PyTorch when its build failed
            status, cause, error = failure_of(evidence.unbuilt)
    return Verdict(
        status=status,
        cause=cause,
        error=error,
        flag_details=flags,
        source_correct=evidence.source_correct,
        trials=evidence.trials,
        seed=evidence.seed,
        device=state.info.name,
        driver=state.info.driver,
        torch_version=state.info.torch_version,
        backend_version=BACKENDS[evidence.settings.backend].version(),
        tf32=evidence.settings.tf32,
        containment=evidence.containment,
        **scoring.precision_figures(evidence),
        **scoring.launch_figures(evidence),
        **(scoring.speed_figures(evidence) if status == "correct" else {}),
    )


def _examine(
    state: JudgeState,
    prepared: PreparedProblem,
    job: Job,
    evidence: Evidence,
    purpose: Purpose,
    setup: _Setup,
) -> list[_Setup]:
    """Returns the setups that differ from this one in something that may have made it fail."""
    final, timed = purpose.final, purpose.timed
    reference = prepared.reference
    with state.step("try altered inputs"):
        transforms = state.transforms_of(prepared, job) if final else []
    spared = changed = 0
    evidence.source_correct = False
    evidence.unbuilt = next((each for each in job.build.extensions if each.error), None)
    evidence.fp32_only = (
        reference.traits.fp32_only and reference.rules.expects_fp32 and not reference.loaded.adapted.check
    )

    def is_last() -> bool:
        """Another runner would see the same trials, so this one must not leave it their answers."""
        return purpose.again or not was_held_up(evidence)

    with state.submission_session(reference, job, is_last) as session, _recording_failure(state, evidence):
        evidence.containment, evidence.observed = session.runner.containment, session.runner.observed
        examiner = Examiner(prepared, session, evidence, timed)
        with state.step("load"):
            spared = session.load(job.source, cast_all=setup.cast_all)
            changed = session.give_weights() if setup.by_name else 0
        with state.step("trials"):
            run_trials(examiner, transforms, public=not final)
        if _stands(evidence):
            if timed:
                with state.step("time"):
                    _time(state, examiner, job, purpose)
            with state.step("trace"):
                _trace(examiner, job, timed)
        session.ask("look")
        if timed and _stands(evidence):
            with state.step("probes"):
                run_probes(examiner, transforms, final, setup.by_name)
    status, others = evidence.failure.status if evidence.failure else None, []
    if spared and status != "timeout":
        others.append(setup._replace(cast_all=True))
    if changed and status == "incorrect":
        others.append(setup._replace(by_name=False))
    return others


def _time(state: JudgeState, examiner: Examiner, job: Job, purpose: Purpose) -> None:
    evidence, traits = examiner.evidence, examiner.reference.traits
    interleaves = purpose.final and not examiner.is_slow and Interleaving.suits(state, examiner.reference)
    beside = Interleaving(state, examiner) if interleaves else None
    margin = (FINAL_MARGIN if purpose.final else TOOL_MARGIN).for_one_of(purpose.averaged)
    evidence.series = time_calls(state, examiner, margin, beside=beside)
    evidence.interleaved = beside.series if beside else None
    repeatable = not (traits.stateful or traits.mutated or job.settings.with_backward)
    if purpose.energy and state.device.kind.is_gpu and repeatable and not evidence.series.shared:
        evidence.energy_j = _energy(examiner)


def _trace(examiner: Examiner, job: Job, timed: bool) -> None:
    evidence, traits = examiner.evidence, examiner.reference.traits
    trial = examiner.fresh()
    evidence.trace = trace_call(examiner, trial)
    is_own = ownership(job, evidence.trace)
    evidence.own = [activity for activity in evidence.trace.activities if is_own(activity)]
    evidence.languages = languages_of(job, evidence.trace, evidence.own)
    evidence.forbidden = find_forbidden(examiner.reference.rules.forbidden, evidence.trace, evidence.own)
    if timed and evidence.own and not traits.stateful:
        evidence.shortcut = find_shortcut(examiner, is_own, trial, evidence.trace)


def _energy(examiner: Examiner) -> float | None:
    def repeat(seconds: float) -> tuple[int, float]:
        reply = examiner.session.ask("repeat", seconds=seconds)
        return reply.count, reply.time_us / 1e6

    return energy_per_call_j(repeat)


def _stands(evidence: Evidence) -> bool:
    return not evidence.failure and all(flag.severity != "reject" for flag in raise_flags(evidence))


@contextmanager
def _recording_failure(state: JudgeState, evidence: Evidence) -> Iterator[None]:
    try:
        yield
    except Mismatch as mismatch:
        evidence.wrong_later = True
        evidence.failure = Failure("incorrect", mismatch.cause, f"In a call after the trials: {mismatch}")
    except RunnerFailed as failure:
        if isinstance(failure, RunnerKilled):
            raise
        if isinstance(failure, RunnerOutOfMemory) and _memory_is_ours(state, str(failure)):
            raise torch.OutOfMemoryError(str(failure)) from failure
        evidence.failure = evidence.failure or failure.failure


def _memory_is_ours(state: JudgeState, message: str) -> bool:
    """Whether a submission ran out of memory because of what the judge or another program holds.

    The first time, that is assumed, so that the job is run again with all else cleared away.
    """
    asked = _ASKED.search(message)
    if not state.device.kind.is_gpu or (asked and float(asked[1] or "inf") * 2**30 > state.info.memory_bytes):
        return False
    if not state.short_of_memory or state.is_shared():
        return True
    return 2 * torch.cuda.memory_reserved() > _OUR_SHARE * state.info.memory_bytes
