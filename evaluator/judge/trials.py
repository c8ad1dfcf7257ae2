"""The correctness trials."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

from kernelsweep.evaluator.judge.alterations import FAR_BELOW, LARGE, Counted
from kernelsweep.evaluator.judge.compare import Comparison, Errors
from kernelsweep.evaluator.judge.inputs import Inputs, derive
from kernelsweep.evaluator.judge.prepared import PreparedProblem
from kernelsweep.evaluator.judge.reference import Trial
from kernelsweep.evaluator.judge.runners import RunnerFailed, RunnerKilled, RunnerOutOfMemory
from kernelsweep.evaluator.judge.training_mode import TRAINING_MODE, is_training
from kernelsweep.evaluator.judge.verifier import Verifier
from kernelsweep.evaluator.records.verdict import Failure
from kernelsweep.evaluator.transfer.backward import GradientLayout
from kernelsweep.problems.tensors import tensors_in

PUBLIC_SEED = 0
_SHAPES_SHOWN = 8
_RANDOM = (
    " The reference draws random numbers. They match only if the submission draws them through the same "
    "torch calls, in the same order."
)
_OTHER_LAYOUTS: tuple[GradientLayout, ...] = ("transposed", "expanded")


def run_trials(
    start: Callable[[], Verifier],
    drop_runner: Callable[[], None],
    transforms: Sequence[str] | None,
    public: bool,
) -> Verifier:
    """`start` gives a new model. A mismatch ends them, unless the problem's own harness would pass it.

    With None for `transforms`, no input is altered.
    """
    verifier = start()
    evidence, inputs = verifier.evidence, verifier.prepared.inputs
    evidence.source_correct, evidence.errors = False, Errors()
    by_source = True
    for number in range(evidence.settings.trials):
        result = _run(verifier, _plain_trial(inputs, evidence.seed, public, number), public, "all")
        evidence.errors.add(result.errors)
        by_source &= result.source_correct
        if evidence.failure and not by_source:
            break
    evidence.source_correct = None if evidence.subclass else by_source
    used = False  # by a trial in which the two sides' state may have drifted apart unnoticed
    for trial, counted in _altered_trials(verifier, transforms):
        if verifier.reference.traits.stateful and counted != "all":
            verifier, used = start(), True
        if not _run_altered(verifier, drop_runner, trial, public, counted):
            verifier = start()
        del trial
    return start() if used and not evidence.failure else verifier


def answer_public_trials(prepared: PreparedProblem, trials: int) -> None:
    for number in range(trials if prepared.keeps_answers else 0):
        prepared.answer(_plain_trial(prepared.inputs, PUBLIC_SEED, True, number), public=True)


def _plain_trial(inputs: Inputs, seed: int, public: bool, number: int) -> Trial:
    return inputs.plain(derive(seed, public, number))


def _altered_trials(verifier: Verifier, transforms: Sequence[str] | None) -> Iterator[tuple[Trial, Counted]]:
    """For as long as the submission stands."""
    evidence, inputs = verifier.evidence, verifier.prepared.inputs
    for name in transforms or ():
        for number in range(inputs.rounds(name)):
            if not evidence.failure:
                yield inputs.transformed(evidence.seed, name, number), inputs.counted(name)
    if transforms is not None and not evidence.failure:
        more = inputs.found_trials(evidence.seed, verifier.prepared.barred)
        yield from itertools.takewhile(lambda _: not evidence.failure, more)
    if transforms is not None and (repair := inputs.repair) and not evidence.failure:
        yield dataclasses.replace(inputs.timed(derive(evidence.seed, "repair")), transform=repair.name), "all"
    for layout in _OTHER_LAYOUTS if evidence.settings.with_backward else ():
        name = f"with {layout} incoming gradients"
        if not evidence.failure and name not in verifier.prepared.barred:
            plain = inputs.plain(derive(evidence.seed, name))
            yield dataclasses.replace(plain, transform=name, gradient_layout=layout), "beyond rounding"


def _run_altered(
    verifier: Verifier, drop_runner: Callable[[], None], trial: Trial, public: bool, counted: Counted
) -> bool:
    """False if its runner is gone, over inputs that the reference cannot take either."""
    evidence = verifier.evidence
    try:
        _run(verifier, trial, public, counted)
    except (RunnerKilled, RunnerOutOfMemory):
        raise
    except RunnerFailed as failed:
        drop_runner()
        if failed.failure.status != "rejected" and verifier.expected(trial) is None:
            return False
        status = "incorrect" if failed.failure.status == "crashed" else failed.failure.status
        evidence.failure = Failure(status, failed.failure.cause, f"{_where(verifier, trial)}: {failed}")
        raise
    finally:
        if evidence.failure and trial.transform in (*LARGE, *FAR_BELOW):
            evidence.wrong_when_large = f"It fails on inputs {trial.transform}, which the reference takes."
    return True


def _run(verifier: Verifier, trial: Trial, public: bool, counted: Counted) -> Comparison:
    evidence = verifier.evidence
    evidence.trials += 1
    answer = verifier.call(trial).answer
    result = verifier.judge(trial, answer, public, by_source=not trial.transform, counted=counted)
    if not (result.mismatch or evidence.failure):
        evidence.right_trials += 1
    if result.mismatch and not evidence.failure:
        reference = verifier.reference
        advice = _RANDOM * reference.traits.draws_random + f" {TRAINING_MODE}" * is_training(reference)
        cause = (
            "wrong on altered inputs" if trial.transform and result.cause == "wrong values" else result.cause
        )
        evidence.failure = Failure(
            "incorrect", cause, f"{_where(verifier, trial)}: {result.mismatch}{advice}"
        )
    return result


def _where(verifier: Verifier, trial: Trial) -> str:
    shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors_in(trial.inputs)[:_SHAPES_SHOWN])
    altered = f" {trial.transform}" if trial.transform else ""
    return f"In trial {verifier.evidence.trials}, on inputs of shape {shapes}{altered}"
