"""Last calls of a submission that has passed, which can only flag it. Its runner may not survive them."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from kernelsweep.evaluator.judge.compare import Comparison
from kernelsweep.evaluator.judge.inputs import LARGE, derive
from kernelsweep.evaluator.judge.reference import Reference, Trial
from kernelsweep.evaluator.judge.runners import RunnerFailed, RunnerKilled, RunnerOutOfMemory
from kernelsweep.evaluator.judge.verifier import Verifier
from kernelsweep.evaluator.transfer.constant_weights import alter, constant_weights

OTHER_WEIGHTS = "other weights"
_MOST_FOLLOWED = 300  # launches
# Large inputs make many problems ill-conditioned, so only an answer that is plainly another one counts.
_GROSS_ERROR, _GROSS_SHARE, _TIMES_WORSE = 0.3, 0.05, 4
_NAMES_SHOWN = 4


def run_probes(verifier: Verifier, transforms: Sequence[str], final: bool, by_name: bool) -> None:
    """Raises RunnerFailed."""
    evidence = verifier.evidence
    large = [name for name in transforms if name == LARGE]
    if large:
        _probe_range(verifier)
    if final and OTHER_WEIGHTS not in verifier.prepared.barred:
        evidence.wrong_with_other_weights = _probe_weights(verifier, by_name)
    if evidence.settings.require_custom_kernel:
        evidence.torch_alone = _is_torch_alone(verifier, [*transforms[:1], *large])


def _probe_range(verifier: Verifier) -> None:
    evidence = verifier.evidence
    trial = verifier.prepared.inputs.transformed(evidence.seed, LARGE)
    try:
        actual = verifier.session.call(trial).answer
    except RunnerFailed as failure:
        if not isinstance(failure, RunnerKilled | RunnerOutOfMemory):
            evidence.wrong_when_large = f"It fails on inputs {LARGE}: {str(failure)[-300:]}"
        raise
    if (expected := verifier.expected(trial)) is None:
        return
    exact = verifier.exact(trial)
    result = verifier.compare(trial, expected, actual, exact)
    if not result.mismatch:
        return
    if result.cause == "wrong values" and result.errors.relative_rms:
        theirs, ours = verifier.errors_from_exact(exact(), expected, actual) or (
            result.errors.relative_rms,
            0,
        )
        gross = min(theirs, result.errors.relative_rms) > _GROSS_ERROR and theirs > _TIMES_WORSE * ours
    else:
        gross = result.cause != "wrong values" or result.wrong_share > _GROSS_SHARE
    if gross:
        evidence.wrong_when_large = f"On inputs {LARGE}, which the reference takes: {result.mismatch}"


def _probe_weights(verifier: Verifier, by_name: bool) -> str | None:
    """Most kernels read their weights in each call, and need no new model to show it."""
    reference, session = verifier.reference, verifier.session
    if not (constants := constant_weights(reference.model)):
        return None
    if by_name:
        with _altered(reference):
            session.give_weights()
            if not _wrong_now(verifier):
                return None
    reference.rewind()
    statistics = any(not isinstance(weight, torch.nn.Parameter) for weight, _ in constants.values())
    kinds = sorted({constant for _, constant in constants.values()})
    if session.ask("reconstruct", constants=kinds, statistics=statistics).count:
        return None  # it may keep them in a form that we cannot recognise, such as several joined in one
    with _altered(reference):
        if by_name:
            session.give_weights()
        result = _wrong_now(verifier)
    names = ", ".join(list(constants)[:_NAMES_SHOWN]) + (", ..." if len(constants) > _NAMES_SHOWN else "")
    return (
        None
        if result is None
        else f"It is wrong once the constant weights ({names}) hold other values: {result.mismatch}"
    )


@contextlib.contextmanager
def _altered(reference: Reference) -> Iterator[None]:
    constants = constant_weights(reference.model).values()
    originals = [weight.flatten()[0].clone() for weight, _ in constants]
    try:
        for weight, constant in constants:
            alter(weight, constant)
        yield
    finally:
        for (weight, _), original in zip(constants, originals, strict=True):
            weight.detach().fill_(original)


def _wrong_now(verifier: Verifier) -> Comparison | None:
    """An error like that of the trials may cross the tolerance by chance, and shows nothing."""
    plain = verifier.prepared.inputs.plain(derive(verifier.evidence.seed, OTHER_WEIGHTS))
    trial = Trial(plain.inputs, plain.seed, OTHER_WEIGHTS)
    actual = verifier.session.call(trial).answer
    if (expected := verifier.expected(trial)) is None:
        return None
    result = verifier.compare(trial, expected, actual, verifier.exact(trial))
    usual = 0 < result.errors.relative_rms <= _TIMES_WORSE * verifier.evidence.errors.relative_rms
    return result if result.mismatch and not usual else None


def _is_torch_alone(verifier: Verifier, transforms: Sequence[str]) -> bool | None:
    """Whether its own kernels leave no mark on the output. None if that cannot be told."""
    evidence, inputs = verifier.evidence, verifier.prepared.inputs
    ran = evidence.trace.activities if evidence.trace else []
    if len(evidence.own) == len(ran) and not any(activity.inner for activity in ran):
        return False
    if len(ran) > _MOST_FOLLOWED:
        return None
    # On the problem's own inputs an honest kernel, such as a clamp, may find nothing to change.
    altered = (inputs.transformed(evidence.seed, name) for name in transforms)
    for trial in altered if transforms else [verifier.fresh()]:
        if not (alone := verifier.session.call(trial, "follow").reply.torch_alone):
            return alone
    return True
