"""Makes each call of a model and checks it. Trials, timed calls and traced calls are all judged here."""

import dataclasses
import functools
import secrets
from collections.abc import Callable, Sequence

import torch

from kernelsweep.evaluator.judge.alterations import Counted
from kernelsweep.evaluator.judge.answers.matching import CHOICES, RightAnswers
from kernelsweep.evaluator.judge.compare import Comparison, Errors, Outputs, compare
from kernelsweep.evaluator.judge.evidence import Evidence
from kernelsweep.evaluator.judge.inputs import derive
from kernelsweep.evaluator.judge.prepared import PreparedProblem
from kernelsweep.evaluator.judge.reference import Trial, returned
from kernelsweep.evaluator.judge.rules import Rules
from kernelsweep.evaluator.judge.session import CallResult, Session
from kernelsweep.evaluator.judge.soundness import stays_finite, without_rounding
from kernelsweep.evaluator.records.verdict import Failure
from kernelsweep.evaluator.transfer.chunks import checksum, same_bits
from kernelsweep.evaluator.transfer.values import BUFFER
from kernelsweep.problems.adapting import Checker
from kernelsweep.problems.tensors import Layout, split_blocks

# Well above what fp32 rounding gives, and well below TF32 or half precision.
_FP32_ERROR = 2e-5
_TIMES_WORSE = 20
_MOST = 0.5


class Mismatch(Exception):
    def __init__(self, result: Comparison, trial: Trial | None = None) -> None:
        super().__init__(result.mismatch)
        self.cause, self.trial = result.cause, trial
        # A race or a rare input spoils some elements, or all of them slightly.
        self.is_total = result.wrong_share > _MOST and not 0 < result.errors.relative_rms < _MOST
        self.is_total |= result.missed_update > _MOST


class Verifier:
    def __init__(self, prepared: PreparedProblem, session: Session, evidence: Evidence) -> None:
        self.prepared, self.session, self.evidence = prepared, session, evidence
        self.reference = prepared.reference
        self.ran_own_code = False  # by the runner's word
        self._barred = prepared.barred

    def fresh_seed(self) -> int:
        evidence = self.evidence
        evidence.secret_draws += 1
        return (
            derive(evidence.seed, "timed", evidence.secret_draws)
            if evidence.replayable
            else secrets.randbits(63)
        )

    def fresh(self) -> Trial:
        if not self.evidence.replayable and (ready := self.prepared.take_secret_draw()):
            return ready
        return self.prepared.inputs.timed(self.fresh_seed())

    def call(self, trial: Trial, method: str = "call", sized: bool = False) -> CallResult:
        self.evidence.calls += 1
        call = self.session.call(trial, method, sized)
        self.ran_own_code |= call.reply.ran_own_code
        layout, blocks = split_blocks(trial.inputs)
        self.note_changes(layout, blocks, call.blocks_after)
        if call.overrun and not self.evidence.failure:
            said = "It writes outside its memory, beside an input. Mask the stores of the last block."
            self.evidence.failure = Failure("incorrect", "illegal memory access", said)
        return call

    def note_changes(
        self, layout: Layout, given: Sequence[torch.Tensor], after: Sequence[torch.Tensor]
    ) -> None:
        """Of the blocks of inputs that the reference leaves alone."""
        allowed = {layout.owners[position] for position in self.reference.traits.mutated}
        for at in set(range(len(given))) - allowed:
            if not same_bits(given[at], after[at]):
                self.evidence.changed.add(f"input tensor {layout.owners.index(at)} (counting from 0)")

    def verify(self, trial: Trial, answer: Outputs, expected: Outputs | None = None) -> None:
        """For calls after the trials. Raises Mismatch."""
        if (result := self.judge(trial, answer, expected=expected)).mismatch:
            raise Mismatch(result, trial)

    def judge(
        self,
        trial: Trial,
        answer: Outputs,
        public: bool = False,
        by_source: bool = False,
        expected: Outputs | None = None,
        counted: Counted = "all",
    ) -> Comparison:
        """With `by_source`, the rule of the problem's own harness is asked as well."""
        evidence = self.evidence
        for path, leaf in answer.leaves.items():
            if leaf.kind == "subclass":
                evidence.subclass = f"{path} is a {leaf.description}"[:200]
        if (expected := expected or self.expected(trial, public)) is None:
            return Comparison(Errors())
        exact = self.exact(trial)
        result = self.compare(trial, expected, answer, exact)
        if counted != "all":
            if result.mismatch:
                others = exact, self._right_answers(trial).with_hidden_ties_at_random
                rest = without_rounding(self.reference, trial, expected, answer, others, counted)
                return self.compare(trial, expected, rest, exact)
            return result
        if by_source and (rule := self.reference.loaded.adapted.source_rule):
            result.source_correct = not self.reference.complaint(rule, trial.inputs, expected, answer)
        elif by_source and returned(expected, False).leaves:  # KernelBench looks at nothing else
            result.source_correct = compare(
                returned(expected), returned(answer), self.reference.rules
            ).source_correct
        sums = tuple(map(checksum, answer.tensors.values()))
        if result.mismatch:
            evidence.stale |= sums in evidence.right_outputs and any(sums)
            return result
        evidence.right_outputs.add(sums)
        evidence.excused = evidence.excused or result.excused
        if evidence.fp32_only and result.errors.relative_rms > _FP32_ERROR:
            self._weigh_precision(result, expected, answer, exact)
        return result

    def exact(self, trial: Trial) -> Callable[[], Outputs | None]:
        return functools.cache(lambda: self.reference.exact(trial))

    def compare(
        self, trial: Trial, expected: Outputs, actual: Outputs, exact: Callable[[], Outputs | None]
    ) -> Comparison:
        reference, rules = self.reference, self._rules_for(trial)
        if absent := [p for p in expected.leaves if p.startswith(BUFFER) and p not in actual.leaves]:
            said = f"The reference updates {absent[0]}, and the submission has none of that name or shape."
            return Comparison(Errors(), said, "wrong shape or type", source_correct=False)
        if check := reference.loaded.adapted.check:
            result = self._ask_checker(check, trial, expected, actual, compare(expected, actual, rules))
            written = compare(returned(expected, False), returned(actual, False), rules)
            return written if written.mismatch and not result.mismatch else result
        return self._right_answers(trial).compare(expected, actual, exact)

    def _rules_for(self, trial: Trial) -> Rules:
        return dataclasses.replace(self.reference.rules, grows=trial.transform is not None)

    def _right_answers(self, trial: Trial) -> RightAnswers:
        return RightAnswers(self.reference, trial, self._rules_for(trial), CHOICES in self._barred)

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
            altered = self.reference.attempt(trial)
            return altered if altered and stays_finite(self.reference, trial.transform, altered) else None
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
