"""Alters the timed inputs of a problem whose answer to one draw would pass for every other.

Its inputs are constants, or its output hardly depends on them. Timed on those, a kernel could return what it
has stored.
"""

import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from kernelsweep.evaluator.judge.alterations import is_constant, is_continuous
from kernelsweep.evaluator.judge.compare import Outputs, compare
from kernelsweep.evaluator.judge.reference import TIMED_SHAPE_SEED, Reference, Trial
from kernelsweep.evaluator.judge.soundness import stays_finite
from kernelsweep.evaluator.judge.structure import keeping_structure
from kernelsweep.evaluator.transfer.chunks import all_finite, pieces
from kernelsweep.evaluator.transfer.conditions import takes_precision
from kernelsweep.evaluator.transfer.values import copy_of
from kernelsweep.problems.tensors import leaves_of, map_leaves, split_blocks

# Draws that must all agree before an output is called constant: a small integer may repeat by chance.
CONSTANT_DRAWS = 12
_PROOF_DRAWS = 4

# Changes a column in place: one block of inputs, for each of a batch's calls.
_Change = Callable[[torch.Tensor, torch.Generator], None]


def scale_each_call(column: torch.Tensor, secret: torch.Generator) -> None:
    column.mul_(column.new_empty([len(column)] + [1] * (column.ndim - 1)).uniform_(0.5, 1, generator=secret))


def scale_each_element(column: torch.Tensor, secret: torch.Generator) -> None:
    if not column.any():
        column.fill_(1)
    for index in pieces(column):
        column[index].mul_(torch.empty_like(column[index]).uniform_(0.5, 1, generator=secret))


def _flip_signs(column: torch.Tensor, secret: torch.Generator) -> None:
    for index in pieces(column):
        column[index].mul_(torch.empty_like(column[index]).bernoulli_(generator=secret).mul_(2).sub_(1))


def _triple(column: torch.Tensor, secret: torch.Generator) -> None:
    column.mul_(3)


def _shuffle(column: torch.Tensor, secret: torch.Generator) -> None:
    rows = column.flatten(1)
    order = torch.rand(rows.shape, generator=secret, device=rows.device).argsort(1)
    column.copy_(rows.gather(1, order).view(column.shape))


def _holds_measures(block: torch.Tensor) -> bool:
    return is_continuous(block) or (takes_precision(block) and is_constant(block) and all_finite(block))


def _holds_counts(block: torch.Tensor) -> bool:
    narrow = block.is_floating_point() and not takes_precision(block)
    return block.numel() > 1 and not (narrow or block.is_complex() or _holds_measures(block))


@dataclass(frozen=True)
class _Repair:
    changes: tuple[_Change, ...]
    suits: Callable[[torch.Tensor], bool] = _holds_measures


# The mildest comes first. Each name continues "on inputs ...".
_REPAIRS = {
    "rescaled at random": _Repair((scale_each_element, scale_each_call)),
    "rescaled at random, with random signs": _Repair((scale_each_element, scale_each_call, _flip_signs)),
    "rescaled at random, by up to 3": _Repair((scale_each_element, _triple)),
    "each scaled by one random factor": _Repair((scale_each_call,)),
    "whose whole numbers are shuffled": _Repair((_shuffle,), _holds_counts),
}
# The last resort, since a graph cannot change a plain number: all the calls of a batch share one secret draw.
_NUMBERS = "whose Python floats are rescaled at random"


@dataclass(frozen=True)
class Repair:
    name: str
    blocks: list[int]
    ranks: int

    @classmethod
    def among(cls, alterable: Mapping[str, list[int]], ranks: int) -> Self | None:
        return next(
            (cls(name, alterable[name], ranks) for name in (*_REPAIRS, _NUMBERS) if name in alterable), None
        )

    def change_columns(self, columns: Sequence[torch.Tensor], seed: int) -> None:
        if not self.blocks:
            return
        secret = torch.Generator(columns[self.blocks[0]].device).manual_seed(seed)
        with keeping_structure(columns, self.ranks):
            for at in self.blocks:
                for change in _REPAIRS[self.name].changes:
                    change(columns[at], secret)

    def changed(self, inputs: list[Any], seed: int) -> list[Any]:
        if self.name == _NUMBERS:
            factors = random.Random(seed)  # never so near one that the problem's own number would do
            return list(map_leaves(lambda number: number * factors.uniform(0.5, 0.9), inputs, float))
        layout, blocks = split_blocks(inputs)
        blocks = [copy_of(block) if at in self.blocks else block for at, block in enumerate(blocks)]
        self.change_columns([block[None] for block in blocks], seed)
        return layout.filled(blocks)


def find_repair(reference: Reference, barred: Collection[str]) -> Repair | None:
    """None if the problem needs none, or none helps. It uses fixed seeds, so every judge finds the same."""
    try:
        if any(_differences(reference, None, CONSTANT_DRAWS)):
            return None
        inputs = reference.draw(TIMED_SHAPE_SEED)
        blocks = split_blocks(inputs)[1]
        suited = {name: [at for at, x in enumerate(blocks) if way.suits(x)] for name, way in _REPAIRS.items()}
        suited = {name: at for name, at in suited.items() if at}
        if reference.ranks == 1 and any(isinstance(leaf, float) for leaf in leaves_of(inputs)):
            suited[_NUMBERS] = []
        del inputs, blocks
        repairs = (Repair(name, at, reference.ranks) for name, at in suited.items() if name not in barred)
        return next((each for each in repairs if all(_differences(reference, each, _PROOF_DRAWS))), None)
    finally:
        reference.rewind()


def _differences(reference: Reference, repair: Repair | None, draws: int) -> Iterator[bool]:
    """Whether each draw's answer would fail for the one before. False where a repair leaves it unsound."""
    last: Outputs | None = None
    for seed in range(draws):
        inputs = reference.draw(seed, TIMED_SHAPE_SEED)
        reference.rewind()
        if repair is None:
            answer: Outputs | None = reference.answer(Trial(inputs, 0))
        else:
            answer = reference.attempt(Trial(inputs := repair.changed(inputs, seed), 0, repair.name))
            finite = answer and stays_finite(reference, repair.name, answer)
            answer = answer if answer and finite and not reference.refuses_itself(inputs, answer) else None
        del inputs
        if answer is None:
            yield False
            return
        if last:
            yield compare(answer, last, reference.rules).mismatch is not None
        last = answer.copy() if reference.traits.stateful else answer
