"""The judge's check, measure and submit. It takes all workloads through one phase before the next."""

import copy
import functools
import secrets
from collections.abc import Callable
from dataclasses import dataclass

import torch

from kernelsweep.evaluator.build.causes import MOST_KILLS
from kernelsweep.evaluator.judge import other_weights, probes, timing
from kernelsweep.evaluator.judge.baselines import compiled_baseline, eager_baseline
from kernelsweep.evaluator.judge.decision import decide
from kernelsweep.evaluator.judge.evidence import Evidence, Readings
from kernelsweep.evaluator.judge.flags import find_decoy, raise_flags
from kernelsweep.evaluator.judge.forbidden import find_forbidden
from kernelsweep.evaluator.judge.prepared import PreparedProblem
from kernelsweep.evaluator.judge.runners import RunnerFailed, RunnerKilled, RunnerOutOfMemory
from kernelsweep.evaluator.judge.state import JudgeState
from kernelsweep.evaluator.judge.submission_runner import Setup, SubmissionRunner
from kernelsweep.evaluator.judge.tracing import (
    at_its_quickest,
    find_shortcut,
    languages_of,
    looks_needed,
    ownership,
    trace_call,
)
from kernelsweep.evaluator.judge.trials import PUBLIC_SEED, answer_public_trials, run_trials
from kernelsweep.evaluator.judge.verifier import Mismatch, Verifier
from kernelsweep.evaluator.judge.workloads import is_timed, naming, parts_of
from kernelsweep.evaluator.profiling.energy import energy_per_call_j
from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.job import UNTIMED, Evaluation, Job
from kernelsweep.evaluator.records.verdict import Failure

# Running out of memory is the submission's fault if it had this share of the device, or twice what the
# reference needs and some more.
_FAIR_SHARE, _SPARE_BYTES = 0.8, 4 << 30


def judge(state: JudgeState, job: Job) -> Evaluation:
    """`check` makes public trials and a traced call. `measure` does all, and `submit` all in secret."""
    return Evaluation(action=job.action, verdict=decide(state.info, job, _Judging(state, job).gather()))


def prepare(state: JudgeState, job: Job) -> Evaluation:
    """What `judge` will find done for one workload's reference, while the submission is still being built."""
    assert job.ahead is not None
    parts = parts_of(job)
    part = parts[job.ahead]
    timed, prepared = _wants_times(job) and is_timed(part), _load_reference(state, part)
    if job.action != "submit":
        with state.step("trials"):
            answer_public_trials(prepared, part.settings.trials)
            if not timed:
                prepared.answer_a_secret_draw()
    if timed and job.action == "submit":
        with state.step("time reference"):
            eager_baseline(state, prepared, part, sum(map(is_timed, parts)), patient=False)
    return Evaluation(action=job.action)


@dataclass(eq=False)
class _Workload:
    job: Job  # with this workload alone
    evidence: Evidence
    setup: Setup
    readings: Readings | None = None
    ran_own_code: bool = False


