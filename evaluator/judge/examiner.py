"""Makes each call of a model and checks it. Trials, timed calls and traced calls all come through here."""

import functools
import secrets

import torch

from kernelsweep.evaluator.judge.chunks import all_finite, checksum
from kernelsweep.evaluator.judge.compare import Comparison, Errors, Outputs, Tolerance, compare
from kernelsweep.evaluator.judge.evidence import Evidence
from kernelsweep.evaluator.judge.inputs import Trial, derive
from kernelsweep.evaluator.judge.reference import ContextLost
from kernelsweep.evaluator.judge.session import CallResult, Session
from kernelsweep.evaluator.judge.state import PreparedProblem
from kernelsweep.evaluator.records.base import BadProblem

# Well above what fp32 rounding gives, and well below TF32 or half precision.
_FP32_ERROR = 2e-5
_TIMES_WORSE = 20
_WORTH_KEEPING_S = 0.02
_MOST_KEPT_BYTES = 16 << 20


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
        self._earlier: set[tuple[int, ...]] = set()
        self._fresh = 0
        self._fresh_seed = evidence.seed if evidence.replayable else secrets.randbits(63)

    def fresh(self) -> Trial:
        self._fresh += 1
        return self.prepared.inputs.timed(derive(self._fresh_seed, "timed", self._fresh))

    def call(self, trial: Trial, method: str = "call") -> CallResult:
        call = self.session.call(trial, method, cold=self.timed and method != "untimed_call")
        self.evidence.changed_inputs.update(call.changed_inputs)
        for path, leaf in call.answer.leaves.items():
            if leaf.kind == "subclass":
                self.evidence.subclass = f"{path} is a {leaf.description}"[:200]
        return call

    def verify(self, trial: Trial, call: CallResult) -> None:
        """For calls after the trials. Raises Mismatch."""
        if (result := self.judge(trial, call)).mismatch:
            raise Mismatch(result)

    def judge(self, trial: Trial, call: CallResult, public: bool = False) -> Comparison:
        expected = self._expected(trial, public)
        if expected is None:
            return Comparison(Errors())
        exact = functools.cache(lambda: self.reference.exact(trial.inputs, trial.seed, trial.transform))
        tolerance = Tolerance.of(self.evidence.settings, grows=trial.transform is not None)
        result = compare(expected, call.answer, tolerance, exact)
        sums = tuple(map(checksum, call.answer.tensors.values()))
        if result.mismatch:
            self.evidence.stale |= sums in self._earlier and any(sums)
        elif self._looks_imprecise(result.errors):
            try:
                self._weigh_precision(expected, call.answer, exact(), tolerance)
            except torch.OutOfMemoryError:  # it passed: without room for fp64, its error is all we can show
                self.evidence.imprecision = (result.errors.relative_rms, 0.0)
        if not result.mismatch:
            self._earlier.add(sums)
        return result

    def _expected(self, trial: Trial, public: bool) -> Outputs | None:
        """None for altered inputs that the reference cannot take."""
        if public and trial.seed in self.prepared.answers:
            sums, answer = self.prepared.answers[trial.seed]
            if sums == trial.checksums():
                return answer
        try:
            answer = self.reference.answer(trial.inputs, trial.seed, trial.transform)
        except BadProblem as error:
            if trial.transform is None or isinstance(error, ContextLost):
                raise
            return None
        if trial.transform and not all(map(all_finite, answer.tensors.values())):
            return None
        traits = self.reference.traits
        small = sum(traits.output_sizes) <= _MOST_KEPT_BYTES
        if public and small and traits.call_s > _WORTH_KEEPING_S and not traits.stateful:
            kept = Outputs(answer.leaves, {path: tensor.clone() for path, tensor in answer.tensors.items()})
            self.prepared.answers[trial.seed] = (trial.checksums(), kept)
        return answer

    def _looks_imprecise(self, errors: Errors) -> bool:
        settings = self.evidence.settings
        strict = settings.precision == "fp32" and not settings.tf32
        return strict and errors.relative_rms > _FP32_ERROR and not self.evidence.imprecision

    def _weigh_precision(
        self, expected: Outputs, actual: Outputs, exact: Outputs | None, tolerance: Tolerance
    ) -> None:
        if exact is None or exact.tensors.keys() != expected.tensors.keys():
            return
        if any(exact.tensors[path].shape != tensor.shape for path, tensor in expected.tensors.items()):
            return
        rounded = Outputs(
            expected.leaves, {p: exact.tensors[p].to(t.dtype) for p, t in expected.tensors.items()}
        )
        theirs, ours = (compare(rounded, side, tolerance).errors.relative_rms for side in (actual, expected))
        if theirs > max(_FP32_ERROR, _TIMES_WORSE * ours):
            self.evidence.imprecision = (theirs, ours)
