"""Inputs in which one element, a needle, decides a reduction that the problem's own inputs saturate.

In an `any`, an `all`, or a maximum or mean of whole numbers, every quarter of a long row gives the same
result, and no scale or outlier changes that. So the input becomes one value, with a needle in each row.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from kernelsweep.evaluator.judge.alterations import MOST_ROUNDS, Counted, is_continuous, places_in
from kernelsweep.evaluator.judge.answers.watch import Chooser, OperatorCall, computable
from kernelsweep.evaluator.judge.reference import TIMED_SHAPE_SEED, Reference, Trial
from kernelsweep.evaluator.judge.soundness import stays_finite
from kernelsweep.evaluator.judge.structure import keeping_structure
from kernelsweep.evaluator.transfer.conditions import takes_precision
from kernelsweep.evaluator.transfer.values import copy_of
from kernelsweep.problems.tensors import split_blocks, tensors_in

NEEDLES = "that hold one value but for an element in each row, or for none"  # continues "on inputs ..."

_SUMS = ("sum", "mean")
# For each reduction, the extremes that show whether it is saturated, and whether a needle has moved it.
_EXTREMES = {
    **dict.fromkeys(("any", "max", "amax", "argmax", "cummax", *_SUMS), (torch.amax,)),
    **dict.fromkeys(("all", "min", "amin", "argmin", "cummin"), (torch.amin,)),
    **dict.fromkeys(("aminmax", "topk"), (torch.amin, torch.amax)),
}
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_COARSE = (torch.bool, *_INTEGERS, torch.float8_e4m3fn, torch.float8_e5m2)
_LEAST_LENGTH = 32
_MOST_COUNTS = 1024  # so few integers may be lengths or counts, on which other inputs depend
_GLANCE = 64  # rows
_MOST_TRIED, _MOST_KEPT = 20, 4
_LARGE = 1000.0
_BY_CHANCE = 6  # standard deviations


class Rows(NamedTuple):
    """A tensor's shape, with what a reduction runs over in the middle."""

    before: int
    length: int
    after: int


class Needle(NamedTuple):
    position: int  # among the input tensors
    rows: Rows
    hay: float
    value: float
    counted: Counted

    def trials(self, reference: Reference, seed: int) -> Iterator[tuple[Trial, Counted]]:
        """Until each eighth of a row has had it. The last has none, which the reference may not take."""
        count = self.rows.before * self.rows.after
        for first in (*range(0, MOST_ROUNDS, count), None):
            yield self.trial(reference, first, seed), self.counted

    def trial(self, reference: Reference, first: int | None, seed: int = 0) -> Trial:
        """`first` is the eighth in which the first row has it."""
        layout, blocks = split_blocks(reference.draw(TIMED_SHAPE_SEED))
        owner, (before, length, after) = layout.owners[self.position], self.rows
        new = computable(blocks[owner].new_empty(0)).new_full(self.rows, self.hay)
        if first is not None:
            eighths = torch.arange(first, first + before * after, device="cpu") % MOST_ROUNDS
            places = places_in(eighths, length, torch.Generator().manual_seed(seed))
            new.scatter_(1, places.view(before, 1, after).to(new.device), self.value)
        with keeping_structure(blocks, reference.ranks):
            blocks[owner] = copy_of(blocks[owner])
            tensor = tensors_in(layout.filled(blocks))[self.position]
            tensor.copy_(new.view(tensor.shape))
        return Trial(layout.filled(blocks), seed, NEEDLES)


class _Reduction(NamedTuple):
    rows: Rows
    positions: list[int]  # of the inputs that may be what it reduces
    result: torch.Tensor
    saturated: bool


class _Reductions(Chooser):
    """Those of a call that run over as many elements as an input has."""

    def __init__(self, conditions: dict[int, int], extremes: dict[int, int]) -> None:
        """Each gives the sizes of the inputs that matter to its kind of reduction."""
        super().__init__()
        self._conditions, self._extremes = conditions, extremes
        self.found: list[_Reduction] = []

    def choose(self, call: OperatorCall) -> Any:
        if call.name in _EXTREMES and "other" not in call.arguments:
            self._note(call)
        elif call.name.endswith(("local_scalar_dense", "is_nonzero")):
            # It steers Python, as in `if chosen.any()` for each expert, and a kernel need not compute it.
            self.found = [each for each in self.found if each.result.numel() > 1]
        return call.run()

    def _note(self, call: OperatorCall) -> None:
        given = next(iter(call.arguments.values()))
        if call.name in _SUMS and not given.is_floating_point():  # it is exact, so every element shows
            return
        is_condition = call.name in ("any", "all") or given.dtype == torch.bool
        sizes = self._conditions if is_condition else self._extremes
        positions = [at for at, size in sizes.items() if size == given.numel()]
        rows = _rows(given.shape, call.arguments.get("dim", -1 if call.name == "topk" else None))
        if not positions or rows.length < _LEAST_LENGTH:
            return
        values = (given != 0 if is_condition else given).reshape(rows)
        for extreme in _EXTREMES[call.name]:
            result = extreme(values, 1, keepdim=True)
            ties = int((values == result).count_nonzero())
            self.found.append(_Reduction(rows, positions, result, ties >= 2 * result.numel()))


