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
    LARGE,
    NEGATIVE,
    ONE_NEGATIVE,
    POSITIVE,
    SIGNS,
    SMALL,
    TRANSFORMS,
    Counted,
    bits_set,
)
from kernelsweep.evaluator.judge.reference import TIMED_SHAPE_SEED, Reference, Trial
from kernelsweep.evaluator.judge.structure import keeping_structure
from kernelsweep.evaluator.transfer.chunks import Index, pieces, real
from kernelsweep.problems.loader import seed_everything
from kernelsweep.problems.tensors import split_blocks

BLENDED = "that are altered in one way here and another there"  # continues "on inputs ..."

_INGREDIENTS = (SIGNS, SMALL, NEGATIVE, POSITIVE, ONE_NEGATIVE, LARGE[0], *FAR_BELOW)  # the mildest first
_LEAST_AVERAGED = 32  # bytes of the inputs, for each byte of the outputs
_STEADY = 0.25
_LEAST_RATIO, _AMPLE_RATIO = 1.1, 5  # between an average's greatest and least size
_MOST_KEPT = 2
_VOTES = 3  # of the bits that name a quarter, and of the last two. The others have one
_FLIPS = (0, 0x5555_5555_5555_5555)  # under one of these, any two neighbouring bits are alike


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
        for number, (by_rows, flips) in enumerate(itertools.product((True, False), _FLIPS)):
            yield self._trial(reference, seed + number, by_rows, flips), "over 1%"

    def _trial(self, reference: Reference, seed: int, by_rows: bool, flips: int) -> Trial:
        layout, blocks = split_blocks(reference.draw(seed, TIMED_SHAPE_SEED))
        with keeping_structure(blocks, reference.ranks):
            for at in sorted({*self.most.positions, *self.least.positions}):
                most, blocks[at] = self.most.of(blocks[at], at), self.least.of(blocks[at], at).clone()
                for piece in pieces(most):
                    places = _takes_most(most, piece, by_rows, flips)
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


def _takes_most(block: torch.Tensor, piece: Index, by_rows: bool, flips: int) -> torch.Tensor:
    """About half of the places do, by a vote of their indices' bits. No regular part has the same share."""
    axes = range(block.ndim)
    lead = torch.zeros((), dtype=torch.int64, device=block.device)
    for axis in (axes[:-1] or axes) if by_rows else axes[-1:]:
        size, part = block.shape[axis], piece[axis]
        at = torch.arange(part.start, min(part.stop, size), device=block.device)
        at = at.view([-1 if each == axis else 1 for each in axes])
        bits = (size - 1).bit_length()
        top, rest = min(bits, 2), max(bits - 2, 0)
        voters = (((at << top) // size, top, _VOTES), (at, min(rest, 2), _VOTES - 1), (at, rest, 1))
        for number, width, votes in voters:
            lead = lead + votes * (2 * bits_set((number ^ flips) % (1 << width), width) - width)
    return lead > 0
