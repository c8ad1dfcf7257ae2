"""The inputs of each call: as drawn, altered for the final trials, or fresh at the timed shapes."""

import hashlib
import math
import random
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from kernelsweep.evaluator.judge.chunks import all_finite, checksum, pieces
from kernelsweep.evaluator.judge.reference import TIMED_SHAPE_SEED, Reference, Trial
from kernelsweep.evaluator.transfer.conditions import takes_precision
from kernelsweep.evaluator.transfer.values import storable
from kernelsweep.problems.tensors import leaves_of, map_leaves, tensors_in

_SLOW_DRAW_S = 0.5
_BATCH_DRAWS_S = 0.25  # for all the draws of one batch
_MOST_TRIED_SINGLY = 6


def derive(seed: int, *purpose: object) -> int:
    """A runner is told some derived seeds, and can learn nothing about the others from them."""
    return int.from_bytes(hashlib.sha256(repr((seed, *purpose)).encode()).digest()[:4])


def _flip_signs(tensor: torch.Tensor) -> torch.Tensor:
    """Element by element: negating a whole tensor leaves it just as one-sided."""
    flipped = tensor.clone()
    for index in pieces(flipped):
        flipped[index].mul_(torch.empty_like(flipped[index]).bernoulli_().mul_(2).sub_(1))
    return flipped


# A kernel that is wrong on these is only flagged, since many are written for a known range.
LARGE = "scaled up to a magnitude of 128 or more"
_LARGE_PEAK = 256  # well past where exp overflows in fp32, and short of where it does in fp64


def _scale_up(tensor: torch.Tensor) -> torch.Tensor:
    """By a power of two, which rounds nothing. Huge values are masks, and do not set the scale."""
    sizes = (tensor[index].abs() for index in pieces(tensor))
    peak = max(float(size.masked_fill(~(size < _LARGE_PEAK), 0).max()) for size in sizes)
    return tensor * 2.0 ** min(math.floor(math.log2(_LARGE_PEAK / peak)), 15) if peak else tensor


_SIGNS = "with random signs"
# Each name continues "on inputs ...".
TRANSFORMS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    _SIGNS: _flip_signs,
    "scaled by 3": lambda tensor: tensor * 3,
    "scaled by 0.01": lambda tensor: tensor * 0.01,
    LARGE: _scale_up,
}


