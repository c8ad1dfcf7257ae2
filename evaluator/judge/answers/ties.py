"""Lets a submission break a tie in a top-k, an argmax or a sort its own way.

The reference is run once to see which of its outputs are such indices. It is then run again, and made to
choose as the submission did wherever that choice is as good as its own. So whatever it goes on to compute
from the indices is held to the same choice.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelsweep.evaluator.devices.torch_internals import OperatorWatch
from kernelsweep.evaluator.judge.answers.watch import COPIES, OperatorCall, Rerun, uniform_like
from kernelsweep.evaluator.judge.compare import Outputs, compare
from kernelsweep.evaluator.judge.rules import Rules
from kernelsweep.evaluator.profiling.operators import describe_call

_LARGEST = {"topk": True, "argmax": True, "max": True, "argmin": False, "min": False, "sort": False}
_SELECTING = (*_LARGEST, "kthvalue", "median")
_MOST_SWAPPED = 3


def may_select(call: OperatorCall) -> bool:
    return call.name in _SELECTING


@dataclass(frozen=True)
class _Selection:
    """One call of a selecting operator. `indices` has as many dimensions as `values`."""

    values: torch.Tensor
    indices: torch.Tensor
    dim: int
    ordered: bool
    largest: bool | None  # None unless it takes from one end


class _Selections(OperatorWatch):
    """Calls `selected` after each selecting operator, which may return other indices for it."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    def selected(self, selection: _Selection, result: torch.Tensor) -> torch.Tensor | None:
        raise NotImplementedError

    def copied(self, source: torch.Tensor, copy: torch.Tensor) -> None:
        pass

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not hasattr(func, "overloadpacket"):
            return result
        name, named = describe_call(func, args, kwargs or {})
        if name in COPIES:
            self.copied(args[0], result)
        elif name in _SELECTING and (selection := _read(name, named, result)):
            indices = result[1] if isinstance(result, tuple) else result
            if (other := self.selected(selection, indices)) is not None:
                indices.copy_(other.reshape(indices.shape))
                if isinstance(result, tuple):
                    result[0].copy_(selection.values.gather(selection.dim, other).reshape(indices.shape))
            self.count += 1
        return result


class _Finder(_Selections):
    """Follows each selection's indices through views and copies, to the outputs."""

    def __init__(self) -> None:
        super().__init__()
        # By a storage's address: the selection, the place in its indices of each element, and a tensor
        # that keeps the address from being used again.
        self._known: dict[int, tuple[int, torch.Tensor, torch.Tensor]] = {}

    def selected(self, selection: _Selection, result: torch.Tensor) -> None:
        self._note(result, self.count, torch.arange(result.numel(), device=result.device).view(result.shape))

    def copied(self, source: torch.Tensor, copy: torch.Tensor) -> None:
        if origin := self.origin(source):
            self._note(copy, *origin)

    def origin(self, tensor: torch.Tensor) -> tuple[int, torch.Tensor] | None:
        if tensor.is_floating_point() or tensor.layout != torch.strided or not tensor.numel():
            return None
        number, places, holder = self._known.get(tensor.untyped_storage().data_ptr(), (0, None, None))
        if places is None or holder is None or holder.dtype != tensor.dtype:
            return None
        return number, places.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _note(self, tensor: torch.Tensor, number: int, places: torch.Tensor) -> None:
        stored = torch.zeros(
            tensor.untyped_storage().nbytes() // tensor.itemsize, dtype=torch.int64, device=places.device
        )
        stored.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).copy_(places)
        self._known[tensor.untyped_storage().data_ptr()] = (number, stored, tensor)


class _Follower(_Selections):
    """`chosen` holds, for a selection's number, places in its indices and what the submission has there."""

    def __init__(self, rules: Rules, chosen: dict[int, list[tuple[torch.Tensor, torch.Tensor]]]) -> None:
        super().__init__()
        self._rules, self._chosen = rules, chosen

    def selected(self, selection: _Selection, result: torch.Tensor) -> torch.Tensor | None:
        if self.count not in self._chosen:
            return None
        values, ours, dim = selection.values, selection.indices, selection.dim
        theirs = ours.clone(memory_format=torch.contiguous_format)
        given = torch.zeros_like(theirs, dtype=torch.bool)
        for places, indices in self._chosen[self.count]:
            theirs.view(-1)[places], given.view(-1)[places] = indices.to(theirs), True
        inside = theirs.clamp(0, values.shape[dim] - 1)
        best, taken = values.gather(dim, ours), values.gather(dim, inside)
        if not selection.ordered:
            best, taken = best.sort(dim).values, taken.sort(dim).values
        times_taken = torch.zeros_like(values, dtype=torch.int32).scatter_add_(dim, inside, given.int())
        good = ((theirs == inside) & _tied(best, taken, self._rules)).all(dim, keepdim=True)
        return torch.where(good & (times_taken <= 1).all(dim, keepdim=True), inside, ours)


