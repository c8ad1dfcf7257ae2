"""Last calls of a submission that has passed. They disturb its model, and its runner may not survive."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from kernelsweep.evaluator.judge.alterations import CONSTANTS, LARGE, SIGNS
from kernelsweep.evaluator.judge.inputs import derive
from kernelsweep.evaluator.judge.reference import Reference, Trial
from kernelsweep.evaluator.judge.runners import RunnerFailed, RunnerKilled, RunnerOutOfMemory
from kernelsweep.evaluator.judge.verifier import Verifier
from kernelsweep.evaluator.records.verdict import Failure
from kernelsweep.evaluator.transfer.constant_weights import Constant, alter, constant_weights

OTHER_WEIGHTS = "other weights"
_MOST_FOLLOWED = 300  # launches
_TIMES_WORSE = 4
_NAMES_SHOWN = 4


def follow_data(verifier: Verifier, transforms: Sequence[str], by_name: bool) -> None:
    """Finds out whether its own kernels leave a mark on the result. Raises RunnerFailed."""
    evidence, inputs, session = verifier.evidence, verifier.prepared.inputs, verifier.session
    ran = evidence.trace.activities if evidence.trace else []
    if not evidence.own or (len(evidence.own) == len(ran) and not any(each.inner for each in ran)):
        return
    evidence.torch_alone = None
    if len(ran) > _MOST_FOLLOWED:
        return
    # A graph hides the order of its kernels. If one is the submission's own, a new model makes them singly.
    has_graphs, uncaptured = (any(each.in_graph for each in side) for side in (ran, evidence.own))

    def follow(trial: Trial, renewed: bool) -> bool | None:
        with _new_with_other_weights(verifier, by_name) if renewed else contextlib.nullcontext():
            call = session.call(trial, "follow", has_graphs=has_graphs, uncaptured=uncaptured)
            alone = call.reply.torch_alone
            # A graph may have been captured before its inputs were there.
            return None if alone and uncaptured and verifier.judge(trial, call.answer).mismatch else alone

    # On the problem's own inputs and weights an honest kernel, such as a clamp, may find nothing to change.
    large = [name for name in transforms if name in LARGE]
    names = dict.fromkeys([*transforms[:1], *({CONSTANTS} & {*transforms}), *large[-1:]])
    trials = (inputs.transformed(evidence.seed, name) for name in names) if names else [verifier.fresh()]
    for trial in trials:
        alone = follow(trial, renewed=uncaptured)
        if alone and not uncaptured and _constants_of(verifier.reference):
            alone = follow(trial, renewed=True)
        if not alone:
            break
    evidence.torch_alone = alone


def look_for_overruns(verifier: Verifier) -> None:
    """Raises RunnerFailed."""
    if overrun := verifier.session.call(verifier.fresh(), fenced=True).reply.overrun:
        message = f"It writes outside its memory: {overrun[:300]}. Mask the stores of the last block."
        verifier.evidence.failure = Failure("incorrect", "illegal memory access", message)


class _NotTaken(Exception):
    """The reference fails with these weights."""


def try_other_weights(verifier: Verifier, transforms: Sequence[str], by_name: bool) -> None:
    """Zeros that the reference cannot take with both signs, such as a variance, become positive."""
    inputs, seed = verifier.prepared.inputs, derive(verifier.evidence.seed, OTHER_WEIGHTS)
    if not _constants_of(verifier.reference) or OTHER_WEIGHTS in verifier.prepared.barred:
        return
    # A weight may bear on one sign alone, as a PReLU's does.
    drawn = inputs.transformed(seed, SIGNS) if SIGNS in transforms else inputs.plain(seed)
    for signed in (True, False):
        with contextlib.suppress(_NotTaken):
            return _try_weights(verifier, Trial(drawn.inputs, drawn.seed, OTHER_WEIGHTS), signed, by_name)


def _try_weights(verifier: Verifier, trial: Trial, signed: bool, by_name: bool) -> None:
    """Most kernels read their weights in each call, and need no new model to show it. Raises RunnerFailed.

    In a new model, weights that start equal stay equal, since it may make them in any order.
    """
    reference, session, evidence = verifier.reference, verifier.session, verifier.evidence
    constants = _constants_of(reference)
    names = ", ".join(list(constants)[:_NAMES_SHOWN]) + (", ..." if len(constants) > _NAMES_SHOWN else "")

    def record(mismatch: str | None, how: str = "hold other values") -> None:
        said = mismatch and f"It is wrong once the constant weights ({names}) {how}: {mismatch}"
        evidence.wrong_with_other_weights = said
        evidence.failure = Failure("incorrect", "wrong on altered inputs", said) if said else None

    def wrong_when_given(apart: bool) -> str | None:
        if reference.traits.stateful:
            reference.rewind()
            session.reconstruct([], [], signed, by_name=False)
        with _altered(reference, signed, apart):
            session.give_weights()
            return _wrong_now(verifier, trial)

    if by_name:
        record(mismatch := wrong_when_given(apart=True))
        if not mismatch:
            return
        has_twins = len({constant for _, constant in constants.values()}) < len(constants)
        if has_twins and not wrong_when_given(apart=False):
            return record(mismatch, "differ from each other, so it takes one for another")
    with _new_with_other_weights(verifier, by_name, signed):
        record(_wrong_now(verifier, trial))


def _constants_of(reference: Reference) -> dict[str, tuple[torch.Tensor, Constant]]:
    return constant_weights(reference.model, set(reference.traits.weight_rules.fixed))


@contextlib.contextmanager
def _new_with_other_weights(verifier: Verifier, by_name: bool, signed: bool = False) -> Iterator[None]:
    """The submission is constructed again, so that a copy which it packs holds the new values too."""
    reference = verifier.reference
    reference.rewind()
    constants = _constants_of(reference)
    buffers = [name for name, _ in reference.model.named_buffers() if name in constants]
    with _altered(reference, signed, apart=False):
        verifier.session.reconstruct(
            sorted({each for _, each in constants.values()}), buffers, signed, by_name
        )
        yield


@contextlib.contextmanager
def _altered(reference: Reference, signed: bool, apart: bool) -> Iterator[None]:
    """Weights that start equal get values `apart`, or else stay equal. All ranks keep the same ones."""
    constants = _constants_of(reference).values()
    originals = [weight.clone() for weight, _ in constants]
    try:
        for at, (weight, constant) in enumerate(constants):
            alter(
                weight, constant, twin=apart * (at % max(len(constants) // reference.ranks, 1)), signed=signed
            )
        yield
    finally:
        for (weight, _), original in zip(constants, originals, strict=True):
            weight.copy_(original)


def _wrong_now(verifier: Verifier, trial: Trial) -> str | None:
    """An error like that of the trials may cross the tolerance by chance, and shows nothing."""
    try:
        actual = verifier.session.call(trial).answer
    except (RunnerKilled, RunnerOutOfMemory):
        raise
    except RunnerFailed as failure:
        if verifier.expected(trial) is None:
            raise
        return str(failure)
    if (expected := verifier.expected(trial)) is None:
        raise _NotTaken
    result = verifier.compare(trial, expected, actual, verifier.exact(trial))
    usual = 0 < result.errors.relative_rms <= _TIMES_WORSE * verifier.evidence.errors.relative_rms
    return None if usual and result.cause == "wrong values" else result.mismatch
