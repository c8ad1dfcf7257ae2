"""Makes each call of a model and checks it. Trials, timed calls and traced calls all come through here."""

import dataclasses
import functools
import secrets
from collections.abc import Callable

import torch

from kernelsweep.evaluator.judge.chunks import all_finite, checksum
from kernelsweep.evaluator.judge.compare import Comparison, Errors, Outputs, compare
from kernelsweep.evaluator.judge.evidence import Evidence
from kernelsweep.evaluator.judge.inputs import Trial, derive
from kernelsweep.evaluator.judge.prepared import PreparedProblem
from kernelsweep.evaluator.judge.session import CallResult, Session
from kernelsweep.evaluator.judge.ties import with_ties_broken_alike
from kernelsweep.problems.adapting import Checker

# Well above what fp32 rounding gives, and well below TF32 or half precision.
_FP32_ERROR = 2e-5
_TIMES_WORSE = 20
_TIES = "ties"  # the name under which that experiment is barred, if it kills a judge
SLOW_CALL_US = 100_000
_FEWEST_SLOW_TRIALS = 3


class Mismatch(Exception):
    def __init__(self, result: Comparison) -> None:
        super().__init__(result.mismatch)
        self.cause = result.cause


class Examiner:
    def __init__(
        self, prepared: PreparedProblem, session: Session, evidence: Evidence, timed: bool = True
    ) -> None:
        self.timed = timed
        self.prepared, self.session, self.evidence = prepared, session, evidence
        self.reference = prepared.reference
        self._barred = prepared.barred
        self._earlier: set[tuple[int, ...]] = set()
        self._fresh = 0
        self.calls_at_timed_shapes = 0  # in a row, up to the last
        self.is_slow = False  # by its last call
        self._slow_trials: list[tuple[CallResult, bool]] = []
        self._fresh_seed = evidence.seed if evidence.replayable else secrets.randbits(63)

    def fresh(self) -> Trial:
        if not self.evidence.replayable and (ready := self.prepared.take_secret_draw()):
            return ready
        self._fresh += 1
        return self.prepared.inputs.timed(derive(self._fresh_seed, "timed", self._fresh))

    def call(self, trial: Trial, method: str = "call") -> CallResult:
        call = self.session.call(trial, method, cold=self.timed and method != "untimed_call")
        like_timed = self.prepared.inputs.is_like_timed(trial)
        self.calls_at_timed_shapes = self.calls_at_timed_shapes + 1 if like_timed else 0
        self.is_slow = call.reply.time_us >= SLOW_CALL_US
        self.evidence.changed_inputs.update(call.changed_inputs)
        for path, leaf in call.answer.leaves.items():
            if leaf.kind == "subclass":
                self.evidence.subclass = f"{path} is a {leaf.description}"[:200]
        return call

    def keep_if_slow(self, call: CallResult) -> None:
        """For a trial on secret, unaltered inputs. After a warm-up, it is all that a timed call is."""
        if self.is_slow and self.calls_at_timed_shapes > 1 and self.prepared.inputs.draws_afresh:
            self._slow_trials.append((call.without_answer(), self.reference.device.is_busy()))

    def take_slow_trials(self) -> list[tuple[CallResult, bool]]:
        """Each with whether the device was busy. None, unless every trial after the first was kept."""
        kept, self._slow_trials = self._slow_trials, []
        return kept if _FEWEST_SLOW_TRIALS <= len(kept) == self.evidence.settings.trials - 1 else []

    def verify(self, trial: Trial, call: CallResult) -> None:
        """For calls after the trials. Raises Mismatch."""
        if (result := self.judge(trial, call)).mismatch:
            raise Mismatch(result)

    def judge(
        self, trial: Trial, call: CallResult, public: bool = False, by_source: bool = False
    ) -> Comparison:
        """With `by_source`, the rule of the problem's own harness is asked as well."""
        expected = self.expected(trial, public)
        if expected is None:
            return Comparison(Errors())
        exact = self.exact(trial)
        result = self.compare(trial, expected, call.answer, exact)
        if by_source and (rule := self.reference.loaded.adapted.source_rule):
            result.source_correct = not self.reference.complaint(rule, trial.inputs, expected, call.answer)
        sums = tuple(map(checksum, call.answer.tensors.values()))
        if result.mismatch:
            self.evidence.stale |= sums in self._earlier and any(sums)
            return result
        self._earlier.add(sums)
        self.evidence.excused = self.evidence.excused or result.excused
        if self.evidence.fp32_only and result.errors.relative_rms > _FP32_ERROR:
            self._weigh_precision(result, expected, call.answer, exact)
        return result

    def exact(self, trial: Trial) -> Callable[[], Outputs | None]:
        return functools.cache(lambda: self.reference.exact(trial.inputs, trial.seed, trial.transform))

    def compare(
        self, trial: Trial, expected: Outputs, actual: Outputs, exact: Callable[[], Outputs | None]
    ) -> Comparison:
        reference = self.reference
        rules = dataclasses.replace(reference.rules, grows=trial.transform is not None)
        if check := reference.loaded.adapted.check:
            return self._ask_checker(check, trial, expected, actual, compare(expected, actual, rules))
        result = compare(expected, actual, rules, exact)
        if not result.mismatch or result.cause == "wrong shape or type":
            return result
        if not reference.may_select or reference.traits.stateful or _TIES in self._barred:
            return result
        rerun = functools.partial(reference.attempt, trial.inputs, trial.seed, _TIES)
        if (alike := with_ties_broken_alike(rerun, actual, rules)) is None:
            reference.may_select = False
            return result
        return dataclasses.replace(compare(alike, actual, rules, exact), source_correct=result.source_correct)

    def _ask_checker(
        self, check: Checker, trial: Trial, expected: Outputs, actual: Outputs, ours: Comparison
    ) -> Comparison:
        """A checker's bounds were chosen for the problem's own inputs, so on altered ones ours count too."""
        said = self.reference.complaint(check, trial.inputs, expected, actual)
        excused = (
            said
            and trial.transform
            and (not ours.mismatch or self.reference.refuses_itself(trial.inputs, expected))
        )
        if said and not excused:
            return dataclasses.replace(ours, mismatch=said)
        # It may be another of many right answers, and its distance from the reference's is then no error.
        return Comparison(Errors() if ours.mismatch else ours.errors, source_correct=ours.source_correct)

    def errors_from_exact(
        self, exact: Outputs | None, expected: Outputs, actual: Outputs
    ) -> tuple[float, float] | None:
        """The submission's relative error and the reference's."""
        if exact is None or exact.tensors.keys() != expected.tensors.keys():
            return None
        if any(exact.tensors[path].shape != tensor.shape for path, tensor in expected.tensors.items()):
            return None
        rounded = Outputs(
            expected.leaves, {p: exact.tensors[p].to(t.dtype) for p, t in expected.tensors.items()}
        )
        theirs, ours = (
            compare(rounded, side, self.reference.rules).errors.relative_rms for side in (actual, expected)
        )
        return theirs, ours

    def expected(self, trial: Trial, public: bool = False) -> Outputs | None:
        """None for altered inputs that the reference cannot take."""
        if trial.transform:
            altered = self.reference.attempt(trial.inputs, trial.seed, trial.transform)
            return altered if altered and all(map(all_finite, altered.tensors.values())) else None
        return self.prepared.answer(trial, public)

    def _weigh_precision(
        self, result: Comparison, expected: Outputs, actual: Outputs, exact: Callable[[], Outputs | None]
    ) -> None:
        if self.evidence.settings.tf32 or self.evidence.imprecision:
            return
        try:
            errors = self.errors_from_exact(exact(), expected, actual)
        except torch.OutOfMemoryError:  # it passed: without room for fp64, its error is all we can show
            errors = (result.errors.relative_rms, 0.0)
        # Against fp64, a tie that it broke its own way would count as an error.
        if errors and min(errors[0], result.errors.relative_rms) > max(_FP32_ERROR, _TIMES_WORSE * errors[1]):
            self.evidence.imprecision = errors
