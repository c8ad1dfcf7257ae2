"""The reference's own times, taken in a runner exactly as a submission's are, once for each problem.

No submission's runner may be alive meanwhile: it could slow the baseline that all others are held to.
"""

import torch

from kernelsweep.evaluator.judge.bench import Bench, Subject, conditions_of
from kernelsweep.evaluator.judge.evidence import Baseline, Evidence, Series
from kernelsweep.evaluator.judge.examiner import Examiner, Mismatch
from kernelsweep.evaluator.judge.reference import TIMED_SHAPE_SEED
from kernelsweep.evaluator.judge.runners import RunnerFailed, RunnerKilled, RunnerOutOfMemory
from kernelsweep.evaluator.judge.timing import time_calls
from kernelsweep.evaluator.judge.tracing import launches, trace_call
from kernelsweep.evaluator.profiling.ceilings import Ceilings, ceilings
from kernelsweep.evaluator.profiling.floor import floor_us
from kernelsweep.evaluator.profiling.work import Work, measure_work
from kernelsweep.evaluator.records.base import BadProblem, HarnessError
from kernelsweep.evaluator.records.job import Job

# Dynamo unrolls a Python loop, and takes minutes over one this long.
_MOST_LAUNCHES_COMPILED = 3000


def eager_baseline(bench: Bench, subject: Subject, job: Job, quiet_now: bool) -> Baseline:
    key = ("eager", conditions_of(job))
    known: Baseline | None = bench.measured.get(key)
    if known is None or (known.series.shared and quiet_now):
        try:
            known = bench.measured[key] = _measure_eager(bench, subject, job)
        except RunnerOutOfMemory as error:
            raise torch.OutOfMemoryError(str(error)) from error
        except RunnerKilled as error:
            raise HarnessError(f"the reference's runner was killed: {error}") from error
        except RunnerFailed as error:
            raise BadProblem(f"The reference cannot be timed in a runner: {error}") from error
        except Mismatch as error:
            raise BadProblem(f"The reference does not agree with itself: {error}") from error
    return known


def compiled_baseline(bench: Bench, subject: Subject, job: Job, eager: Baseline) -> Series | str:
    """Or the reason why there is none."""
    key = ("compiled", conditions_of(job))
    if key not in bench.measured:
        bench.measured[key] = _measure_compiled(bench, subject, job, eager)
    result: Series | str = bench.measured[key]
    return result


def _measure_eager(bench: Bench, subject: Subject, job: Job) -> Baseline:
    with bench.session(subject.reference) as session:
        session.load(None)
        session.give_weights()
        examiner = Examiner(subject, session, Evidence(job.settings, seed=0))
        series = time_calls(bench, examiner)
        baseline = Baseline(series, trace_call(examiner, examiner.fresh()), session.runner.observed)
    _add_floors(bench, subject, job, baseline)
    return baseline


def ceilings_of(bench: Bench) -> Ceilings:
    key = ("ceilings", torch.get_num_threads())
    if key not in bench.measured:
        bench.measured[key] = ceilings(bench.info, keep=not bench.watch_neighbours().seen())
    limits: Ceilings = bench.measured[key]
    return limits


def work_of(bench: Bench, job: Job) -> Work | None:
    """At the shapes that are timed."""
    reference = bench.subject(job).reference
    if (key := ("work", conditions_of(job))) not in bench.measured:
        inputs = reference.draw(TIMED_SHAPE_SEED)
        with reference.guard("its work was counted", allowance=10):
            bench.measured[key] = measure_work(lambda: reference.model(*inputs))
        reference.rewind()
    work: Work | None = bench.measured[key]
    return work


def _add_floors(bench: Bench, subject: Subject, job: Job, baseline: Baseline) -> None:
    if work := work_of(bench, job):
        limits = ceilings_of(bench)
        baseline.floor_us = floor_us(work, limits, job.settings)
        # What is written last may still be in the cache when the clock stops.
        cached = min(bench.info.cache_bytes, sum(subject.reference.traits.output_sizes))
        baseline.bandwidth_floor_us = max(work.bytes - cached, 0) / limits.bandwidth_gb_s / 1000


def _measure_compiled(bench: Bench, subject: Subject, job: Job, eager: Baseline) -> Series | str:
    if (count := len(launches(eager.trace))) > _MOST_LAUNCHES_COMPILED:
        return f"it was not tried on a reference with {count:,} launches"
    try:
        with bench.session(subject.reference) as session:
            session.load(None, compiled=True)
            session.give_weights()
            return time_calls(bench, Examiner(subject, session, Evidence(job.settings, seed=0)))
    except RunnerKilled as error:
        raise HarnessError(f"the reference's runner was killed: {error}") from error
    except RunnerFailed as error:
        return f"it failed: {str(error)[-300:]}"
    except Mismatch as error:
        return f"its output is not the eager one: {error}"
