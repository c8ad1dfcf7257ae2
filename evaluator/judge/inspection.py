"""The judge's actions that look inside a kernel: profile, roofline, disassemble and sanitize."""

import functools
from collections.abc import Callable, Sequence

import torch

from kernelsweep.evaluator.backends.backend import BACKENDS
from kernelsweep.evaluator.build.importing.staging import extensions_folder
from kernelsweep.evaluator.build.jit_cache import jit_folder
from kernelsweep.evaluator.judge import judging, workloads
from kernelsweep.evaluator.judge.baselines import ceilings_of, work_of
from kernelsweep.evaluator.judge.prepared import PreparedProblem
from kernelsweep.evaluator.judge.runners import RunnerFailed, RunnerKilled, RunnerOutOfMemory
from kernelsweep.evaluator.judge.session import Session
from kernelsweep.evaluator.judge.state import JudgeState
from kernelsweep.evaluator.judge.submission_runner import Setup, SubmissionRunner
from kernelsweep.evaluator.judge.tracing import base_name, ownership
from kernelsweep.evaluator.judge.under_tool import run_under
from kernelsweep.evaluator.profiling import disassembly, ncu, sanitizer
from kernelsweep.evaluator.profiling.diagnosis import kernels_of, with_counters
from kernelsweep.evaluator.profiling.floor import floor_us
from kernelsweep.evaluator.profiling.render import fill, render
from kernelsweep.evaluator.profiling.tools import Unavailable
from kernelsweep.evaluator.records.base import BadProblem, HarnessError
from kernelsweep.evaluator.records.job import Evaluation, Job
from kernelsweep.evaluator.records.profile import KernelProfile, Profile
from kernelsweep.evaluator.records.verdict import Verdict

_Action = Callable[[JudgeState, Job], Evaluation]
_COPIES = ("Memcpy", "Memset")
_TRACES = 3
_LISTED_KERNELS = 10
_COUNTERS = "throughput, cache hits, occupancy, registers, launch shape, stalls and the roofline placement"


def _explaining_failure(action: _Action) -> _Action:
    @functools.wraps(action)
    def guarded(state: JudgeState, job: Job) -> Evaluation:
        try:
            return action(state, workloads.first_timed(job))
        except Unavailable as reason:  # no fault of the submission, and asking again would not help
            return Evaluation(action=job.action, report=f"This tool is not available here: {reason}.")
        except RunnerFailed as failure:
            # A check knows whose fault a kill or a lack of memory is.
            doubtful = isinstance(failure, RunnerKilled | RunnerOutOfMemory)
            checked = (
                judging.judge(state, job.model_copy(update={"action": "check"})).verdict if doubtful else None
            )
            if checked and checked.status == "correct":
                return Evaluation(
                    action=job.action, report=f"This tool failed, though the kernel runs: {failure}"
                )
            return Evaluation(action=job.action, verdict=checked or Verdict.failed(failure.failure))

    return guarded


def with_profile(state: JudgeState, job: Job, answer: Evaluation) -> Evaluation:
    """Adds a profile to a final verdict. Nothing that goes wrong in it changes the verdict."""
    try:
        looked = profile(state, job)
    except (torch.OutOfMemoryError, HarnessError, BadProblem) as error:
        return answer.model_copy(update={"report": f"It could not be profiled: {error}"})
    report = f"It could not be profiled: {looked.verdict.error}" if looked.verdict else looked.report
    return answer.model_copy(update={"profile": looked.profile, "report": report})


@_explaining_failure
def profile(state: JudgeState, job: Job) -> Evaluation:
    prepared = state.prepare(job)
    with SubmissionRunner(state, job) as runner:
        session = _warmed_up(runner, prepared)
        neighbours = state.watch_neighbours()
        replies = [session.call(prepared.inputs.timed(seed), "trace").reply for seed in range(_TRACES)]
        shared = neighbours()
    traces = [reply.trace for reply in replies if reply.trace]
    if not traces:
        raise session.runner.forgery("left the trace out of its reply")
    complete = [trace for trace in traces if trace.complete]
    kernels = kernels_of(complete or traces, ownership(job, traces[-1]))
    roof = ceilings_of(state)
    counted, missing = _counters(state, job, kernels)
    if not complete:
        missing.append("torch's profiler dropped events, so kernels may be missing.")
    if shared:
        missing.append("Another program was using the device, so these figures may be off.")
    result = Profile(
        source="ncu" if counted else "torch",
        kernels=[with_counters(kernel, counted, roof) for kernel in kernels[:_LISTED_KERNELS]],
        time_us=sum(kernel.time_us for kernel in kernels),
        launches=sum(kernel.launches for kernel in kernels),
        floor_us=floor_us(work_of(state, job), roof, job.settings),
        missing=" ".join(missing) or None,
    )
    return Evaluation(action=job.action, profile=result, report=render(result))


