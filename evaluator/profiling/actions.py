"""The judge's actions that look inside a kernel: profile, roofline, disassemble and sanitize."""

import functools
from collections.abc import Callable, Sequence

import torch

from kernelsweep.evaluator.build.staging import extensions_folder
from kernelsweep.evaluator.judge import judging
from kernelsweep.evaluator.judge.baselines import ceilings_of, work_of
from kernelsweep.evaluator.judge.bench import Bench, Subject
from kernelsweep.evaluator.judge.runners import RunnerFailed, RunnerKilled, RunnerOutOfMemory
from kernelsweep.evaluator.judge.session import Session
from kernelsweep.evaluator.judge.tracing import base_name, ownership
from kernelsweep.evaluator.profiling import disassembly, ncu, sanitizer
from kernelsweep.evaluator.profiling.assembly import kernels_of, with_counters
from kernelsweep.evaluator.profiling.floor import floor_us
from kernelsweep.evaluator.profiling.render import fill, render
from kernelsweep.evaluator.profiling.tools import Unavailable
from kernelsweep.evaluator.profiling.under_tool import run_under
from kernelsweep.evaluator.records.base import BadProblem, HarnessError
from kernelsweep.evaluator.records.job import Evaluation, Job
from kernelsweep.evaluator.records.profile import KernelProfile, Profile
from kernelsweep.evaluator.records.verdict import Verdict

_Action = Callable[[Bench, Job], Evaluation]
_COPIES = ("Memcpy", "Memset")
_TRACES = 3
_LISTED_KERNELS = 10
_COUNTERS = "throughput, cache hits, occupancy, registers, launch shape, stalls and the roofline placement"


def _explaining_failure(action: _Action) -> _Action:
    @functools.wraps(action)
    def guarded(bench: Bench, job: Job) -> Evaluation:
        try:
            return action(bench, job)
        except Unavailable as reason:  # no fault of the submission, and asking again would not help
            return Evaluation(action=job.action, report=f"This tool is not available here: {reason}.")
        except RunnerFailed as failure:
            # A check knows whose fault a kill or a lack of memory is.
            doubtful = isinstance(failure, RunnerKilled | RunnerOutOfMemory)
            checked = judging.check(bench, job).verdict if doubtful else None
            if checked and checked.status == "correct":
                return Evaluation(
                    action=job.action, report=f"This tool failed, though the kernel runs: {failure}"
                )
            return Evaluation(
                action=job.action, verdict=checked or Verdict(status=failure.status, error=str(failure))
            )

    return guarded


def submit(bench: Bench, job: Job) -> Evaluation:
    """With a profile, if the settings ask for one. Nothing that goes wrong in it changes the verdict."""
    answer = judging.submit(bench, job)
    if not (job.settings.profile_submission and answer.ok):
        return answer
    try:
        looked = profile(bench, job)
    except (torch.OutOfMemoryError, HarnessError, BadProblem) as error:
        return answer.model_copy(update={"report": f"It could not be profiled: {error}"})
    report = f"It could not be profiled: {looked.verdict.error}" if looked.verdict else looked.report
    return answer.model_copy(update={"profile": looked.profile, "report": report})


@_explaining_failure
def profile(bench: Bench, job: Job) -> Evaluation:
    subject = bench.subject(job)
    with bench.submission_session(subject.reference, job) as session:
        _warm_up(session, subject, job)
        neighbours = bench.watch_neighbours()
        replies = [session.call(subject.inputs.timed(seed), "trace").reply for seed in range(_TRACES)]
        shared = neighbours.seen()
    traces = [reply.trace for reply in replies if reply.trace]
    complete = [trace for trace in traces if trace.complete]
    kernels = kernels_of(complete or traces, ownership(job))
    roof = ceilings_of(bench)
    counted, missing = _counters(bench, job, kernels)
    if not complete:
        missing.append("torch's profiler dropped events, so kernels may be missing.")
    if shared:
        missing.append("Another program was using the device, so these figures may be off.")
    result = Profile(
        source="ncu" if counted else "torch",
        kernels=[with_counters(kernel, counted, roof) for kernel in kernels[:_LISTED_KERNELS]],
        time_us=sum(kernel.time_us for kernel in kernels),
        launches=sum(kernel.launches for kernel in kernels),
        floor_us=floor_us(work_of(bench, job), roof, job.settings),
        missing=" ".join(missing) or None,
    )
    return Evaluation(action=job.action, profile=result, report=render(result))


