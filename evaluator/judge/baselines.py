"""The reference's own times, taken in a runner exactly as a submission's are, once for each problem.

No submission's runner may be alive meanwhile: it could slow the baseline that all others are held to.
"""

import torch
from torch.utils._pytree import tree_map_only

from kernelsweep.evaluator.judge.bench import Bench, Subject, conditions_of
from kernelsweep.evaluator.judge.evidence import Baseline, Evidence, Series
from kernelsweep.evaluator.judge.examiner import Examiner, Mismatch
from kernelsweep.evaluator.judge.runners import RunnerFailed, RunnerKilled, RunnerOutOfMemory
from kernelsweep.evaluator.judge.timing import time_calls
from kernelsweep.evaluator.judge.tracing import launches, trace_call
from kernelsweep.evaluator.profiling.ceilings import ceilings
from kernelsweep.evaluator.profiling.floor import floor_us
from kernelsweep.evaluator.profiling.work import measure_work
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
    _add_floors(bench, subject, baseline)
    return baseline


def _add_floors(bench: Bench, subject: Subject, baseline: Baseline) -> None:
    reference, inputs = subject.reference, subject.inputs.timed(0).inputs
    if reference.traits.mutated:
        inputs = tree_map_only(torch.Tensor, torch.clone, inputs)
    with reference.guard("its work was counted", allowance=5):
        work = measure_work(lambda: reference.model(*inputs))
    if work:
        limits = ceilings(bench.info, keep=not baseline.series.shared)
        baseline.floor_us = floor_us(work, limits, reference.settings)
        # What is written last may still be in the cache when the clock stops.
        beyond_cache = max(work.bytes - min(bench.info.cache_bytes, sum(reference.traits.output_sizes)), 0)
        baseline.bandwidth_floor_us = beyond_cache / limits.bandwidth_gb_s / 1000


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
