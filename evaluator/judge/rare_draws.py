"""Draws that a problem can make, and hardly ever does: its random integers repeat, or fall on their bounds.

They are changed as `get_inputs` draws them, so all that it derives from them, such as offsets, still fits.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from kernelsweep.evaluator.judge.alterations import Counted
from kernelsweep.evaluator.judge.answers.scatters import leaves_no_choice
from kernelsweep.evaluator.judge.answers.watch import Chooser, OperatorCall
from kernelsweep.evaluator.judge.reference import TIMED_SHAPE_SEED, ContextLost, Reference, Trial
from kernelsweep.evaluator.records.base import BadProblem
from kernelsweep.problems.tensors import shapes_in

_INDICES = {torch.int32, torch.int64}
_BOUNDS = {"randint": ("low", "high"), "randint_like": ("low", "high"), "random": ("from", "to")}
_MOST_CALLS = 1000  # so that a loop which draws until its integers differ comes to an end
_MOST_ON_BOUNDS = 1 << 15  # a right kernel may take the square of a segment's length in time
_COPIES = 8


def _repeated(flat: torch.Tensor, low: int, high: int) -> torch.Tensor:
    """Side by side, where one warp has both, and far apart."""
    return flat[torch.arange(len(flat), device=flat.device) // 2 % math.ceil(len(flat) / _COPIES)]


def _on_bounds(flat: torch.Tensor, low: int, high: int) -> torch.Tensor:
    """About as many on each, so that lengths keep their mean."""
    start = flat[:_MOST_ON_BOUNDS]
    start.copy_(torch.where(start < (low + high) // 2, low, high - 1))
    start[0], start[-1] = low, high - 1
    return flat


# None draws anything, so ranks that drew alike stay alike.
_Change = Callable[[torch.Tensor, int, int], torch.Tensor]
# Each name continues "on inputs ...".
RARE_DRAWS: dict[str, tuple[_Change, Counted]] = {
    "whose random integers repeat": (_repeated, "beyond rounding"),
    "whose random integers are the least and the greatest of their range": (_on_bounds, "gross"),
}


class _Integers(Chooser):
    def __init__(self, change: _Change) -> None:
        super().__init__()
        self._change, self.changed = change, 0

    def choose(self, call: OperatorCall) -> Any:
        result = call.run()
        if call.name in _BOUNDS and result.dtype in _INDICES and result.numel() > 1:
            low, high = map(call.arguments.get, _BOUNDS[call.name])
            if high is not None and self.changed < _MOST_CALLS:
                self.changed += 1
                result.copy_(self._change(result.flatten(), int(low or 0), int(high)).view(result.shape))
        return result


class RareDraw(NamedTuple):
    name: str

    def trials(self, reference: Reference, seed: int) -> Iterator[tuple[Trial, Counted]]:
        if trial := self.trial(reference, seed):
            yield trial, RARE_DRAWS[self.name][1]

    def trial(self, reference: Reference, seed: int) -> Trial | None:
        """None if the problem draws no integers, or will not have these."""
        try:
            with _Integers(RARE_DRAWS[self.name][0]) as integers:
                inputs = reference.draw(seed, transform=self.name)
        except ContextLost:
            raise
        except BadProblem:
            return None
        return Trial(inputs, seed, self.name) if integers.changed else None


def find_rare_draw(reference: Reference, name: str) -> list[RareDraw]:
    """Unless the reference then has several answers, or sizes change that are otherwise fixed."""
    rare = RareDraw(name)
    try:
        trial = rare.trial(reference, TIMED_SHAPE_SEED) if _INDICES & reference.own_dtypes else None
        if not (trial and leaves_no_choice(functools.partial(reference.explore, trial))):
            return []
    except torch.OutOfMemoryError:  # as where it pads every segment to the longest
        reference.rewind()
        return []
    shapes = shapes_in(trial.inputs)
    del trial
    usual = shapes_in(reference.draw(TIMED_SHAPE_SEED))
    return [rare] if shapes == usual or usual != shapes_in(reference.draw(TIMED_SHAPE_SEED + 1)) else []
