"""Inputs in which one element, a needle, decides a reduction that the problem's own inputs saturate.

In an `any`, an `all`, or a maximum or mean of whole numbers, every quarter of a long row gives the same
result, and no scale or outlier changes that. So the input becomes one value, with a needle in each row.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from kernelsweep.evaluator.judge.alterations import MOST_ROUNDS, Counted, is_continuous, places_in
from kernelsweep.evaluator.judge.answers.watch import computable
from kernelsweep.evaluator.judge.reference import TIMED_SHAPE_SEED, Reference, Trial
from kernelsweep.evaluator.judge.saturation import Reduction, Reductions, Rows
from kernelsweep.evaluator.judge.soundness import stays_finite
from kernelsweep.evaluator.judge.structure import keeping_structure
from kernelsweep.evaluator.transfer.conditions import takes_precision
from kernelsweep.evaluator.transfer.values import copy_of
from kernelsweep.problems.tensors import split_blocks, tensors_in

NEEDLES = "that hold one value but for an element in each row, or for none"  # continues "on inputs ..."

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_COARSE = (torch.bool, *_INTEGERS, torch.float8_e4m3fn, torch.float8_e5m2)
_MOST_COUNTS = 1024  # so few integers may be lengths or counts, on which other inputs depend
_GLANCE = 64  # rows
_MOST_TRIED, _MOST_KEPT = 30, 4
_LARGE = 1000.0
_BY_CHANCE = 6  # standard deviations

_Values = list[tuple[float, float]]  # each for the hay and the needle


class Needle(NamedTuple):
    position: int  # among the input tensors
    rows: Rows
    hay: float
    value: float
    counted: Counted
    tips: bool  # half of each row has its value too, so that it tips a median
    others: tuple[tuple[int, float], ...]  # inputs that it is compared with, and the one value that they hold

    def trials(self, reference: Reference, seed: int) -> Iterator[tuple[Trial, Counted]]:
        """Until each eighth of a row has had it. The last has none, which the reference may not take."""
        before, _, after = self.rows.folded
        for first in (*range(0, MOST_ROUNDS, before * after), None):
            yield self.trial(reference, first, seed), self.counted

    def trial(self, reference: Reference, first: int | None, seed: int = 0) -> Trial:
        """`first` is the eighth in which the first row has it."""
        layout, blocks = split_blocks(reference.draw(TIMED_SHAPE_SEED))
        with keeping_structure(blocks, reference.ranks):
            for position, value in (*self.others, (self.position, self.hay)):
                owner = layout.owners[position]
                blocks[owner] = copy_of(blocks[owner])
                tensor = tensors_in(layout.filled(blocks))[position]
                new = computable(tensor.new_empty(0)).new_full(tensor.shape, value)
                if position == self.position and first is not None:
                    self._plant(new, first, seed)
                tensor.copy_(new)
        return Trial(layout.filled(blocks), seed, NEEDLES)

    def _plant(self, hay: torch.Tensor, first: int, seed: int) -> None:
        shape, strides, offset, (before, length, after) = self.rows
        eighths = torch.arange(first, first + before * after, device="cpu") % MOST_ROUNDS
        places = places_in(eighths, length, torch.Generator().manual_seed(seed)).view(before, 1, after)
        run = torch.arange(1 + self.tips * (length // 2), device=hay.device)[:, None]
        rows = hay.new_full((before, length, after), self.hay)
        rows.scatter_(1, (places.to(hay.device) + run) % length, self.value)
        hay.as_strided(shape, strides, offset).copy_(rows.view(shape))


def find_needles(reference: Reference, with_outliers: Callable[[], list[Any]]) -> list[Needle]:
    """One for each reduction that outliers leave saturated, if it is seen to decide it. Most have none."""
    tensors = _plain_tensors(reference)
    coarse = {at for at, each in tensors.items() if _is_coarse(each)}
    # With a backward pass, equal numbers would be ties, whose gradient a kernel may send either way.
    real = () if reference.settings.with_backward else [at for at in tensors if takes_precision(tensors[at])]
    del tensors

    def watch(trial: Trial) -> tuple[list[Reduction], bool]:
        given = tensors_in(trial.inputs)
        seen = Reductions({at: given[at] for at in (*coarse, *real)}, coarse)
        answer = reference.attempt(trial, seen)
        sound = answer is not None and stays_finite(reference, NEEDLES, answer)
        reference.rewind()
        return seen.found, sound

    found, _ = watch(Trial(with_outliers(), 0, NEEDLES))
    wanted = {at: each for at, each in enumerate(found) if each.saturated}
    kept = []
    for needle in _candidates(reference, wanted, coarse) if wanted else ():
        if not any(each.rows.get(needle.position) == needle.rows for each in wanted.values()):
            continue
        (planted, sound), (without, _) = (watch(needle.trial(reference, first)) for first in (0, None))
        decided = {
            at
            for at, (one, other) in enumerate(zip(planted, without, strict=False))
            if one.rows.get(needle.position) == other.rows.get(needle.position) == needle.rows
            and not torch.equal(one.result, other.result)
        }
        if sound and decided & wanted.keys():
            kept.append(needle)
            wanted = {at: each for at, each in wanted.items() if at not in decided}
    return kept[:_MOST_KEPT]


def _plain_tensors(reference: Reference) -> dict[int, torch.Tensor]:
    tensors = enumerate(tensors_in(reference.draw(TIMED_SHAPE_SEED)))
    return {at: each for at, each in tensors if each.numel() and not _is_expanded(each)}


def _candidates(reference: Reference, wanted: Mapping[int, Reduction], coarse: set[int]) -> list[Needle]:
    """First with the other inputs as they are drawn, and then with those equal to the hay or the needle."""
    tensors = _plain_tensors(reference)
    values = {at: _values(tensors[at]) for at in {at for each in wanted.values() for at in each.sources}}

    def takes(at: int, value: float) -> bool:
        return bool(values[at]) and (at not in coarse or values[at][0][0] <= value <= values[at][0][1])

    def needles(like: int | None, reduction: Reduction) -> Iterator[Needle]:
        for at, rows in reduction.rows.items():
            counted: Counted = "widespread" if tensors[at].is_floating_point() else "beyond rounding"
            for pair in values[at]:
                held = () if like is None else ((each, pair[like]) for each in reduction.sources - {at})
                others = tuple(each for each in sorted(held) if takes(*each))
                yield Needle(at, rows, *pair, counted, reduction.is_median, others)

    every = itertools.starmap(needles, itertools.product((None, 0, 1), wanted.values()))
    return list(dict.fromkeys(itertools.chain.from_iterable(every)))[:_MOST_TRIED]


def _is_expanded(tensor: torch.Tensor) -> bool:
    return any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def _is_coarse(tensor: torch.Tensor) -> bool:
    """Its values are too few for outliers."""
    return tensor.dtype in _COARSE or (takes_precision(tensor) and not is_continuous(tensor))


def _values(tensor: torch.Tensor) -> _Values:
    """The first are its least and greatest. Coarse ones stay in their range, since they may be indices."""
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