def roofline(state: JudgeState, job: Job) -> Evaluation:
    work, roof = work_of(state, workloads.first_timed(job)), ceilings_of(state)
    report = fill(
        "roofline",
        device=state.info.name,
        threads=None if state.device.kind.is_gpu else job.settings.cpu_threads,
        ceilings=roof,
        work=work,
        floor_us=floor_us(work, roof, job.settings),
    )
    return Evaluation(action=job.action, report=report)


@_explaining_failure
def disassemble(state: JudgeState, job: Job) -> Evaluation:
    _require_gpu(state)
    form = _option(job, "format", disassembly.FORMATS)
    prepared = state.prepare(job)
    with SubmissionRunner(state, job) as runner:
        session = runner.start()
        scratch = session.runner.scratch
        if not (BACKENDS[job.settings.backend].builds_extensions and job.build.extensions):
            _warmed_up(runner, prepared)  # a JIT compiler builds a kernel when it is first called
        session.runner.stop()
        binaries = sorted([*extensions_folder(scratch).glob("*.so"), *jit_folder(scratch).rglob("*.cubin")])
        return Evaluation(action=job.action, report=disassembly.disassemble(binaries, form, scratch))


@_explaining_failure
def sanitize(state: JudgeState, job: Job) -> Evaluation:
    _require_gpu(state)
    check = _option(job, "tool", sanitizer.CHECKS)
    run = run_under(sanitizer.command(check), state, job, warm_up=False, env=sanitizer.ENVIRONMENT)
    if report := sanitizer.describe_findings(check, run.log, job.source, job.build.extensions):
        return Evaluation(action=job.action, report=report)
    sanitizer.require_support(run.log or run.ending.output)
    if run.reply and (raised := run.reply.raised):
        raise RunnerFailed(raised.status, raised.cause, raised.text)
    if run.reply is None:
        said = run.ending.output.strip()[-500:]
        raise Unavailable(
            f"the call did not finish under the sanitizer, which {run.ending.describe()}. {said}"
        )
    return Evaluation(action=job.action, report=sanitizer.describe_clean(check, run.log))


def _warmed_up(runner: SubmissionRunner, prepared: PreparedProblem) -> Session:
    session = runner.load(prepared.reference, Setup())
    session.call(prepared.inputs.timed(0))
    return session


def _counters(
    state: JudgeState, job: Job, kernels: list[KernelProfile]
) -> tuple[list[ncu.Launch], list[str]]:
    """What ncu measured, and what is missing."""
    if not state.device.kind.is_gpu:
        return [], ["On a CPU there are only times, for each top-level operator and extension call."]
    if all(kernel.name.startswith(_COPIES) for kernel in kernels):
        return [], []
    too_many = sum(kernel.launches for kernel in kernels) > ncu.MOST_LAUNCHES
    longest = [base_name(kernel.name) for kernel in kernels if not kernel.name.startswith(_COPIES)]
    try:
        run = run_under(ncu.command(longest if too_many else []), state, job, warm_up=True)
        if not (launches := ncu.read_launches(run.log)):
            raise Unavailable(
                f"ncu {run.ending.describe()}"
                if run.ending.limit
                else ncu.explain_failure(run.ending.output + run.log)
            )
    except Unavailable as reason:
        return [], [f"Missing: {_COUNTERS}, because {reason}. The times are from torch's profiler."]
    if too_many:
        return launches, ["There are many launches, so counters cover the first of each long kernel."]
    return launches, []


def _require_gpu(state: JudgeState) -> None:
    if not state.device.kind.is_gpu:
        raise Unavailable("it needs a GPU")


def _option(job: Job, name: str, choices: Sequence[str]) -> str:
    if (choice := job.options.get(name, choices[0])) not in choices:
        raise Unavailable(f"{name} must be {' or '.join(choices)}, not {choice!r}")
    return choice
