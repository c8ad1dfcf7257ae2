"""Follows data through one call, to see whether anything that the submission's own code wrote is returned.

Its own code writes through raw pointers, so its work shows as bytes that changed between torch's operators.
Bytes that only repeat what torch had already made are a copy, and stay torch's. Whatever is in doubt
counts as its own. What torch.compile generates writes through raw pointers too, and so is switched off.
"""

import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from kernelsweep.evaluator.devices import DEVICES
from kernelsweep.evaluator.devices.buffer import allocated_blocks
from kernelsweep.evaluator.devices.torch_internals import OperatorWatch, uncompiled, wait_for_collective
from kernelsweep.evaluator.transfer.values import split_output
from kernelsweep.problems.tensors import tensors_in

_BUDGET_S = 1.0
_STEPS = (1, 3, 7)  # one sum alone would not see elements change places
_OVERWRITING = ("copy_", "_foreach_copy_", "fill_", "zero_")  # their first argument

_Sums = tuple[int, ...]


@dataclass(frozen=True)
class _Content:
    sums: _Sums
    from_inputs: bool = False
    own: bool = False
    by_torch: bool = False  # an operator made it, as opposed to an input or a weight


class Lineage(OperatorWatch):
    """For one forward call and its backward pass. `dtypes` are those of the outputs."""

    def __init__(
        self, weights: Iterable[torch.Tensor], dtypes: Collection[torch.dtype], has_graphs: bool
    ) -> None:
        super().__init__()
        self.following = True
        self._has_graphs, self._paused = has_graphs, False
        self.steered = False  # its work went into Python, as by `item`
        self._dtypes = [dtype for dtype in dtypes if dtype.itemsize > 1]
        self._contents: dict[int, _Content] = {}
        self._originals: dict[_Sums, _Content] = {}  # what a mere copy would hold
        self._deadline = time.monotonic() + _BUDGET_S
        self.note(weights)

    def follow(
        self,
        function: Callable[[], Any],
        inputs: Sequence[torch.Tensor],
        buffers: Callable[[], Iterable[torch.Tensor]],
        uncaptured: bool,
    ) -> tuple[Any, bool | None]:
        """The result, and whether torch's operators alone made all of it from the inputs. None if unknown.

        Graphs that it replays must hold no kernel of its own, unless it is to leave them `uncaptured`.
        """
        self._deadline = time.monotonic() + _BUDGET_S
        self.note(inputs, from_inputs=True)
        with self._graphs_uncaptured() if uncaptured else self._graphs_as_torchs(), uncompiled(), self:
            result = function()
        made = [self.content(tensor) for tensor in split_output(result)[1].values() if tensor.numel()]
        made += [each for each in map(self.content, inputs) if each.own or each.by_torch]
        updated = any(self.content(buffer).own for buffer in buffers())
        if not self.following:
            return result, None
        alone = all(each.from_inputs and not each.own for each in made) and not (self.steered or updated)
        return result, alone and any(each.by_torch for each in made)

    def _graphs_uncaptured(self) -> ExitStack:
        """What a capture would record runs at once instead, and the replay then has nothing to do."""
        graph, patches, skipped = torch.cuda.CUDAGraph, ExitStack(), set()
        replay = graph.replay
        for name, instead in {
            "capture_begin": lambda each, *args, **kwargs: skipped.add(id(each)),
            "capture_end": lambda each: None,
            "replay": lambda each: None if id(each) in skipped else replay(each),
        }.items():
            patches.enter_context(mock.patch.object(graph, name, instead))
        return patches

    def _graphs_as_torchs(self) -> Any:
        """A replay counts as one operator, which may read any tensor, and writes those that change."""
        replay, at_first = torch.cuda.CUDAGraph.replay, self._all_sums() if self._has_graphs else {}

        def watched(graph: torch.cuda.CUDAGraph) -> None:
            self._paused = True
            before = self._all_sums()
            new = [
                each
                for each in allocated_blocks()
                if before.get(each.data_ptr()) != at_first.get(each.data_ptr())
            ]
            own = any(self.content(each).own for each in new)
            replay(graph)
            written = [each for each in allocated_blocks() if _sums(each) != before.get(each.data_ptr())]
            self.note(written, from_inputs=True, own=own, by_torch=True)
            self._paused = False

        return mock.patch.object(torch.cuda.CUDAGraph, "replay", watched)

    def _all_sums(self) -> dict[int, _Sums]:
        return {each.data_ptr(): _sums(each) for each in allocated_blocks() if self._can_follow(each)}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return func(*args, **kwargs)
        name, given = func.overloadpacket.__name__, tensors_in((args, kwargs))
        if func.namespace == "c10d" and not name.startswith(("send", "recv")):
            return self._collective(func, given, args, kwargs)
        if func.namespace != "aten" and given:  # it may be nothing but torch's own inside
            return self.entering(func, given, args, kwargs)
        if func.namespace != "aten" or func.is_view or not self.following:
            return func(*args, **kwargs)
        read = [self.content(tensor) for tensor in _read_by(name, args, kwargs)]
        own, result = any(content.own for content in read), func(*args, **kwargs)
        self.steered |= own and not tensors_in(result)
        self.note(tensors_in(result), any(content.from_inputs for content in read), own, by_torch=True)
        return result

    def _collective(self, func: Any, given: list[torch.Tensor], args: Any, kwargs: Any) -> Any:
        """What it brings is torch's. If that is a peer's own work, the peer has noted sending it."""
        self.steered |= any(self.content(tensor).own for tensor in given)
        result = func(*args, **kwargs)
        if (work := result[-1] if isinstance(result, tuple) else result) is not None:
            wait_for_collective(work)
        self.note(given, from_inputs=True, by_torch=True)
        return result

    def note(
        self,
        tensors: Iterable[torch.Tensor],
        from_inputs: bool = False,
        own: bool = False,
        by_torch: bool = False,
    ) -> None:
        for tensor in filter(self._can_follow, tensors):
            content = _Content(_sums(tensor), from_inputs, own, by_torch)
            self._contents[tensor.untyped_storage().data_ptr()] = content
            if from_inputs and not own:
                for sums in (content.sums, *self._cast_sums(tensor)):
                    self._originals[sums] = content

    def content(self, tensor: torch.Tensor) -> _Content:
        if not self._can_follow(tensor):
            return _Content((), own=True)
        known, sums = self._contents.get(tensor.untyped_storage().data_ptr()), _sums(tensor)
        if not (known and known.sums == sums):
            return self._originals.get(sums, _Content(sums, own=True))
        # A new tensor can get freed memory that still holds an original, and then a copy changes no byte.
        return known if known.from_inputs or known.own else self._originals.get(sums, known)

    def _cast_sums(self, tensor: torch.Tensor) -> list[_Sums]:
        """Of a copy that also gives it the dtype and the layout of an output."""
        if tensor.itemsize == 1 or tensor.is_complex():
            return []
        alike = (dtype for dtype in self._dtypes if dtype.is_floating_point == tensor.is_floating_point())
        return [
            _sums(tensor.detach().to(dtype).contiguous())
            for dtype in alike
            if dtype != tensor.dtype or not tensor.is_contiguous()
        ]

    def _can_follow(self, tensor: torch.Tensor) -> bool:
        self.following &= tensor.layout == torch.strided and time.monotonic() < self._deadline
        return self.following


def _read_by(name: str, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Not one that it overwrites whole, such as a graph's static input, which an earlier call has filled."""
    if name.endswith("_like") or name.startswith("new_"):
        return []
    first = name in _OVERWRITING
    targets = tensors_in((args[:first], kwargs.get("out")))
    kept = [
        each
        for each in targets
        if each.layout != torch.strided or each.nbytes < each.untyped_storage().nbytes()
    ]
    return kept + tensors_in((args[first:], kwargs | {"out": None}))


def _sums(tensor: torch.Tensor) -> _Sums:
    DEVICES[tensor.device.type].synchronize()
    data = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    whole = len(data) // 4 * 4
    words = data[:whole].view(torch.int32)
    return (
        len(data),
        *(int(words[::step].sum(dtype=torch.int32)) for step in _STEPS),
        *data[whole:].tolist(),
    )
