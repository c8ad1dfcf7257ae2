"""Inputs whose parts differ in what they add to an average, such as a loss.

Every large part of a draw has nearly the same average, and outliers hardly move one that ignores scale or is
mostly a constant. So the alteration that makes it least is blended with the one that makes it greatest.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from kernelsweep.evaluator.judge.alterations import (
    FAR_BELOW,
    FLIPS,
    LARGE,
    NEGATIVE,
    ONE_NEGATIVE,
    POSITIVE,
    SIGNS,
    SMALL,
    TRANSFORMS,
    Counted,
    voted_for,
)
from kernelsweep.evaluator.judge.reference import TIMED_SHAPE_SEED, Reference, Trial
from kernelsweep.evaluator.judge.structure import keeping_structure
from kernelsweep.evaluator.transfer.chunks import pieces, real
from kernelsweep.problems.loader import seed_everything
from kernelsweep.problems.tensors import split_blocks

BLENDED = "that are altered in one way here and another there"  # continues "on inputs ..."

_INGREDIENTS = (SIGNS, SMALL, NEGATIVE, POSITIVE, ONE_NEGATIVE, LARGE[0], *FAR_BELOW)  # the mildest first
_LEAST_AVERAGED = 32  # bytes of the inputs, for each byte of the outputs
_STEADY = 0.25
_LEAST_RATIO, _AMPLE_RATIO = 1.1, 5  # between an average's greatest and least size
_MOST_KEPT = 2


class Way(NamedTuple):
    """An alteration, and the blocks that take it. With none, the inputs stay as they are drawn."""

    name: str = ""
    positions: tuple[int, ...] = ()

    def of(self, block: torch.Tensor, at: int) -> torch.Tensor:
        return TRANSFORMS[self.name].of(block, at == self.positions[0]) if at in self.positions else block


class Blend(NamedTuple):
    most: Way
    least: Way

    def trials(self, reference: Reference, seed: int) -> Iterator[tuple[Trial, Counted]]:
        """Whole rows are of one kind, and then whole columns, so that what runs along either stays pure."""
        for number, (by_rows, flips) in enumerate(itertools.product((True, False), FLIPS)):
            yield self._trial(reference, seed + number, by_rows, flips), "over 1%"

    def _trial(self, reference: Reference, seed: int, by_rows: bool, flips: int) -> Trial:
        layout, blocks = split_blocks(reference.draw(seed, TIMED_SHAPE_SEED))
        with keeping_structure(blocks, reference.ranks):
            for at in sorted({*self.most.positions, *self.least.positions}):
                most, blocks[at] = self.most.of(blocks[at], at), self.least.of(blocks[at], at).clone()
                every = range(most.ndim)
                for piece in pieces(most):
                    places = voted_for(most, piece, (every[:-1] or every) if by_rows else every[-1:], flips)
                    blocks[at][piece] = torch.where(places, most[piece], blocks[at][piece])
        return Trial(layout.filled(blocks), seed, BLENDED)


def find_blends(
    reference: Reference, alterable: Mapping[str, list[Any]], usable: Collection[str]
) -> list[Blend]:
    """Only where all outputs are averages: small, and much the same whichever inputs change their signs."""
    traits = reference.traits
    if _LEAST_AVERAGED * sum(traits.output_sizes) > traits.input_bytes:
        return []
    ways = {name: Way(name, tuple(alterable[name])) for name in _INGREDIENTS if name in usable}
    one, other = (_outputs(reference, ways.get(SIGNS, Way()), seed) for seed in range(2))
    if not all(path in other and _is_near(each, other[path]) for path, each in one.items()):
        return []
    sizes: dict[str, dict[Way, float]] = {path: {} for path in one}
    for way in (Way(), *ways.values()):
        if not (wanting := [path for path, each in sizes.items() if not _is_ample(each)]):
            break
        outputs = _outputs(reference, way, 0)
        for path in outputs.keys() & wanting:
            sizes[path][way] = float(outputs[path].abs().mean())
    blends = (
        Blend(max(each, key=each.__getitem__), min(each, key=each.__getitem__))
        for each in sizes.values()
        if _spans(each, _LEAST_RATIO)
    )
    return list(dict.fromkeys(blends))[:_MOST_KEPT]


def _is_near(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and bool((one - other).norm() <= _STEADY * one.norm())


def _is_ample(sizes: Mapping[Way, float]) -> bool:
    """Under one, `atol` hides more of an error."""
    return _spans(sizes, _AMPLE_RATIO) and max(sizes.values()) >= 1


def _spans(sizes: Mapping[Way, float], ratio: float) -> bool:
    return max(sizes.values(), default=0) > ratio * min(sizes.values(), default=0)


def _outputs(reference: Reference, way: Way, seed: int) -> dict[str, torch.Tensor]:
    """Always of one draw, since a problem may draw its own scale. `seed` is the alteration's."""
    layout, blocks = split_blocks(reference.draw(TIMED_SHAPE_SEED))
    seed_everything(seed)
    with keeping_structure(blocks, reference.ranks):
        for at in way.positions:
            blocks[at] = way.of(blocks[at], at)
    answer = reference.attempt(Trial(layout.filled(blocks), 0, BLENDED))
    tensors = answer.tensors if answer else {}
    outputs = {path: real(each).double().nan_to_num(0, 0, 0) for path, each in tensors.items()}
    reference.rewind()
    return outputs
