"""Judges one submission, from its first trial to its verdict."""

import enum
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from kernelsweep.evaluator.backends.backend import BACKENDS
from kernelsweep.evaluator.build.causes import failure_of
from kernelsweep.evaluator.judge import scoring
from kernelsweep.evaluator.judge.baselines import compiled_baseline, eager_baseline
from kernelsweep.evaluator.judge.evidence import Evidence
from kernelsweep.evaluator.judge.examiner import Examiner, Mismatch
from kernelsweep.evaluator.judge.flags import raise_flags
from kernelsweep.evaluator.judge.runners import RunnerFailed, RunnerKilled, RunnerOutOfMemory
from kernelsweep.evaluator.judge.state import JudgeState, PreparedProblem
from kernelsweep.evaluator.judge.timing import time_calls
from kernelsweep.evaluator.judge.tracing import (
    find_shortcut,
    is_torch_alone,
    languages_of,
    ownership,
    trace_call,
)
from kernelsweep.evaluator.judge.trials import run_trials
from kernelsweep.evaluator.profiling.energy import energy_per_call_j
from kernelsweep.evaluator.records.job import Evaluation, Job
from kernelsweep.evaluator.records.verdict import Failure, Verdict

# The same death this many times running is the submission's own doing.
_SAME_DEATHS = 3
# With less than this share of the device in other hands, running out of memory is the submission's fault.
_OUR_SHARE = 0.2
_ASKED = re.compile(r"Tried to allocate (?:(\d+\.\d+) GiB|more than)")


class Purpose(enum.Enum):
    CHECK = enum.auto()
    MEASURE = enum.auto()
    FINAL = enum.auto()


def check(state: JudgeState, job: Job) -> Evaluation:
    """What an agent's tool sees: trials on public seeds, and one traced call."""
    evidence = gather(state, state.prepare(job), job, Purpose.CHECK)
    return Evaluation(action=job.action, verdict=decide(state, evidence))


def measure(state: JudgeState, job: Job) -> Evaluation:
    """A check, and then the timing and the flags of a final verdict."""
    return _timed(state, job, Purpose.MEASURE)


def submit(state: JudgeState, job: Job) -> Evaluation:
    return _timed(state, job, Purpose.FINAL)


def _timed(state: JudgeState, job: Job, purpose: Purpose) -> Evaluation:
    prepared = state.prepare(job)
    evidence = gather(state, prepared, job, purpose)
    if evidence.series and _stands(evidence):
        evidence.baseline = eager_baseline(state, prepared, job, quiet_now=evidence.series.shared is False)
        if purpose is Purpose.FINAL and job.settings.compile_baseline:
            evidence.compiled = compiled_baseline(state, prepared, job, evidence.baseline)
    return Evaluation(action=job.action, verdict=decide(state, evidence))


def gather(state: JudgeState, prepared: PreparedProblem, job: Job, purpose: Purpose) -> Evidence:
    final = purpose is Purpose.FINAL
    seed = 0 if not final else secrets.randbits(31) if job.settings.seed is None else job.settings.seed
    replayable = final and job.settings.seed is not None
    for _ in range(_SAME_DEATHS):
        evidence = Evidence(job.settings, seed, replayable)
        try:
            if _examine(state, prepared, job, evidence, purpose, by_name=True):
                # A parameter can share the reference's name and shape and hold something else, such as its
                # transpose. Then it is the seed that must have made the two models agree.
                by_seed = Evidence(job.settings, seed, replayable)
                _examine(state, prepared, job, by_seed, purpose, by_name=False)
                return evidence if by_seed.failure and by_seed.trials == 1 else by_seed
            return evidence
        except RunnerKilled as death:
            evidence.failure = death.failure
    return evidence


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
        kernelbench_correct=evidence.kernelbench,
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
    by_name: bool,
) -> bool:
    """Returns whether copying the weights may be what made it fail."""
    final, timed = purpose is Purpose.FINAL, purpose is not Purpose.CHECK
    transforms = prepared.inputs.learn_transforms(state.barred_transforms) if final else []
    changed = 0
    evidence.kernelbench = False
    evidence.unbuilt = next((each for each in job.build.extensions if each.error), None)
    with state.submission_session(prepared.reference, job) as session, _recording_failure(state, evidence):
        evidence.containment, evidence.observed = session.runner.containment, session.runner.observed
        examiner = Examiner(prepared, session, evidence, timed)
        session.load(job.source)
        changed = session.give_weights() if by_name else 0
        run_trials(examiner, transforms, public=not final)
        if _stands(evidence):
            _measure(state, examiner, job, purpose)
        session.ask("look")
        if timed and job.settings.require_custom_kernel and _stands(evidence):
            evidence.torch_alone = is_torch_alone(examiner, transforms)
    failed_at_once = (
        evidence.failure is not None and evidence.failure.status == "incorrect" and evidence.trials == 1
    )
    return changed > 0 and failed_at_once


def _measure(state: JudgeState, examiner: Examiner, job: Job, purpose: Purpose) -> None:
    evidence, traits = examiner.evidence, examiner.reference.traits
    timed = purpose is not Purpose.CHECK
    if timed:
        evidence.series = time_calls(state, examiner)
        if (
            purpose is Purpose.FINAL
            and state.device.kind.is_gpu
            and not (traits.stateful or traits.mutated or evidence.series.shared)
        ):
            evidence.energy_j = _energy(examiner)
    trial = examiner.fresh()
    evidence.trace = trace_call(examiner, trial)
    is_own = ownership(job, evidence.trace)
    evidence.own = [activity for activity in evidence.trace.activities if is_own(activity)]
    evidence.languages = languages_of(job, evidence.trace, evidence.own)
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
