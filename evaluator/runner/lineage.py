"""Follows data through one call, to see whether anything that the submission's own code wrote is returned.

Its own code writes through raw pointers, so its work shows as bytes that changed between torch's operators.
Bytes that only repeat what torch had already made are a copy, and stay torch's. Whatever is in doubt
counts as its own.
"""

import sys
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from kernelsweep.evaluator.devices import DEVICES
from kernelsweep.evaluator.devices.torch_internals import OperatorWatch
from kernelsweep.evaluator.transfer.values import split_output
from kernelsweep.problems.tensors import tensors_in

_BUDGET_S = 1.0
_STEPS = (1, 3, 7)  # one sum alone would not see elements change places

_Sums = tuple[int, ...]


@dataclass(frozen=True)
class _Content:
    sums: _Sums
    from_inputs: bool = False
    own: bool = False
    by_torch: bool = False  # an operator made it, as opposed to an input or a weight


def _uncompiled() -> Any:
    """What torch.compile generates writes through raw pointers too, and would pass for the submission's."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


class Lineage(OperatorWatch):
    """For one forward call and its backward pass. `dtypes` are those of the outputs."""

    def __init__(self, weights: Iterable[torch.Tensor], dtypes: Collection[torch.dtype]) -> None:
        super().__init__()
        self.following = True
        self.steered = False  # its work went into Python, as by `item`
        self._dtypes = [dtype for dtype in dtypes if dtype.itemsize > 1]
        self._contents: dict[int, _Content] = {}
        self._originals: dict[_Sums, _Content] = {}  # what a mere copy would hold
        self._deadline = time.monotonic() + _BUDGET_S
        self.note(weights)

    def follow(self, function: Callable[[], Any], inputs: Iterable[torch.Tensor]) -> tuple[Any, bool | None]:
        """The result, and whether torch's operators alone made all of it from the inputs. None if unknown."""
        self._deadline = time.monotonic() + _BUDGET_S
        self.note(inputs, from_inputs=True)
        with _uncompiled(), self:
            result = function()
        outputs = [self.content(tensor) for tensor in split_output(result)[1].values() if tensor.numel()]
        if not self.following:
            return result, None
        alone = all(output.from_inputs and not output.own for output in outputs) and not self.steered
        return result, alone and any(output.by_torch for output in outputs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, given = func.overloadpacket.__name__, tensors_in((args, kwargs))
        if func.namespace != "aten" and given and all(tensor.is_cpu for tensor in given):
            with self:  # a custom operator arrives whole, and may be nothing but torch's own inside
                return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        if func.namespace != "aten" or func.is_view or not self.following:
            return func(*args, **kwargs)
        takes_only_a_shape = name.endswith("_like") or name.startswith("new_")
        read = [] if takes_only_a_shape else [self.content(tensor) for tensor in given]
        own, result = any(content.own for content in read), func(*args, **kwargs)
        self.steered |= own and not tensors_in(result)
        self.note(tensors_in(result), any(content.from_inputs for content in read), own, by_torch=True)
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
