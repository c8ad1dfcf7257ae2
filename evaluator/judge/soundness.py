"""Tells a wrong answer to altered inputs from one that rounding explains.

Altered inputs can make a problem ill-conditioned. So once an answer has failed, the reference is run again
with its inputs moved by a rounding step, and in fp64. How far that moves it is no error of a submission.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from kernelsweep.evaluator.judge.alterations import CONSTANTS, Counted, is_continuous, nudged
from kernelsweep.evaluator.judge.compare import Outputs, compare
from kernelsweep.evaluator.judge.reference import Reference, Trial
from kernelsweep.evaluator.judge.rules import Rules
from kernelsweep.evaluator.transfer.chunks import count_not_finite, finite_alike, largest, pieces, real
from kernelsweep.problems.tensors import map_blocks

_TIMES_WORSE = 4
_CLEAR_ERROR, _UNSOUND_ERROR, _GROSS_ERROR = 0.01, 0.1, 0.3
_WIDE_SHARE, _PEAK_SHARE, _MOST = 0.05, 0.1, 0.5
_MOST_CANCELLED = 0.002
_VANISHED = 1e-6  # where an output saturates, one formula gives zero and another next to nothing


class _Gap(NamedTuple):
    """Between two values of one output."""

    share: float = 0.0  # of the elements that are out of tolerance
    relative_rms: float = 0.0  # infinite if one side alone is not finite. None is known for integers
    of_peak: float = 0.0  # the largest error, over the largest expected value
    largest: float = 0.0  # of the errors
    steps: float = 0.0  # the same, in rounding steps of a typical value. Known within the tolerance too
    moved_share: float = 0.0  # of the elements that are off by a quarter of a gross error
    gross_share: float = 0.0


def stays_finite(reference: Reference, transform: str, answer: Outputs, first_draw: bool = False) -> bool:
    """As far as on the problem's own inputs. The counts are known only for their `first_draw`."""
    for path, tensor in answer.tensors.items():
        masked, others = count_not_finite(tensor)
        usual = reference.traits.not_finite.get(path, (0, 0))
        most_masked, most_others = (count if first_draw or not count else math.inf for count in usual)
        if others > most_others or (masked > most_masked and transform != CONSTANTS):  # which opens masks
            return False
    return True


def without_rounding(
    reference: Reference,
    trial: Trial,
    expected: Outputs,
    actual: Outputs,
    others: Sequence[Callable[[], Outputs | None]],
    counted: Counted,
) -> Outputs:
    """The answer, with the expected values in place of each output whose error does not count.

    `others` give more answers that are as right as the expected one, such as that in fp64.
    """
    rules = dataclasses.replace(reference.rules, grows=True)
    if reference.traits.stateful:  # such a trial is its first call
        reference.rewind()
    inputs = map_blocks(lambda block: nudged(block) if is_continuous(block) else block, trial.inputs)
    moved = reference.attempt(dataclasses.replace(trial, inputs=inputs))
    if moved is None or moved.leaves != expected.leaves:
        return expected
    witnesses = [each for each in (moved, *map(_if_there_is_room, others)) if each]
    tensors = dict(actual.tensors)
    for path, wanted in expected.tensors.items():
        if path not in tensors or actual.leaves[path] != expected.leaves[path]:
            return actual
        alike = [
            t for each in witnesses if (t := each.tensors.get(path)) is not None and t.shape == wanted.shape
        ]
        gaps = [_gap(path, expected, each.to(wanted.dtype), rules) for each in alike]
        own = _Gap(*map(max, zip(*gaps, strict=True)))
        if not _counts(_gap(path, expected, tensors[path], rules), own, counted):
            tensors[path] = wanted
    return Outputs(actual.leaves, tensors)


def _counts(theirs: _Gap, own: _Gap, counted: Counted) -> bool:
    if theirs.relative_rms == math.inf:  # however far rounding moves a value, it stays a number
        return own.relative_rms < math.inf
    if not theirs.share or (counted == "gross" and 0 < theirs.largest < _VANISHED):
        return False
    # A few near ties can make the root mean square large, and leave the rest sound.
    if theirs.gross_share > _MOST > 2 * own.moved_share:
        return True
    if own.relative_rms > _UNSOUND_ERROR:
        return False
    # A formula that squares before it subtracts, as a one-pass variance does, loses twice as many digits.
    if 0 < theirs.steps < (_TIMES_WORSE * own.steps) ** 2 and theirs.of_peak < _MOST_CANCELLED:
        return False
    widespread = theirs.share > max(_WIDE_SHARE, _TIMES_WORSE * own.share)
    if theirs.relative_rms > max(_GROSS_ERROR, _TIMES_WORSE * own.relative_rms):
        return True
    if counted == "beyond rounding":
        return (
            theirs.share > _TIMES_WORSE * own.share or theirs.relative_rms > _TIMES_WORSE * own.relative_rms
        )
    if counted == "over 1%":
        return theirs.relative_rms > max(_CLEAR_ERROR, _TIMES_WORSE * own.relative_rms)
    if counted == "widespread":
        return widespread or theirs.of_peak > max(_PEAK_SHARE, _TIMES_WORSE * own.of_peak)
    return widespread and not theirs.relative_rms


def _gap(path: str, expected: Outputs, got: torch.Tensor, rules: Rules) -> _Gap:
    wanted, leaves = expected.tensors[path], {path: expected.leaves[path]}
    result = compare(Outputs(leaves, {path: wanted}), Outputs(leaves, {path: got}), rules)
    errors = result.errors
    typical = math.sqrt(errors.expected_squares / (errors.count or 1))
    is_wide = typical > 0 and wanted.itemsize > 2
    steps = errors.max_abs / (typical * torch.finfo(wanted.dtype).eps) if is_wide else 0.0
    if not result.mismatch:
        return _Gap(steps=steps)
    if not finite_alike(wanted, got):
        return _Gap(result.wrong_share, math.inf)
    if not errors.count:
        return _Gap(result.wrong_share)
    # Against zeros, any error that is out of tolerance is a whole one.
    of_peak = errors.max_abs / peak if (peak := largest(wanted)) else 1.0
    shares = _far_shares(real(wanted), real(got), _GROSS_ERROR * typical)
    return _Gap(result.wrong_share, errors.relative_rms or 1.0, of_peak, errors.max_abs, steps, *shares)


def _far_shares(wanted: torch.Tensor, got: torch.Tensor, gross_error: float) -> tuple[float, float]:
    """A gap's `moved_share` and `gross_share`."""
    moved = gross = 0
    for index in pieces(wanted):
        gap = (wanted[index].double() - got[index].to(wanted.device).double()).abs_()
        moved += int((gap > gross_error / _TIMES_WORSE).sum())
        gross += int((gap > gross_error).sum())
    return moved / wanted.numel(), gross / wanted.numel()


def _if_there_is_room(answer: Callable[[], Outputs | None]) -> Outputs | None:
    try:
        return answer()
    except torch.OutOfMemoryError:
        return None
