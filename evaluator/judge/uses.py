"""Some alterations suit one use of an input, and would spoil others. This finds the blocks with that use."""

from collections.abc import Callable
from typing import Any

import torch

from kernelsweep.evaluator.judge.alterations import CROWDED, GATES, POSITIONS, TRANSFORMS
from kernelsweep.evaluator.judge.answers.watch import COPIES, Chooser, OperatorCall
from kernelsweep.evaluator.judge.compare import compare
from kernelsweep.evaluator.judge.reference import TIMED_SHAPE_SEED, Reference, Trial
from kernelsweep.evaluator.judge.soundness import stays_finite
from kernelsweep.problems.tensors import split_blocks, tensors_in

# Gates that are lowered by this factor move a long product by this share, and by that of its usual peak.
_LOWER, _COMPOUNDED, _OF_USUAL = 0.99, 0.1, 0.01
_GATHERS = ("index", "index_select", "gather", "embedding")


def _multiplied(reference: Reference, candidates: list[int]) -> list[int]:
    """Many of them with each other. Elsewhere nearly equal inputs only spoil a norm's variance."""
    answers = []
    for factor in (1, _LOWER):
        layout, blocks = split_blocks(reference.draw(TIMED_SHAPE_SEED))
        for at in candidates:
            blocks[at] = TRANSFORMS[GATES].of(blocks[at], False).mul_(factor)
        answer = reference.explore(Trial(layout.filled(blocks), 0, GATES))
        if not (answer and stays_finite(reference, GATES, answer, first_draw=True)):
            return []
        answers.append(answer)
        del blocks
    moved = compare(answers[0], answers[1], reference.rules).errors
    is_large = moved.max_abs > _OF_USUAL * reference.traits.largest_output
    return candidates if is_large and moved.relative_rms > _COMPOUNDED else []


class _Readers(Chooser):
    """Follows blocks of integers through views and copies, to the operators that read them."""

    def __init__(self, blocks: dict[int, torch.Tensor], gathers: bool) -> None:
        super().__init__()
        self._owners = {block.untyped_storage(): at for at, block in blocks.items()}
        self._gathers = _GATHERS if gathers else ()
        self.harmless: dict[int, bool] = {}  # whether all that read a block would take repeated values

    def choose(self, call: OperatorCall) -> Any:
        result = call.run()
        for role, given in () if call.operator.is_view else call.arguments.items():
            for tensor in tensors_in(given):
                if tensor.layout == torch.strided and tensor.untyped_storage() in self._owners:
                    self._note(self._owners[tensor.untyped_storage()], call, role, result)
        return result

    def _note(self, at: int, call: OperatorCall, role: str, result: Any) -> None:
        is_copy = call.name in COPIES
        is_real = torch.is_tensor(result) and result.is_floating_point()
        if is_copy and not is_real:
            self._owners[result.untyped_storage()] = at
            return
        computes = is_real and (is_copy or torch.Tag.pointwise in call.operator.tags)
        gathers = call.name in self._gathers and role in ("index", "indices")
        self.harmless[at] = self.harmless.get(at, True) and (computes or gathers)


def _only_read(reference: Reference, candidates: list[int]) -> list[int]:
    """As numbers, or to gather by. A kernel may count on the order of bounds and of places to write to."""
    inputs = reference.draw(TIMED_SHAPE_SEED)
    blocks = split_blocks(inputs)[1]
    # The gradient of a gather is written by the same indices.
    seen = _Readers({at: blocks[at] for at in candidates}, gathers=not reference.settings.with_backward)
    answer = reference.explore(Trial(inputs, 0, POSITIONS), seen)
    return [at for at in candidates if answer and seen.harmless.get(at)]


class _RankedRows(Chooser):
    def __init__(self) -> None:
        super().__init__()
        self.lengths: set[int] = set()

    def choose(self, call: OperatorCall) -> Any:
        if call.name in ("topk", "sort", "kthvalue") and (given := call.arguments["self"]).ndim:
            self.lengths.add(given.shape[call.arguments.get("dim", -1)])
        return call.run()


def _selected_from(reference: Reference, candidates: list[int]) -> list[int]:
    inputs = reference.draw(TIMED_SHAPE_SEED)
    blocks = split_blocks(inputs)[1]
    reference.explore(Trial(inputs, 0, CROWDED[0]), seen := _RankedRows())
    return [at for at in candidates if seen.lengths & {blocks[at].shape[-1], blocks[at].numel()}]


USES: dict[str, Callable[[Reference, list[int]], list[int]]] = {
    GATES: _multiplied,
    POSITIONS: _only_read,
    CROWDED[0]: _selected_from,
}
