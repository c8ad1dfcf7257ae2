"""Follows data through one call, to see whether anything that the submission's own code wrote is returned.

Its own code writes through raw pointers, so its work shows as bytes that changed between torch's operators.
Whatever is in doubt counts as its own.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from kernelsweep.evaluator.devices import DEVICES
from kernelsweep.evaluator.torch_internals import OperatorWatch
from kernelsweep.evaluator.transfer.values import split_output
from kernelsweep.problems.tensors import tensors_in

_BUDGET_S = 1.0
_STEPS = (1, 3, 7)  # one sum alone would not see elements change places


@dataclass(frozen=True)
class _Content:
    sums: list[int]
    from_inputs: bool = False
    own: bool = False


def follow_call(
    function: Callable[[], Any], inputs: Iterable[torch.Tensor], weights: Iterable[torch.Tensor]
) -> tuple[Any, bool]:
    """The result, and whether torch's operators alone made all of it from the inputs."""
    lineage = _Lineage()
    lineage.note(weights)
    lineage.note(inputs, from_inputs=True)
    with lineage:
        result = function()
    outputs = [lineage.content(tensor) for tensor in split_output(result)[1].values() if tensor.numel()]
    return result, bool(outputs) and lineage.sure and all(o.from_inputs and not o.own for o in outputs)


class _Lineage(OperatorWatch):
    def __init__(self) -> None:
        super().__init__()
        self.sure = True
        self._contents: dict[int, _Content] = {}
        self._deadline = time.monotonic() + _BUDGET_S

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, given = func.overloadpacket.__name__, tensors_in((args, kwargs))
        if func.namespace != "aten" and given and all(tensor.is_cpu for tensor in given):
            with self:  # a custom operator arrives whole, and may be nothing but torch's own inside
                return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        if func.namespace != "aten" or func.is_view or not self.sure:
            return func(*args, **kwargs)
        takes_only_a_shape = name.endswith("_like") or name.startswith("new_")
        read = [] if takes_only_a_shape else [self.content(tensor) for tensor in given]
        own, result = any(content.own for content in read), func(*args, **kwargs)
        if own and not tensors_in(result):  # its work went into Python, as by `item`
            self.sure = False
        self.note(tensors_in(result), any(content.from_inputs for content in read), own)
        return result

    def note(self, tensors: Iterable[torch.Tensor], from_inputs: bool = False, own: bool = False) -> None:
        for tensor in filter(self._can_follow, tensors):
            self._contents[tensor.untyped_storage().data_ptr()] = _Content(_sums(tensor), from_inputs, own)

    def content(self, tensor: torch.Tensor) -> _Content:
        known = self._can_follow(tensor) and self._contents.get(tensor.untyped_storage().data_ptr())
        return known if known and known.sums == _sums(tensor) else _Content([], own=True)

    def _can_follow(self, tensor: torch.Tensor) -> bool:
        self.sure &= tensor.layout == torch.strided and time.monotonic() < self._deadline
        return self.sure


def _sums(tensor: torch.Tensor) -> list[int]:
    DEVICES[tensor.device.type].synchronize()
    data = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    whole = len(data) // 4 * 4
    words = data[:whole].view(torch.int32)
    return [*(int(words[::step].sum(dtype=torch.int32)) for step in _STEPS), *data[whole:].tolist()]