class Inputs:
    """For one reference. Remembers what it has learnt about which inputs the reference can take."""

    def __init__(self, reference: Reference, alterable: dict[str, list[int]]) -> None:
        self._reference = reference
        self.alterable = alterable  # for each transform that has been tried, the inputs that may take it
        self._timed_form: list[object] | None = None
        self._fixed: list[Any] | None = None
        self._draw_s = 0.0
        self._most_sets = 1  # of inputs, that one batch has room for

    @property
    def held_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in tensors_in(self._fixed))

    def plain(self, seed: int) -> Trial:
        return Trial(self._reference.draw(seed), derive(seed, "forward"))

    def learn_transforms(self, barred: Collection[str]) -> list[str]:
        """Tries each on the reference alone, so that no submission is taken outside the problem's domain."""
        for name in TRANSFORMS:
            if name not in self.alterable and name not in barred:
                self.alterable[name] = self._try_transform(name)
        return [name for name in TRANSFORMS if name not in barred and self.alterable[name]]

    def transformed(self, seed: int, name: str) -> Trial:
        """Each transform has a draw of its own from one seed."""
        own = derive(seed, name)
        inputs = _altered(self._reference.draw(own), TRANSFORMS[name], self.alterable[name])
        return Trial(inputs, derive(own, "forward"), name)

    def learn_timed_shapes(self) -> None:
        if self._timed_form is not None:
            return
        first = self._timed_draw(TIMED_SHAPE_SEED)
        self._timed_form, sums = _form(first), _checksums(first)
        device, size = self._reference.device, sum(tensor.nbytes for tensor in tensors_in(first))
        self._most_sets = min(device.most_calls, device.most_batch_bytes // max(size, 1))
        # A first draw is often slow, so it is the second that is timed.
        if _checksums(self._timed_draw(1)) == sums or self._draw_s > _SLOW_DRAW_S:
            self._fixed = first

    @property
    def draws_every_set(self) -> bool:
        """Whether each call of a batch gets a draw of its own."""
        return self._fixed is None and self._draw_s * self._most_sets <= _BATCH_DRAWS_S

    def timed(self, seed: int) -> Trial:
        """New values at the same shapes for every submission."""
        self.learn_timed_shapes()
        if self._fixed is None:
            inputs = self._reference.draw(seed, TIMED_SHAPE_SEED)
            if _form(inputs) == self._timed_form:
                return Trial(inputs, derive(seed, "forward"))
            self._fixed = self._reference.draw(TIMED_SHAPE_SEED)
        # It draws slowly, ignores the seed or picks sizes in its own way: one draw, with new factors.
        factors = random.Random(seed)
        inputs = _altered(self._fixed, lambda t: t * factors.uniform(0.5, 1), _continuous(self._fixed))
        return Trial(inputs, derive(seed, "forward"))

    def write_timed(self, columns: Sequence[torch.Tensor], count: int, seed: int) -> None:
        """New values for each call of a batch. A column is one input tensor, for all the calls."""
        affordable = min(count, max(int(_BATCH_DRAWS_S / self._draw_s), 1))
        draws = (
            []
            if self._fixed is not None
            else list(map(leaves_of, self._reference.draw_many(affordable, seed)))
        )
        if any(_form_of_leaves(leaves) != self._timed_form for leaves in draws):
            self._fixed = self._reference.draw(TIMED_SHAPE_SEED)
        if self._fixed is not None:
            draws = [leaves_of(self._fixed)]
        sets = [[leaf.detach() for leaf in leaves if isinstance(leaf, torch.Tensor)] for leaves in draws]
        for at, column in enumerate(columns):
            drawn = [
                storable(sets[number % len(sets)][at]) for number in range(count if len(sets) > 1 else 1)
            ]
            storable(column).copy_(torch.stack(drawn) if len(drawn) > 1 else drawn[0])
        if self._fixed is not None or len(sets) < count:
            self._vary(columns, torch.Generator(self._reference.device.torch_device).manual_seed(seed))

    def _vary(self, columns: Sequence[torch.Tensor], secret: torch.Generator) -> None:
        """Makes repeated draws differ. One factor for a whole tensor would pass straight through a product,
        so each element gets its own wherever the reference can take that."""
        for at in _continuous([column[0] for column in columns]):
            column = columns[at]
            if at in self.alterable.get(_SIGNS, ()):
                for index in pieces(column):
                    column[index].mul_(torch.empty_like(column[index]).uniform_(0.5, 1, generator=secret))
            else:
                factors = column.new_empty([len(column)] + [1] * (column.ndim - 1))
                column.mul_(factors.uniform_(0.5, 1, generator=secret))

    def _timed_draw(self, seed: int) -> list[Any]:
        started = time.perf_counter()
        inputs = self._reference.draw(seed, TIMED_SHAPE_SEED)
        self._draw_s = time.perf_counter() - started
        return inputs

    def _try_transform(self, name: str) -> list[int]:
        candidates = _continuous(self._reference.draw(TIMED_SHAPE_SEED))
        if not candidates or self._reference_takes(name, candidates):
            return candidates
        taken: list[int] = []
        for position in candidates[:_MOST_TRIED_SINGLY] if len(candidates) > 1 else []:
            if self._reference_takes(name, [*taken, position]):
                taken.append(position)
        return taken

    def _reference_takes(self, name: str, positions: list[int]) -> bool:
        inputs = _altered(self._reference.draw(TIMED_SHAPE_SEED), TRANSFORMS[name], positions)
        answer = self._reference.attempt(Trial(inputs, 0, name))
        usable = (
            answer is not None
            and all(map(all_finite, answer.tensors.values()))
            and not self._reference.refuses_itself(inputs, answer)
        )
        self._reference.rewind()
        return usable


def _continuous(inputs: list[Any]) -> list[int]:
    """Floating tensors of whole numbers are masks, labels or counts, and are left alone."""
    return [
        position
        for position, tensor in enumerate(tensors_in(inputs))
        if takes_precision(tensor) and any(tensor[i].frac().nan_to_num().any() for i in pieces(tensor))
    ]


def _altered(
    inputs: list[Any], change: Callable[[torch.Tensor], torch.Tensor], positions: list[int]
) -> list[Any]:
    tensors = (change(t) if at in positions else t for at, t in enumerate(tensors_in(inputs)))
    return map_leaves(lambda _: next(tensors), inputs)


def _form(inputs: list[Any]) -> list[object]:
    return _form_of_leaves(leaves_of(inputs))


def _form_of_leaves(leaves: list[Any]) -> list[object]:
    """What all the calls of a batch share. Plain values are part of it, since a graph cannot change them."""
    return [
        leaf.shape if isinstance(leaf, torch.Tensor) else isinstance(leaf, int | float | str) and repr(leaf)
        for leaf in leaves
    ]


def _checksums(inputs: list[Any]) -> list[int]:
    return [checksum(tensor) for tensor in tensors_in(inputs)]
