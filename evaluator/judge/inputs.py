"""The inputs of each call: as drawn, altered for the final trials, or fresh at the timed shapes."""

import hashlib
import math
import random
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from kernelsweep.evaluator.judge.alterations import (
    FLOATS,
    MOST_ROUNDS,
    OUTLIERS,
    SIGNS,
    SMALL,
    TRANSFORMS,
    Counted,
    is_continuous,
    peak_of,
    plant_extremes,
)
from kernelsweep.evaluator.judge.blends import BLENDED, find_blends
from kernelsweep.evaluator.judge.compare import Outputs, compare
from kernelsweep.evaluator.judge.needles import NEEDLES, find_needles
from kernelsweep.evaluator.judge.rare_draws import RARE_DRAWS, find_rare_draw
from kernelsweep.evaluator.judge.reference import TIMED_SHAPE_SEED, Reference, Trial, has_drawn_since
from kernelsweep.evaluator.judge.repairs import Repair, find_repair, scale_each_call, scale_each_element
from kernelsweep.evaluator.judge.soundness import stays_finite
from kernelsweep.evaluator.judge.structure import keeping_structure
from kernelsweep.evaluator.judge.uses import USES
from kernelsweep.evaluator.transfer.chunks import as_real, checksum, largest
from kernelsweep.evaluator.transfer.conditions import takes_precision
from kernelsweep.evaluator.transfer.values import storable
from kernelsweep.problems.tensors import leaves_of, split_blocks, tensors_in

_SLOW_DRAW_S = 0.5
_BATCH_DRAWS_S = 0.25  # for all the draws of one batch
_MOST_TRIED_SINGLY = 6
_MOST_GROWTH = 100  # of the outputs, beyond what a product of the inputs' squares would show
# How many must show in the outputs. A kernel that skips a quarter finds them all once in a million.
_EXTREMES_WANTED = 48
_ROUNDS, _REPAIR_SOUGHT = "rounds of outliers", "a repair has been sought"


def derive(seed: int, *purpose: object) -> int:
    """A runner is told some derived seeds, and can learn nothing about the others from them."""
    return int.from_bytes(hashlib.sha256(repr((seed, *purpose)).encode()).digest()[:4])