class _Judging:
    def __init__(self, state: JudgeState, job: Job) -> None:
        self._state, self._job, self._final = state, job, job.action == "submit"
        chosen = job.settings.seed if self._final else PUBLIC_SEED
        self._seed = secrets.randbits(31) if chosen is None else chosen
        self._replayable = self._final and chosen is not None
        self._runner = SubmissionRunner(state, job)
        self._workloads = [_Workload(part, self._blank(part), Setup()) for part in parts_of(job)]
        self._scored = [each for each in self._workloads if is_timed(each.job)] or self._workloads
        self._timed = [each for each in self._workloads if is_timed(each.job) and _wants_times(job)]

    def gather(self) -> list[Evidence]:
        """For each workload that was reached."""
        state, traced = self._state, self._workloads
        state.runners.fill(self._job.settings)
        if self._timed:
            with state.step("time reference"):
                timing.turn_us(state, self._job.settings)
        with self._runner:
            reached = self._check_all()
            # A GPU's profiler slows every later launch, so there it is first only if a rejection is likely.
            ran_own_code = any(each.ran_own_code for each in self._scored)
            if not state.device.kind.is_gpu or (
                self._job.settings.require_custom_kernel and not ran_own_code
            ):
                self._phase("trace", traced, self._trace)
                traced = []
            self._phase("time", self._timed, self._time)
            self._phase("trace", traced, self._trace)
            self._phase("probes", self._workloads if self._job.action != "check" else [], self._probe)
        if self._all_stand():
            for workload in self._timed:
                with naming(workload.job.problem.workload):
                    self._add_baselines(workload)
            self._require_own_kernel()
        return [each.evidence for each in reached]

    def _check_all(self) -> list[_Workload]:
        """A final verdict goes on after a wrong answer, to show which other workloads are right."""
        for count, workload in enumerate(self._workloads, 1):
            with naming(workload.job.problem.workload):
                _load_reference(self._state, workload.job)
                with self._state.step("trials"):
                    self._check(workload)
            failure = workload.evidence.failure
            if _is_rejected(workload.evidence) or (
                failure and not (self._final and failure.status == "incorrect")
            ):
                return self._workloads[:count]
        return self._workloads

    def _check(self, workload: _Workload) -> None:
        """If it fails at once, each other way of setting its model up that could matter is tried."""
        first, setups = None, [Setup()]
        for setup in setups:  # which grows as it is walked
            workload.evidence, workload.setup = self._blank(workload.job), setup
            self._attempt(workload, self._run_trials)
            if not (failure := workload.evidence.failure) or workload.evidence.right_trials:
                return
            first = first or workload.evidence
            for other in self._runner.other_setups:
                could_help = failure.status == "incorrect" or (
                    other.cast_all != setup.cast_all and failure.status != "timeout"
                )
                setups += [other] * (could_help and other not in setups)
        assert first
        workload.evidence = first

    def _phase(self, name: str, workloads: list[_Workload], step: Callable[[_Workload], None]) -> None:
        for workload in workloads if self._all_stand() else ():
            with naming(workload.job.problem.workload), self._state.step(name):
                self._attempt(workload, step)
            if not _stands(workload.evidence):
                return
        self._require_own_kernel()

    def _require_own_kernel(self) -> None:
        """It may leave some sizes to PyTorch, but not all of those that are scored."""
        scored = [each.evidence for each in self._scored]
        if all(seen.trace and (not seen.own or find_decoy(seen)) for seen in scored):
            for seen in scored:
                seen.needs_own_kernel = True

    def _all_stand(self) -> bool:
        return all(_stands(each.evidence) for each in self._workloads)

    def _attempt(self, workload: _Workload, step: Callable[[_Workload], None]) -> None:
        """Records the step's failure. It must recur if it could have come from outside.

        That is a kill, or a lack of memory that another program has given back by the time we look.
        """
        before = workload.evidence
        for _ in range(MOST_KILLS):
            workload.evidence = evidence = copy.copy(before)
            killed = False
            try:
                step(workload)
            except Mismatch as mismatch:
                evidence.skipped = mismatch.is_total
                evidence.failure = Failure(
                    "incorrect", mismatch.cause, f"In a call after the trials: {mismatch}"
                )
            except RunnerFailed as failure:
                self._runner.drop()
                if isinstance(failure, RunnerOutOfMemory) and not self._had_room(workload):
                    raise torch.OutOfMemoryError(str(failure)) from failure
                evidence.failure = evidence.failure or failure.failure
                self._runner.was_killed |= (killed := isinstance(failure, RunnerKilled))
                if killed or (isinstance(failure, RunnerOutOfMemory) and self._state.is_shared()):
                    continue
            except torch.OutOfMemoryError:  # in the judge, while the submission was alive
                held = self._drop_and_weigh()
                if not (self._state.short_of_memory and held > self._fair_bytes(workload)):
                    raise
                said = (
                    f"It holds {held / 2**30:.0f} GiB between calls, which leaves no room for the reference."
                )
                evidence.failure = evidence.failure or Failure("crashed", "out of memory", said)
                if self._state.is_shared():
                    continue
            finally:
                evidence.containment = self._runner.containment
            return
        if killed and self._runner.sealed:
            raise HarnessError(
                f"the runner was killed from outside {MOST_KILLS} times, perhaps for want of memory"
            )

    def _had_room(self, workload: _Workload) -> bool:
        """Measured once its runner is gone, so nothing that a submission says or holds can change the answer.

        The first time it is taken to have had none, so that the job is run again with all else cleared away.
        """
        state = self._state
        if not state.device.kind.is_gpu:
            return True
        state.runners.wait_for_retired()
        free = state.device.free_share() * state.info.memory_bytes
        return state.short_of_memory and free >= self._fair_bytes(workload)

    def _drop_and_weigh(self) -> float:
        """The bytes of the device that its runner held."""
        state, before = self._state, self._state.device.free_share()
        self._runner.drop()
        state.runners.wait_for_retired()
        return (state.device.free_share() - before) * state.info.memory_bytes

    def _fair_bytes(self, workload: _Workload) -> float:
        needed = self._state.prepare(workload.job).reference.traits.peak_bytes
        return min(2 * needed + _SPARE_BYTES, _FAIR_SHARE * self._state.info.memory_bytes)

    def _blank(self, part: Job) -> Evidence:
        return Evidence(
            part.settings,
            self._seed,
            replayable=self._replayable,
            observed=self._runner.observed,
            unbuilt=next((each for each in part.build.extensions if each.error), None),
            needs_own_kernel=False,
        )

    def _verifier(self, workload: _Workload) -> Verifier:
        prepared = self._state.prepare(workload.job)
        return Verifier(prepared, self._runner.session(prepared.reference, workload.setup), workload.evidence)

    def _transforms(self, workload: _Workload) -> list[str]:
        return self._state.transforms_of(self._state.prepare(workload.job), workload.job)

    def _run_trials(self, workload: _Workload) -> None:
        prepared, evidence = self._state.prepare(workload.job), workload.evidence
        reference = prepared.reference
        transforms = None if self._job.action == "check" else self._transforms(workload)
        evidence.source_correct = False
        evidence.fp32_only = (
            reference.traits.fp32_only and reference.rules.expects_fp32 and not reference.loaded.adapted.check
        )

        def start() -> Verifier:
            return Verifier(prepared, self._runner.load(reference, workload.setup), evidence)

        verifier = run_trials(start, self._runner.drop, transforms, public=not self._final)
        verifier.session.ask("look")
        workload.ran_own_code = verifier.ran_own_code

    def _time(self, workload: _Workload) -> None:
        goal = (timing.FINAL if self._final else timing.TOOL).for_one_of(len(self._timed))
        workload.readings = timing.time_model(
            self._state, lambda: self._verifier(workload), self._runner.drop, goal
        )
        workload.evidence.clock_mhz = self._state.device.clock_mhz()
        verifier = self._verifier(workload)
        verifier.session.ask("look")
        settings, traits = workload.job.settings, verifier.reference.traits
        wanted = self._final and settings.measure_energy and len(self._workloads) == self._job.ranks == 1
        repeatable = not (traits.stateful or traits.mutated or settings.with_backward)
        if wanted and repeatable and self._state.device.kind.is_gpu and not workload.readings.shared:
            workload.evidence.energy_j = _energy(verifier)

    def _trace(self, workload: _Workload) -> None:
        verifier, evidence, job = self._verifier(workload), workload.evidence, workload.job
        timed, shared = workload in self._timed, workload.readings.shared if workload.readings else None
        traces = []
        for _ in range(looks_needed(self._state.device, shared) if timed else 1):
            traces.append(trace_call(verifier, trial := verifier.fresh()))
        evidence.trace = at_its_quickest(traces)
        is_own = ownership(job, evidence.trace)
        evidence.own = [activity for activity in evidence.trace.activities if is_own(activity)]
        evidence.languages = languages_of(job, evidence.trace, evidence.own)
        evidence.forbidden = find_forbidden(verifier.reference.rules.forbidden, evidence.trace, evidence.own)
        if timed and evidence.own and not verifier.reference.traits.stateful:
            evidence.shortcut = find_shortcut(verifier, is_own, trial, traces)
        verifier.session.ask("look")

    def _probe(self, workload: _Workload) -> None:
        """A sound model may be at odds with being watched or made twice, so a crash there shows nothing.

        Nor does a lack of memory, in those probes that need more than a trial.
        """
        transforms, by_name = self._transforms(workload), workload.setup.by_name
        matrices, constants, follow = (
            functools.partial(probe, transforms=transforms, by_name=by_name)
            for probe in (
                other_weights.try_matrices_of_one_sign,
                other_weights.try_other_constants,
                probes.follow_data,
            )
        )
        steps: list[Callable[[Verifier], None]] = [probes.look_for_overruns, matrices, constants]
        if workload.job.settings.require_custom_kernel and workload in self._scored:
            steps.append(follow)
        for step in steps:
            try:
                if not workload.evidence.failure:
                    step(self._verifier(workload))
            except (RunnerFailed, torch.OutOfMemoryError) as error:
                lacks_memory = isinstance(error, RunnerOutOfMemory | torch.OutOfMemoryError)
                if isinstance(error, RunnerKilled) or (lacks_memory and step is constants):
                    raise
                self._runner.drop()

    def _add_baselines(self, workload: _Workload) -> None:
        """Once the submission is gone, so that it cannot slow the reference."""
        state, job, evidence, readings = self._state, workload.job, workload.evidence, workload.readings
        assert readings
        prepared = state.prepare(job)
        with state.step("time reference"):
            evidence.timing = timing.settle(state, readings, job.settings, recent=self._final)
            evidence.baseline = eager_baseline(
                state, prepared, job, len(self._timed), patient=not readings.busy
            )
        if self._final and job.settings.compile_baseline and not evidence.untimed:
            with state.step("torch.compile"):
                evidence.compiled = compiled_baseline(state, prepared, job, evidence)


def _load_reference(state: JudgeState, job: Job) -> PreparedProblem:
    """With all that must be learnt on the reference alone, since learning rewinds it."""
    timed = job.action != "check" and is_timed(job)
    with state.step("load reference"):
        prepared = state.prepare(job)
        if timed:
            prepared.inputs.learn_timed_shapes()
    if job.action != "check":
        with state.step("try altered inputs"):
            state.transforms_of(prepared, job)
    return prepared


def _wants_times(job: Job) -> bool:
    return job.action != "check" and job.options != UNTIMED and not job.shares_a_card


def _energy(verifier: Verifier) -> float | None:
    def repeat(seconds: float) -> tuple[int, float]:
        reply = verifier.session.ask("repeat", seconds=seconds)
        return reply.count, reply.repeated_s

    verifier.call(verifier.fresh())
    return energy_per_call_j(repeat)


def _is_rejected(evidence: Evidence) -> bool:
    return any(flag.severity == "reject" for flag in raise_flags(evidence))


def _stands(evidence: Evidence) -> bool:
    return not (evidence.failure or _is_rejected(evidence))
