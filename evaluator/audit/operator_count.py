"""Counts a forward call's operators and what they move and compute.

Counts, unlike times, are the same on a busy device, and need no profiler.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from kernelsweep.evaluator.devices.torch_internals import OperatorWatch
from kernelsweep.evaluator.profiling import operators
from kernelsweep.problems.tensors import tensors_in

# A Python loop has shown its nature long before it ends.
MAX_CALLS = 1000
# These read no more of their source than they return.
_LOOKUPS = ("index.", "index_select.", "gather.", "embedding.")


class _Enough(BaseException):
    """Not an Exception, so that a reference's own handlers let it through."""


class OperatorCount(OperatorWatch):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.calls = self.bytes = self.flops = 0

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """Leaves the block early once MAX_CALLS have been counted."""
        with contextlib.suppress(_Enough), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "is_view", False) or func.__name__.startswith(("empty", "_unsafe_view")):
            return result
        self.calls += 1
        touched = (result, result) if func.__name__.startswith(_LOOKUPS) else (args, result)
        self.bytes += sum(tensor.nbytes for tensor in tensors_in(touched) if tensor.layout == torch.strided)
        # A higher-order operator, such as `cond`, has no schema.
        if hasattr(func, "overloadpacket") and (results := tensors_in(result)):
            self.flops += operators.flops(*operators.describe_call(func, args, kwargs or {}), results[0]) or 0
        if self.calls == MAX_CALLS:
            raise _Enough
        return result