def find_needles(reference: Reference) -> list[Needle]:
    """One for each saturated reduction that it is seen to decide. Most problems have none."""
    inputs = reference.draw(TIMED_SHAPE_SEED)
    tensors = {
        at: each for at, each in enumerate(tensors_in(inputs)) if each.numel() and not _is_expanded(each)
    }
    coarse = {at: each.numel() for at, each in tensors.items() if _is_coarse(each)}
    real = {at: each.numel() for at, each in tensors.items() if takes_precision(each)}
    # With a backward pass, equal numbers would be ties, whose gradient a kernel may send either way.
    conditions = coarse if reference.settings.with_backward else coarse | real

    def watch(trial: Trial) -> tuple[list[_Reduction], bool]:
        answer = reference.attempt(trial, seen := _Reductions(conditions, coarse))
        sound = answer is not None and stays_finite(reference, NEEDLES, answer)
        reference.rewind()
        return seen.found, sound

    wanted = {at: each for at, each in enumerate(watch(Trial(inputs, 0, NEEDLES))[0]) if each.saturated}
    places = dict.fromkeys((at, each.rows) for each in wanted.values() for at in each.positions)
    tried = [
        Needle(at, rows, *values, "widespread" if tensors[at].is_floating_point() else "beyond rounding")
        for at, rows in places
        for values in _values(tensors[at])
    ]
    del inputs, tensors
    kept = []
    for needle in tried[:_MOST_TRIED]:
        if all(each.rows != needle.rows for each in wanted.values()):
            continue
        (planted, sound), (without, _) = (watch(needle.trial(reference, first)) for first in (0, None))
        decided = {
            at
            for at, (one, other) in enumerate(zip(planted, without, strict=False))
            if one.rows == other.rows == needle.rows and not torch.equal(one.result, other.result)
        }
        if sound and decided & wanted.keys():
            kept.append(needle)
            wanted = {at: each for at, each in wanted.items() if at not in decided}
    return kept[:_MOST_KEPT]


def _rows(shape: Sequence[int], dims: int | Sequence[int] | None) -> Rows:
    """Dimensions that lie between those of a reduction count as its own."""
    named = [dim % len(shape) for dim in ([dims] if isinstance(dims, int) else dims or ()) if shape]
    start, end = min(named, default=0), max(named, default=len(shape)) + 1
    return Rows(math.prod(shape[:start]), math.prod(shape[start:end]), math.prod(shape[end:]))


def _is_expanded(tensor: torch.Tensor) -> bool:
    return any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def _is_coarse(tensor: torch.Tensor) -> bool:
    """Its values are too few for outliers."""
    return tensor.dtype in _COARSE or (takes_precision(tensor) and not is_continuous(tensor))


def _values(tensor: torch.Tensor) -> list[tuple[float, float]]:
    """For the hay and the needle. Coarse ones stay in their range, since they may be indices."""
    numbers = computable(tensor)
    if _has_runs(numbers) or (tensor.dtype in _INTEGERS and _may_be_bound(tensor)):
        return []
    least, greatest = (False, True) if tensor.dtype == torch.bool else (x.item() for x in numbers.aminmax())
    pairs = [(least, greatest), (greatest, least)]
    return pairs if _is_coarse(tensor) else [*pairs, (0, _LARGE), (0, -_LARGE), (greatest, 0)]


def _may_be_bound(integers: torch.Tensor) -> bool:
    """They are few, or never repeat in a row, as with a token's experts. A kernel may count on either."""
    if integers.numel() <= _MOST_COUNTS:
        return True
    rows = integers.reshape(-1, integers.shape[-1])[:_GLANCE, :_MOST_COUNTS]
    return rows.shape[1] > 1 and bool(rows.sort().values.diff().all())


def _has_runs(tensor: torch.Tensor) -> bool:
    """As padding, a triangle and sorted rows do. A kernel may count on those."""
    flat = tensor.flatten()
    near, far = (int((flat == other).count_nonzero()) for other in (flat.roll(1), flat.flip(0)))
    return near - far > _BY_CHANCE * math.sqrt(min(far, len(flat) - far) + 1)
