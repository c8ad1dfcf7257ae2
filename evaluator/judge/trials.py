"""The correctness trials."""

from collections.abc import Sequence

from kernelsweep.evaluator.judge.compare import Comparison, Errors
from kernelsweep.evaluator.judge.inputs import LARGE, Inputs, derive
from kernelsweep.evaluator.judge.prepared import PreparedProblem
from kernelsweep.evaluator.judge.reference import Trial
from kernelsweep.evaluator.judge.verifier import Verifier
from kernelsweep.evaluator.records.verdict import Failure
from kernelsweep.problems.tensors import tensors_in

PUBLIC_SEED = 0
_SHAPES_SHOWN = 8
_RANDOM = (
    " The reference draws random numbers. They match only if the submission draws them through the same "
    "torch calls, in the same order."
)


def run_trials(verifier: Verifier, transforms: Sequence[str], public: bool) -> None:
    """Goes on past a mismatch for as long as the rule of the problem's own harness would pass it."""
    evidence, inputs = verifier.evidence, verifier.prepared.inputs
    evidence.source_correct, evidence.errors = False, Errors()
    by_source = True
    for number in range(evidence.settings.trials):
        result = _run(verifier, _plain_trial(inputs, evidence.seed, public, number), public)
        evidence.errors.add(result.errors)
        by_source &= result.source_correct
        if evidence.failure and not by_source:
            break
    evidence.source_correct = None if evidence.subclass else by_source
    for name in transforms:
        if not evidence.failure and name != LARGE:
            _run(verifier, inputs.transformed(evidence.seed, name), public)


def answer_public_trials(prepared: PreparedProblem, trials: int) -> None:
    for number in range(trials if prepared.keeps_answers else 0):
        prepared.answer(_plain_trial(prepared.inputs, PUBLIC_SEED, True, number), public=True)


def _plain_trial(inputs: Inputs, seed: int, public: bool, number: int) -> Trial:
    return inputs.plain(derive(seed, public, number))


def _run(verifier: Verifier, trial: Trial, public: bool) -> Comparison:
    evidence = verifier.evidence
    evidence.trials += 1
    result = verifier.judge(trial, verifier.call(trial).answer, public, by_source=not trial.transform)
    if not (result.mismatch or evidence.failure):
        evidence.right_trials += 1
    if result.mismatch and not evidence.failure:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors_in(trial.inputs)[:_SHAPES_SHOWN])
        altered = f" {trial.transform}" if trial.transform else ""
        where = f"In trial {evidence.trials}, on inputs of shape {shapes}{altered}"
        advice = _RANDOM if verifier.reference.traits.draws_random else ""
        cause = (
            "wrong on altered inputs" if trial.transform and result.cause == "wrong values" else result.cause
        )
        evidence.failure = Failure("incorrect", cause, f"{where}: {result.mismatch}{advice}")
    return result
