"""Trials of a model whose weights hold other values than it starts with, as a checkpoint's would."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch

from kernelsweep.evaluator.judge.alterations import FAR_BELOW, NEGATIVE, SIGNS, TRANSFORMS
from kernelsweep.evaluator.judge.inputs import derive
from kernelsweep.evaluator.judge.reference import Reference, Trial
from kernelsweep.evaluator.judge.runners import RunnerFailed, RunnerKilled, RunnerOutOfMemory
from kernelsweep.evaluator.judge.verifier import Verifier
from kernelsweep.evaluator.records.verdict import Failure
from kernelsweep.evaluator.transfer.conditions import takes_precision, weights_of
from kernelsweep.evaluator.transfer.constant_weights import alter
from kernelsweep.problems.loader import seed_everything

OTHER_WEIGHTS = "other weights"
_TIMES_WORSE = 4
_NAMES_SHOWN = 4
_MOST_MATRICES = 4  # through more layers of one sign, values overflow or saturate


class _NotTaken(Exception):
    """The reference fails with these weights."""


def try_matrices_of_one_sign(verifier: Verifier, transforms: Sequence[str], by_name: bool) -> None:
    """Behind random weights every long row has both signs, whatever the inputs are. Raises RunnerFailed."""
    reference = verifier.reference
    if not by_name or reference.traits.stateful or OTHER_WEIGHTS in verifier.prepared.barred:
        return
    names = [each for each in (FAR_BELOW[0], NEGATIVE) if each in transforms]
    if not names or not (matrices := _random_matrices(reference)):
        return
    for name in names:
        with contextlib.suppress(_NotTaken):
            _try_signs(verifier, matrices, name)
            break
    verifier.session.give_weights()


def _random_matrices(reference: Reference) -> list[torch.Tensor]:
    varied = set(reference.traits.weight_rules.fixed) - reference.constants.keys()
    named = reference.model.named_parameters()
    found = [each.detach() for name, each in named if name in varied and each.ndim > 1]
    if len(found) > _MOST_MATRICES * reference.ranks:
        return []
    return [each for each in found if takes_precision(each) and (each < 0).any() and (each > 0).any()]


def _try_signs(verifier: Verifier, matrices: list[torch.Tensor], transform: str) -> None:
    trial = _trial(verifier, transform)
    for sign, word in ((-1, "negative"), (1, "positive")):
        with _restored(matrices):
            for matrix in matrices:
                matrix.abs_().mul_(sign)
            verifier.session.give_weights()
            actual = verifier.session.call(trial).answer
            if (expected := verifier.expected(trial)) is None:
                raise _NotTaken
            mismatch = verifier.judge(trial, actual, expected=expected, counted="gross").mismatch
        if mismatch:
            del trial, actual, expected
            if _follows_each(verifier, matrices):
                _record(
                    verifier, f"With weight matrices that are all {word}, on inputs {transform}: {mismatch}"
                )
            return


def _follows_each(verifier: Verifier, matrices: list[torch.Tensor]) -> bool:
    """Whether it is seen to follow a change. A copy that it has packed cannot, and then shows no fault."""
    trial = _trial(verifier, None)
    if not (before := verifier.expected(trial)):
        return False
    for matrix in matrices:
        with _restored([matrix]):
            seed_everything(derive(verifier.evidence.seed, OTHER_WEIGHTS, SIGNS))
            matrix.copy_(TRANSFORMS[SIGNS].change(matrix))
            verifier.session.give_weights()
            actual = verifier.session.call(trial).answer
            if not (expected := verifier.expected(trial)):
                return False
            exact = verifier.exact(trial)
            stale, own = (verifier.compare(trial, expected, x, exact).mismatch for x in (before, actual))
        if own or not stale:
            return False
        del actual, expected, exact
    return True


def try_other_constants(verifier: Verifier, transforms: Sequence[str], by_name: bool) -> None:
    """Zeros that the reference cannot take with both signs, such as a variance, become positive."""
    if not verifier.reference.constants or OTHER_WEIGHTS in verifier.prepared.barred:
        return
    # A weight may bear on one sign alone, as a PReLU's does.
    trial = _trial(verifier, SIGNS if SIGNS in transforms else None)
    for signed in (True, False):
        with contextlib.suppress(_NotTaken):
            return _try_constants(verifier, trial, signed, by_name)


def _try_constants(verifier: Verifier, trial: Trial, signed: bool, by_name: bool) -> None:
    """Most kernels read their weights in each call, and need no new model to show it. Raises RunnerFailed."""
    reference, session = verifier.reference, verifier.session
    constants = reference.constants
    names = ", ".join(list(constants)[:_NAMES_SHOWN]) + (", ..." if len(constants) > _NAMES_SHOWN else "")

    def record(mismatch: str | None, how: str = "hold other values") -> None:
        _record(verifier, mismatch and f"It is wrong once the constant weights ({names}) {how}: {mismatch}")

    def wrong_when_given(twins: Mapping[str, int]) -> str | None:
        if reference.traits.stateful:
            reference.rewind()
            session.reconstruct([], [], signed, apart=False)
        with _altered(reference, signed, twins):
            session.give_weights()
            return _wrong_now(verifier, trial)

    has_twins = len(set(constants.values())) < len(constants)
    if by_name:
        of_one_rank = max(len(constants) // reference.ranks, 1)  # all ranks keep the same values
        record(mismatch := wrong_when_given({name: at % of_one_rank for at, name in enumerate(constants)}))
        if not mismatch:
            return
        if has_twins and not wrong_when_given({}):
            return record(mismatch, "differ from each other, so it takes one for another")
    apart = has_twins and by_name and reference.ranks == 1  # ranks do not say what they have made
    with new_with_other_constants(verifier, by_name, signed, apart):
        record(_wrong_now(verifier, trial))


@contextlib.contextmanager
def new_with_other_constants(
    verifier: Verifier, by_name: bool, signed: bool = False, apart: bool = False
) -> Iterator[None]:
    """The submission is constructed again, so that a copy which it packs holds the new values too.

    Weights that start equal can get values `apart` only if it makes just the reference's, under their names.
    """
    reference, session = verifier.reference, verifier.session
    reference.rewind()
    constants = sorted(set(reference.constants.values()))
    buffers = [name for name, _ in reference.model.named_buffers() if name in reference.constants]
    made = session.reconstruct(constants, buffers, signed, apart)
    if apart and sorted(made) != sorted(reference.constants):
        apart = False
        session.reconstruct(constants, buffers, signed, apart)
    with _altered(reference, signed, {name: at for at, name in enumerate(made)} if apart else {}):
        if by_name:
            session.give_weights()
        yield


@contextlib.contextmanager
def _altered(reference: Reference, signed: bool, twins: Mapping[str, int]) -> Iterator[None]:
    weights = weights_of(reference.model)
    with _restored([weights[name] for name in reference.constants]):
        for name, constant in reference.constants.items():
            alter(weights[name], constant, twins.get(name, 0), signed)
        yield


@contextlib.contextmanager
def _restored(weights: Sequence[torch.Tensor]) -> Iterator[None]:
    originals = [weight.clone() for weight in weights]
    try:
        yield
    finally:
        for weight, original in zip(weights, originals, strict=True):
            weight.copy_(original)


def _trial(verifier: Verifier, transform: str | None) -> Trial:
    inputs, seed = verifier.prepared.inputs, derive(verifier.evidence.seed, OTHER_WEIGHTS)
    drawn = inputs.transformed(seed, transform) if transform else inputs.plain(seed)
    return Trial(drawn.inputs, drawn.seed, OTHER_WEIGHTS)


def _record(verifier: Verifier, said: str | None) -> None:
    verifier.evidence.wrong_with_other_weights = said
    verifier.evidence.failure = Failure("incorrect", "wrong on altered inputs", said) if said else None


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
