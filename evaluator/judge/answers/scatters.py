"""Lets any of the values win that a scatter writes to one place, as on a GPU any does."""

from collections.abc import Iterator
from typing import Any

import torch

from kernelsweep.evaluator.judge.answers.watch import (
    Chooser,
    OperatorCall,
    Rerun,
    computable,
    paths_of_numbers,
    uniform_like,
)
from kernelsweep.evaluator.judge.compare import Outputs

# The argument that holds the values.
_WRITTEN = {"scatter": "src", "index_copy": "source", "index_put": "values", "_index_put_impl": "values"}
_MOST_TURNS = 16


def scatters(call: OperatorCall) -> bool:
    given = call.arguments
    values = given.get(_WRITTEN.get(call.name, ""))
    combines = given.get("accumulate") or given.get("reduce")
    return isinstance(values, torch.Tensor) and values.numel() > 1 and not combines


class _Winners(Chooser):
    """The writers of each place stand in a line, and the one at `turn` wins."""

    def __init__(self, turn: int, wanted: torch.Tensor | None = None, shuffled: bool = False) -> None:
        """With `wanted`, a result of as many elements has its writers lined up by their distance from it."""
        super().__init__()
        self._turn, self._wanted, self._shuffled = turn, wanted, shuffled
        self.most_writers = 1
        self.sizes: set[int] = set()  # of the results in which a place has several

    def choose(self, call: OperatorCall) -> Any:
        if not scatters(call):
            return call.run()
        places, size = _places(call), call.arguments["self"].numel()
        _, line_of, lengths = places.flatten().unique(return_inverse=True, return_counts=True)
        if len(lengths) == places.numel():
            return call.run()
        self.most_writers = max(self.most_writers, int(lengths.max()))
        self.sizes.add(size)
        values = _values(call, places.shape).flatten()
        order = torch.arange(len(values), device=values.device)
        if self._shuffled:
            order = uniform_like(values, 0).argsort()
        elif self._wanted is not None and self._wanted.numel() == size:
            wanted = self._wanted.to(values.device).flatten()[places.flatten()]
            order = _distance(values, wanted).argsort()
        order = order[line_of[order].argsort(stable=True)]
        winners = order[lengths.cumsum(0) - lengths + self._turn % lengths]
        return call.run({_WRITTEN[call.name]: values[winners[line_of]].view(places.shape)})


def pin() -> Chooser:
    return _Winners(-1)


def at_random() -> Chooser:
    return _Winners(0, shuffled=True)


def leaves_no_choice(rerun: Rerun) -> bool:
    """Whether it gives an answer, and writes no place twice on the way."""
    return rerun(winners := _Winners(0)) is not None and not winners.sizes


def won_alike(rerun: Rerun, plain: Outputs, best: Outputs, actual: Outputs) -> Iterator[Outputs]:
    """`best`, ever nearer to `actual`: each element follows the run in which it came nearest."""
    first = _Winners(0)
    best = _nearer(best, rerun(first), plain, actual)
    if not first.sizes:
        return
    # Where the result is itself returned, one run finds every winner, however many writers there are.
    for path in paths_of_numbers(actual):
        if actual.tensors[path].numel() in first.sizes:
            best = _nearer(best, rerun(_Winners(0, actual.tensors[path])), plain, actual)
    yield best
    for turn in (*range(1, min(first.most_writers, _MOST_TURNS) - 1), -1):
        best = _nearer(best, rerun(_Winners(turn)), plain, actual)
    yield best


def _places(call: OperatorCall) -> torch.Tensor:
    """For each value, its place in the flattened result. Nothing as large as that result is made."""
    given, result = call.arguments, call.arguments["self"]

    def looked_up(table: torch.Tensor) -> torch.Tensor:
        if call.name == "scatter":
            return table.gather(given["dim"], given["index"])
        indices = given.get("indices") or [None] * (given["dim"] % result.ndim) + [given["index"].view(-1)]
        return torch.ops.aten.index(table, indices)

    places: Any = 0
    for dim, size in enumerate(result.shape):
        along = torch.arange(size, device=result.device).view(size, *[1] * (result.ndim - dim - 1))
        places = places * size + looked_up(along.expand(result.shape))
    return torch.as_tensor(places)


def _values(call: OperatorCall, shape: torch.Size) -> torch.Tensor:
    values = call.arguments[_WRITTEN[call.name]]
    if call.name == "scatter":
        return values[tuple(map(slice, shape))]
    return values.reshape(values.shape[-len(shape) :]).expand(shape)


def _distance(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    wide = torch.complex128 if one.is_complex() or other.is_complex() else torch.float64
    return (one.to(wide) - other.to(wide)).abs().nan_to_num(torch.inf, torch.inf)


def _nearer(best: Outputs, run: Outputs | None, plain: Outputs, actual: Outputs) -> Outputs:
    if run is None or run.leaves != plain.leaves:
        return best
    tensors = dict(best.tensors)
    for path in paths_of_numbers(best):
        sides = (best, run, plain, actual)
        held, other, own, got = (computable(side.tensors[path]).to(tensors[path].device) for side in sides)
        moved = other != own
        better = _distance(other[moved], got[moved]) < _distance(held[moved], got[moved])
        nearest = torch.where(better, other[moved], held[moved])
        tensors[path] = held.masked_scatter(moved, nearest).to(tensors[path].dtype)
    return Outputs(best.leaves, tensors)