def roofline(bench: Bench, job: Job) -> Evaluation:
    work, roof = work_of(bench, job), ceilings_of(bench)
    report = fill(
        "roofline",
        device=bench.info.name,
        threads=job.settings.cpu_threads if bench.device.type == "cpu" else None,
        ceilings=roof,
        work=work,
        floor_us=floor_us(work, roof, job.settings),
    )
    return Evaluation(action=job.action, report=report)


@_explaining_failure
def disassemble(bench: Bench, job: Job) -> Evaluation:
    _require_gpu(bench)
    form = _option(job, "format", disassembly.FORMATS)
    subject = bench.subject(job)
    with bench.submission_session(subject.reference, job) as session:
        scratch = session.runner.scratch
        if job.settings.backend == "triton" or not job.build.extensions:
            _warm_up(session, subject, job)  # Triton compiles a kernel when it is first called
        session.runner.stop()
        binaries = sorted([*extensions_folder(scratch).glob("*.so"), *scratch.glob("triton/*/*.cubin")])
        return Evaluation(action=job.action, report=disassembly.disassemble(binaries, form, scratch))


@_explaining_failure
def sanitize(bench: Bench, job: Job) -> Evaluation:
    _require_gpu(bench)
    check = _option(job, "tool", sanitizer.CHECKS)
    bench.subject(job)  # a reference that cannot load is the problem's fault
    bench.tidy()
    run = run_under(sanitizer.command(check), job, bench.folder, warm_up=False, env=sanitizer.ENVIRONMENT)
    if report := sanitizer.describe_findings(check, run.log, job.source, job.build.extensions):
        return Evaluation(action=job.action, report=report)
    sanitizer.require_support(run.log or run.ending.output)
    if run.reply and run.reply.failure:
        raise RunnerFailed("crashed", run.reply.failure.text)
    if run.reply is None:
        said = run.ending.output.strip()[-500:]
        raise Unavailable(
            f"the call did not finish under the sanitizer, which {run.ending.describe()}. {said}"
        )
    return Evaluation(action=job.action, report=sanitizer.describe_clean(check, run.log))


def _warm_up(session: Session, subject: Subject, job: Job) -> None:
    session.load(job.source)
    session.give_weights()
    session.call(subject.inputs.timed(0))


def _counters(bench: Bench, job: Job, kernels: list[KernelProfile]) -> tuple[list[ncu.Launch], list[str]]:
    """What ncu measured, and what is missing."""
    if bench.device.type != "cuda":
        return [], ["On a CPU there are only times, for each top-level operator and extension call."]
    if all(kernel.name.startswith(_COPIES) for kernel in kernels):
        return [], []
    too_many = sum(kernel.launches for kernel in kernels) > ncu.MOST_LAUNCHES
    longest = [base_name(kernel.name) for kernel in kernels if not kernel.name.startswith(_COPIES)]
    bench.tidy()
    try:
        run = run_under(ncu.command(longest if too_many else []), job, bench.folder, warm_up=True)
        if not (launches := ncu.read_launches(run.log)):
            raise Unavailable(
                f"ncu {run.ending.describe()}"
                if run.ending.limit
                else ncu.explain_failure(run.ending.output + run.log)
            )
    except Unavailable as reason:
        return [], [f"Missing: {_COUNTERS}, because {reason}. The times are from torch's profiler."]
    return launches, ["There are many launches, so counters cover the first of each long kernel."] * too_many


def _require_gpu(bench: Bench) -> None:
    if bench.device.type != "cuda":
        raise Unavailable("it needs a GPU")


def _option(job: Job, name: str, choices: Sequence[str]) -> str:
    if (choice := job.options.get(name, choices[0])) not in choices:
        raise Unavailable(f"{name} must be {' or '.join(choices)}, not {choice!r}")
    return choice