class Inputs:
    """For one reference. Remembers what it has learnt about which inputs the reference can take."""

    def __init__(self, reference: Reference, alterable: dict[str, list[Any]]) -> None:
        self._reference = reference
        self.alterable = alterable  # for each transform that has been tried, the blocks that may take it
        self._timed_form: list[object] | None = None
        self._fixed: list[Any] | None = None
        self._is_plain = True  # each tensor is a block of its own
        self._draw_s = 0.0
        self._most_sets = 1  # of inputs, that one batch has room for

    @property
    def held_bytes(self) -> int:
        return sum(block.nbytes for block in split_blocks(self._fixed)[1]) if self._fixed else 0

    def plain(self, seed: int) -> Trial:
        return Trial(self._reference.draw(seed), derive(seed, "forward"))

    def learn_transforms(self, barred: Collection[str]) -> list[str]:
        """Tries each on the reference alone, so that no submission is taken outside the problem's domain."""
        for name in TRANSFORMS:
            if name not in self.alterable and name not in barred:
                self.alterable[name] = self._try_transform(name)
        usable = [name for name in TRANSFORMS if name not in barred and self.alterable[name]]
        if OUTLIERS in usable and _ROUNDS not in self.alterable:
            self.alterable[_ROUNDS] = [self._rounds_of_outliers()]
        if NEEDLES not in self.alterable and NEEDLES not in barred:
            self.alterable[NEEDLES] = find_needles(self._reference, lambda: self._with_outliers(None))
        if BLENDED not in self.alterable and BLENDED not in barred:
            self.alterable[BLENDED] = find_blends(self._reference, self.alterable, usable)
        for name in RARE_DRAWS:
            if name not in self.alterable and name not in barred:
                self.alterable[name] = find_rare_draw(self._reference, name)
        if _REPAIR_SOUGHT not in self.alterable:
            repair = find_repair(self._reference, barred)
            self.alterable |= {_REPAIR_SOUGHT: []} | ({repair.name: repair.blocks} if repair else {})
        return usable

    @property
    def repair(self) -> Repair | None:
        return Repair.among(self.alterable, self._reference.ranks)

    def rounds(self, name: str) -> int:
        """How many trials a transform needs."""
        return self.alterable[_ROUNDS][0] if name == OUTLIERS else 1

    def counted(self, name: str) -> Counted:
        """Small inputs make an average's terms nearly equal, and a running sum then rounds all one way."""
        return "over 1%" if name == SMALL and self.alterable.get(BLENDED) else TRANSFORMS[name].counted

    def transformed(self, seed: int, name: str, number: int = 0) -> Trial:
        """Each transform, and each round of it, has a draw of its own from one seed."""
        own = derive(seed, name, number)
        inputs = self._altered(self._reference.draw(own), name, self.alterable[name], number)
        return Trial(inputs, derive(own, "forward"), name)

    def found_trials(self, seed: int, barred: Collection[str]) -> Iterator[tuple[Trial, Counted]]:
        """Those that only some problems call for."""
        for name in (NEEDLES, BLENDED, *RARE_DRAWS):
            for at, found in enumerate(() if name in barred else self.alterable.get(name, ())):
                yield from found.trials(self._reference, derive(seed, name, at))

    def learn_timed_shapes(self) -> None:
        if self._timed_form is not None:
            return
        first = self._timed_draw(TIMED_SHAPE_SEED)
        self._timed_form, sums = _form(first), _checksums(first)
        self._is_plain = list(map(id, split_blocks(first)[1])) == list(map(id, tensors_in(first)))
        device, size = self._reference.device, sum(block.nbytes for block in split_blocks(first)[1])
        self._most_sets = min(device.most_calls, device.most_batch_bytes // max(size, 1))
        # A first draw is often slow, so it is the second that is timed.
        if _checksums(self._timed_draw(1)) == sums or self._draw_s > _SLOW_DRAW_S:
            self._fixed = first

    def timed(self, seed: int) -> Trial:
        """New values at the same shapes for every submission."""
        self.learn_timed_shapes()
        if repair := self.repair:
            inputs = self._fixed or self._reference.draw(seed, TIMED_SHAPE_SEED)
            if _form(inputs) == self._timed_form:
                return Trial(repair.changed(inputs, derive(seed, "repair")), derive(seed, "forward"))
        if self._fixed is None:
            inputs = self._reference.draw(seed, TIMED_SHAPE_SEED)
            if _form(inputs) == self._timed_form:
                return Trial(inputs, derive(seed, "forward"))
            self._fixed = self._reference.draw(TIMED_SHAPE_SEED)
        # It draws slowly, ignores the seed or picks sizes in its own way: one draw, with new factors.
        factors, (layout, blocks) = random.Random(seed), split_blocks(self._fixed)
        with keeping_structure(blocks, self._reference.ranks):
            blocks[:] = [each * factors.uniform(0.5, 1) if is_continuous(each) else each for each in blocks]
        return Trial(layout.filled(blocks), derive(seed, "forward"))

    def write_timed(self, columns: Sequence[torch.Tensor], count: int, seed: int) -> None:
        """New values for each call of a batch. A column is one block, for all the calls."""
        affordable = min(count, max(int(_BATCH_DRAWS_S / self._draw_s), 1))
        draws = [] if self._fixed is not None else self._reference.draw_many(affordable, seed)
        leaves = list(map(leaves_of, draws))
        if any(_form_of_leaves(each) != self._timed_form for each in leaves):
            self._fixed = self._reference.draw(TIMED_SHAPE_SEED)
        if self._fixed is not None:
            sets = [split_blocks(self._fixed)[1]]
        elif self._is_plain:  # which spares a hundred draws their splitting
            sets = [[leaf for leaf in each if isinstance(leaf, torch.Tensor)] for each in leaves]
        else:
            sets = [split_blocks(each)[1] for each in draws]
        for at, column in enumerate(columns):
            drawn = [
                storable(sets[number % len(sets)][at].detach())
                for number in range(count if len(sets) > 1 else 1)
            ]
            storable(column).copy_(torch.stack(drawn) if len(drawn) > 1 else drawn[0])
        if repair := self.repair:
            repair.change_columns(columns, derive(seed, "repair"))
        elif self._fixed is not None or len(sets) < count:
            with keeping_structure(columns, self._reference.ranks):
                self._vary(columns, torch.Generator(self._reference.device.torch_device).manual_seed(seed))

    def _vary(self, columns: Sequence[torch.Tensor], secret: torch.Generator) -> None:
        """Makes repeated draws differ. One factor for a whole tensor would pass straight through a product,
        so each element gets its own wherever the reference can take that."""
        for at, column in enumerate(columns):
            if is_continuous(column[0]):
                scale = scale_each_element if at in self.alterable.get(SIGNS, ()) else scale_each_call
                scale(column, secret)

    def _timed_draw(self, seed: int) -> list[Any]:
        started = time.perf_counter()
        inputs = self._reference.draw(seed, TIMED_SHAPE_SEED)
        self._draw_s = time.perf_counter() - started
        return inputs

    def _try_transform(self, name: str) -> list[int]:
        way = TRANSFORMS[name]
        candidates = way.candidates(list(map(as_real, way.parts(self._reference.draw(TIMED_SHAPE_SEED))[0])))
        if way.within:
            candidates = [at for at in candidates if at in self.alterable.get(way.within, ())]
        if name in USES and candidates:
            return USES[name](self._reference, candidates)
        if not candidates or self._reference_takes(name, candidates):
            return candidates
        taken: list[int] = []
        for position in candidates[:_MOST_TRIED_SINGLY] if len(candidates) > 1 else []:
            if self._reference_takes(name, [*taken, position]):
                taken.append(position)
        return taken

    def _reference_takes(self, name: str, positions: list[int]) -> bool:
        """If the outputs explode, the inputs have left their domain, as when a decay becomes growth."""
        reference = self._reference
        inputs = reference.draw(TIMED_SHAPE_SEED)
        before = _peaks(inputs, name, positions)
        inputs = self._altered(inputs, name, positions, 0)
        after = _peaks(inputs, name, positions)
        growths = (max(new / (old or 1), 1) for old, new in zip(before, after, strict=True))
        usual = max(reference.traits.largest_output, max(before) ** 2, 1)
        limit = _MOST_GROWTH * usual * math.prod(growth * growth for growth in growths)
        answer = reference.attempt(Trial(inputs, 0, name))
        usable = (
            answer is not None
            and (name != FLOATS or self._is_same_task(answer))
            and stays_finite(reference, name, answer, first_draw=True)
            and all(largest(each) <= limit for each in answer.tensors.values())
            and not reference.refuses_itself(inputs, answer)
        )
        reference.rewind()
        return usable

    def _is_same_task(self, answer: Outputs) -> bool:
        """A float may be a size, as a scale factor is, or have switched dropout off by being zero."""
        traits, sizes = self._reference.traits, [each.nbytes for each in answer.tensors.values()]
        turns_random = not traits.draws_random and has_drawn_since(seed=0)
        return not turns_random and sizes[: len(traits.output_sizes)] == traits.output_sizes

    def _altered(self, inputs: list[Any], name: str, positions: list[int], number: int | None) -> list[Any]:
        """`number` is the round, which says where the extremes go. With None there are none."""
        way = TRANSFORMS[name]
        blocks, filled = way.parts(inputs)
        del inputs
        with keeping_structure(blocks, self._reference.ranks):
            for at in positions:
                blocks[at] = way.of(blocks[at], at == positions[0])
                if name == OUTLIERS:
                    if signed := at in self.alterable.get(SIGNS, ()):
                        blocks[at] = TRANSFORMS[SIGNS].of(blocks[at], False)
                    if number is not None:
                        plant_extremes(as_real(blocks[at]), number, signed)
        return filled(blocks)

    def _with_outliers(self, number: int | None) -> list[Any]:
        inputs = self._reference.draw(TIMED_SHAPE_SEED)
        return self._altered(inputs, OUTLIERS, self.alterable.get(OUTLIERS, []), number)

    def _rounds_of_outliers(self) -> int:
        """Where one extreme moves much of an output, as with a single maximum, a trial tests few of them."""
        reference = self._reference
        without = reference.explore(Trial(self._with_outliers(None), 0, OUTLIERS))
        planted = reference.explore(Trial(self._with_outliers(0), 0, OUTLIERS))
        share = compare(without, planted, reference.rules).wrong_share if without and planted else 0
        return min(max(math.ceil(_EXTREMES_WANTED * share / 2), 1), MOST_ROUNDS)


def _peaks(inputs: list[Any], name: str, positions: list[int]) -> list[float]:
    blocks = list(map(as_real, TRANSFORMS[name].parts(inputs)[0]))
    return [peak_of(blocks[at]) if takes_precision(blocks[at]) else 0.0 for at in positions]


def _form(inputs: list[Any]) -> list[object]:
    return _form_of_leaves(leaves_of(inputs))


def _form_of_leaves(leaves: list[Any]) -> list[object]:
    """What all the calls of a batch share. Plain values are part of it, since a graph cannot change them."""
    return [
        (leaf.shape, leaf.stride(), leaf.storage_offset())
        if isinstance(leaf, torch.Tensor)
        else isinstance(leaf, int | float | str) and repr(leaf)
        for leaf in leaves
    ]


def _checksums(inputs: list[Any]) -> list[int]:
    return [checksum(tensor) for tensor in tensors_in(inputs)]
