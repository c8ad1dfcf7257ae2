"""Finds the reductions of a call in which every quarter of a long row gives the same result.

It follows each input through views and elementwise operators, so it knows which of its elements make a row.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from kernelsweep.evaluator.judge.answers.watch import Chooser, OperatorCall, computable
from kernelsweep.problems.tensors import tensors_in

_CONDITIONS, _SUMS, _MEDIANS = ("any", "all"), ("sum", "mean", "count_nonzero"), ("median", "nanmedian")
_POOLINGS = {
    f"{start}max_pool{count}d{end}": range(-count, 0)
    for count in (2, 3)
    for start, end in (("adaptive_", ""), ("", "_with_indices"))
}
# For each reduction, the statistics that show whether it is saturated, and whether other inputs move it.
_STATISTICS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("any", "max", "amax", "argmax", "cummax", *_SUMS, *_POOLINGS), (torch.amax,)),
    **dict.fromkeys(("all", "min", "amin", "argmin", "cummin"), (torch.amin,)),
    **dict.fromkeys(("aminmax", "topk"), (torch.amin, torch.amax)),
    **dict.fromkeys(_MEDIANS, (lambda values, dim: values.median(dim).values,)),
}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_COPIES, _RESHAPES = ("_to_copy", "copy", "clone"), ("view", "_unsafe_view", "_reshape_alias")
_LEAST_LENGTH = 32


class Rows(NamedTuple):
    """The elements of an input that a reduction reads, as a view of that input in row-major order."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    folded: tuple[int, int, int]  # the shape, with all that is reduced in the middle


class Reduction(NamedTuple):
    sources: frozenset[int]  # the positions of the inputs that it reads
    rows: dict[int, Rows]  # of those that run along it
    is_median: bool
    result: torch.Tensor
    saturated: bool


class Reductions(Chooser):
    def __init__(self, inputs: Mapping[int, torch.Tensor], coarse: Collection[int]) -> None:
        """Outliers move a sum or a median, so those count only over `coarse` inputs, which get none."""
        super().__init__()
        self._sizes, self._coarse = {at: each.numel() for at, each in inputs.items()}, coarse
        # For each tensor and each input that it comes from, a view without values that says from where.
        self._origins = WeakIdKeyDictionary(
            {each: {at: torch.empty(each.shape, device="meta")} for at, each in inputs.items()}
        )
        self._counts = WeakIdKeyDictionary()  # exact, so every element shows unless one is compared
        self.found: list[Reduction] = []

    def choose(self, call: OperatorCall) -> Any:
        given = [each for each in call.arguments.values() if isinstance(each, torch.Tensor)]
        origins = {at: view for each in given for at, view in self._origins_of(each).items()}
        result = call.run()
        if call.name.endswith(("local_scalar_dense", "is_nonzero")):
            # It steers Python, as in `if chosen.any()` for each expert, and a kernel need not compute it.
            self.found = [each for each in self.found if each.result.numel() > 1]
        elif call.name in _COMPARISONS:
            self.found += [found for each in given for found in self._counts.pop(each, ())]
        if not origins:
            return result
        if call.name in _STATISTICS and "other" not in call.arguments:
            if call.name not in _SUMS or given[0].is_floating_point():
                self.found += self._described(call, given[0], origins)
            else:
                self._counts[result] = self._described(call, given[0], origins)
        else:
            self._follow(call, tensors_in(result), origins)
        return result

    def _origins_of(self, tensor: torch.Tensor) -> dict[int, torch.Tensor]:
        """It has none once it has been given another shape in place."""
        return {at: view for at, view in self._origins.get(tensor, {}).items() if view.shape == tensor.shape}

    def _follow(
        self, call: OperatorCall, results: Sequence[torch.Tensor], origins: Mapping[int, torch.Tensor]
    ) -> None:
        for at, view in origins.items():
            if call.name in _RESHAPES:
                views = [view.reshape(each.shape) for each in results if each.numel() == view.numel()]
            elif call.operator.is_view and call.name != "as_strided" and "self" in call.arguments:
                views = [] if "view_as" in call.name else tensors_in(call.run({"self": view}))
            elif torch.Tag.pointwise in call.operator.tags or call.name in (*_COPIES, "max", "min"):
                views = [view.expand(each.shape) for each in results]
            else:
                return
            for tensor, new in zip(results, views, strict=False):
                self._origins.setdefault(tensor, {})[at] = new

    def _described(
        self, call: OperatorCall, given: torch.Tensor, origins: Mapping[int, torch.Tensor]
    ) -> list[Reduction]:
        dims = _POOLINGS.get(call.name) or call.arguments.get("dim", -1 if call.name == "topk" else None)
        is_condition = call.name in (*_CONDITIONS, "count_nonzero") or given.dtype == torch.bool
        takes_any = is_condition or call.name not in (*_SUMS, *_MEDIANS)
        views = {
            at: _without_repeats(view) for at, view in origins.items() if takes_any or at in self._coarse
        }
        rows = {
            at: Rows(tuple(view.shape), view.stride(), int(view.storage_offset()), folded)
            for at, view in views.items()
            if (folded := _folded(view.shape, dims))[1] >= _LEAST_LENGTH
            and 0 < view.untyped_storage().nbytes() <= self._sizes[at] * view.itemsize
        }
        if not (rows and given.numel()) or given.is_complex():
            return []
        values, found = (given != 0 if is_condition else computable(given)), []
        values = values.reshape(_folded(given.shape, dims))
        for statistic in _STATISTICS[call.name]:
            result = statistic(values, 1)
            ties = is_condition or int((values == result[:, None]).count_nonzero()) >= 2 * result.numel()
            found.append(Reduction(frozenset(origins), rows, call.name in _MEDIANS, result, ties))
        return found


def _without_repeats(view: torch.Tensor) -> torch.Tensor:
    return view[tuple(slice(None if step else 1) for step in view.stride())]


def _folded(shape: Sequence[int], dims: int | Sequence[int] | None) -> tuple[int, int, int]:
    """Dimensions that lie between those of a reduction count as its own."""
    named = [dim % len(shape) for dim in ([dims] if isinstance(dims, int) else dims or ()) if shape]
    start, end = min(named, default=0), max(named, default=len(shape)) + 1
    return math.prod(shape[:start]), math.prod(shape[start:end]), math.prod(shape[end:])
