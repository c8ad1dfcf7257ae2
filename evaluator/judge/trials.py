"""The correctness trials."""

from collections.abc import Sequence

from kernelsweep.evaluator.judge.compare import Comparison
from kernelsweep.evaluator.judge.examiner import Examiner
from kernelsweep.evaluator.judge.inputs import LARGE, Inputs, Trial, derive
from kernelsweep.evaluator.judge.prepared import PreparedProblem
from kernelsweep.evaluator.records.verdict import Failure
from kernelsweep.problems.tensors import tensors_in

PUBLIC_SEED = 0
_SHAPES_SHOWN = 8
_RANDOM = (
    " The reference draws random numbers. They match only if the submission draws them through the same "
    "torch calls, in the same order."
)


def run_trials(examiner: Examiner, transforms: Sequence[str], public: bool) -> None:
    """Goes on past a mismatch for as long as the rule of the problem's own harness would pass it."""
    evidence, inputs = examiner.evidence, examiner.prepared.inputs
    evidence.source_correct = False
    by_source = True
    for number in range(evidence.settings.trials):
        result = _run(examiner, _plain_trial(inputs, evidence.seed, public, number), public)
        evidence.errors.add(result.errors)
        by_source &= result.source_correct
        if evidence.failure and not by_source:
            break
    evidence.source_correct = None if evidence.subclass else by_source
    for name in transforms:
        if not evidence.failure and name != LARGE:
            _run(examiner, inputs.transformed(evidence.seed, name), public)


def answer_public_trials(prepared: PreparedProblem, trials: int) -> None:
    for number in range(trials if prepared.keeps_answers else 0):
        prepared.answer(_plain_trial(prepared.inputs, PUBLIC_SEED, True, number), public=True)


def _plain_trial(inputs: Inputs, seed: int, public: bool, number: int) -> Trial:
    return inputs.plain(derive(seed, public, number))


def _run(examiner: Examiner, trial: Trial, public: bool) -> Comparison:
    evidence = examiner.evidence
    evidence.trials += 1
    call = examiner.call(trial, "untimed_call")
    if not (public or trial.transform):
        examiner.keep_if_slow(call)
    result = examiner.judge(trial, call, public, by_source=not trial.transform)
    if not (result.mismatch or evidence.failure):
        evidence.right_trials += 1
    if result.mismatch and not evidence.failure:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors_in(trial.inputs)[:_SHAPES_SHOWN])
        altered = f" {trial.transform}" if trial.transform else ""
        where = f"In trial {evidence.trials}, on inputs of shape {shapes}{altered}"
        advice = _RANDOM if examiner.reference.traits.draws_random else ""
        cause = (
            "wrong on altered inputs" if trial.transform and result.cause == "wrong values" else result.cause
        )
        evidence.failure = Failure("incorrect", cause, f"{where}: {result.mismatch}{advice}")
    return result