class _Swapper(_Selections):
    """Takes some of the best that were left out in place of as many of the worst taken, where they tie."""

    def __init__(self, rules: Rules, dropped: Sequence[int] = (0,), added: Sequence[int] = (0,)) -> None:
        """Both count from the line between the taken and the left out, and ascend."""
        super().__init__()
        self._rules, self._dropped, self._added = rules, dropped, added
        self.most_taken = 0

    def selected(self, selection: _Selection, result: torch.Tensor) -> torch.Tensor | None:
        values, ours, dim, largest = _rankable(selection), selection.indices, selection.dim, selection.largest
        count, wanted = ours.shape[dim], ours.shape[dim] + self._added[-1] + 1
        if largest is None or self._dropped[-1] >= count or wanted > values.shape[dim]:
            return None
        self.most_taken = max(self.most_taken, count)
        dropped, added = map(ours.new_tensor, (self._dropped, self._added))
        places = values.gather(dim, ours).argsort(dim, descending=not largest).index_select(dim, dropped)
        best = values.topk(wanted, dim, largest).indices
        is_taken = torch.zeros_like(values, dtype=torch.uint8).scatter_(dim, ours, 1).gather(dim, best)
        new = best.gather(dim, is_taken.argsort(dim=dim, stable=True).index_select(dim, added))
        old = ours.gather(dim, places)
        tie = _tied(values.gather(dim, old), values.gather(dim, new), self._rules).all(dim, keepdim=True)
        return ours.scatter(dim, places, torch.where(tie, new, old))


class _InOrder(_Selections):
    """Of any number of equal values, takes those that come first in an order of their places."""

    def __init__(self, order: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._order = order

    def selected(self, selection: _Selection, result: torch.Tensor) -> torch.Tensor | None:
        values, dim = _rankable(selection), selection.dim
        if selection.largest is None:
            return None
        order = self._order(torch.arange(values.shape[dim], device=values.device))
        values, count = values.index_select(dim, order), selection.indices.shape[dim]
        if count == 1:  # these give the first of equals too, in far less memory
            return order[(torch.argmax if selection.largest else torch.argmin)(values, dim, keepdim=True)]
        return order[values.argsort(dim=dim, descending=selection.largest, stable=True).narrow(dim, 0, count)]


def with_ties_broken_alike(rerun: Rerun, actual: Outputs, rules: Rules) -> Iterator[Outputs]:
    """The reference's outputs, had it broken ties ever more as the submission did."""
    finder = _Finder()
    expected = rerun(finder)
    if expected is None or not finder.count:
        return
    chosen: dict[int, list[tuple[torch.Tensor, torch.Tensor]]] = {}
    for path, tensor in expected.tensors.items():
        if origin := finder.origin(tensor):
            chosen.setdefault(origin[0], []).append((origin[1].flatten(), actual.tensors[path].flatten()))
    if chosen:
        yield rerun(_Follower(rules, chosen)) or expected
        return
    # No index is returned, so the submission's choice is unknown: each element may follow any one.
    best = expected.tensors
    for other in _other_choices(rerun, expected, rules):
        if other and other.leaves == expected.leaves:
            best = {at: _nearer(actual.tensors[at], each, other.tensors[at]) for at, each in best.items()}
            yield Outputs(expected.leaves, best)


def at_random() -> OperatorWatch:
    return _InOrder(lambda places: uniform_like(places, 0).argsort())


def hides_its_choices(rerun: Rerun) -> bool:
    """Whether it returns none of its selections' indices."""
    expected = rerun(finder := _Finder())
    return expected is not None and not any(map(finder.origin, expected.tensors.values()))


def _other_choices(rerun: Rerun, expected: Outputs, rules: Rules) -> Iterator[Outputs | None]:
    """In 16 bits, three or four of a router's scores often tie."""
    yield (runner_up := rerun(first := _Swapper(rules)))
    yield rerun(_InOrder(lambda places: places))
    yield rerun(_InOrder(lambda places: places.flip(0)))
    if not (runner_up and compare(expected, runner_up, rules).mismatch):  # its indices are not used
        return
    swaps = [
        _Swapper(rules, dropped, added)
        for count in range(1, _MOST_SWAPPED + 1)
        for dropped in itertools.combinations(range(min(first.most_taken, _MOST_SWAPPED)), count)
        for added in itertools.combinations(range(_MOST_SWAPPED), count)
    ]
    yield from map(rerun, swaps[1:])  # the first is the runner-up


def _rankable(selection: _Selection) -> torch.Tensor:
    return selection.values.byte() if selection.values.dtype == torch.bool else selection.values


def _read(name: str, named: dict[str, Any], result: Any) -> _Selection | None:
    """A stable sort leaves no choice, and `max` with no dimension returns no index."""
    values, from_arg = named["self"], name.startswith("arg")
    if (
        named.get("stable")
        or not (from_arg or isinstance(result, tuple))
        or not values.ndim
        or not values.numel()
    ):
        return None
    indices, dim = (result, named.get("dim")) if from_arg else (result[1], named.get("dim", -1))
    if dim is None:
        values, dim = values.flatten(), 0
    shape = list(values.shape)
    shape[dim] = indices.numel() * shape[dim] // values.numel()
    largest = named.get("largest", named.get("descending", _LARGEST.get(name)))
    return _Selection(values, indices.reshape(shape), dim, named.get("sorted", True), largest)


def _tied(best: torch.Tensor, taken: torch.Tensor, rules: Rules) -> torch.Tensor:
    if not best.is_floating_point():
        return best == taken
    tolerance, sizes = rules.tolerance(best.dtype), best.double().abs().nan_to_num(0, 0, 0)
    atol = tolerance.absolute(float(sizes.sum() / sizes.count_nonzero().clamp_min(1)), best.dtype)
    return torch.isclose(taken.double(), best.double(), tolerance.rtol, atol, equal_nan=True)


def _nearer(got: torch.Tensor, one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    if one.is_complex() or (one.is_floating_point() and one.itemsize == 1):
        return one
    target = got.to(one.device).double()
    return torch.where((other.double() - target).abs() < (one.double() - target).abs(), other, one)
