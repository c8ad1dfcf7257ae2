"""Counts a forward call's operators and what they move and compute.

Counts, unlike times, are the same on a busy device, and need no profiler.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from kernelsweep.evaluator.operator_watch import OperatorWatch

# A Python loop has shown its nature long before it ends.
MAX_CALLS = 1000
# These read no more of their source than they return.
_LOOKUPS = ("index.", "index_select.", "gather.", "embedding.")


class _Enough(BaseException):
    """Not an Exception, so that a reference's own handlers let it through."""


class Workload(OperatorWatch):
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
        tensors = [leaf for leaf in tree_leaves(touched) if isinstance(leaf, Tensor)]
        self.bytes += sum(tensor.numel() * tensor.itemsize for tensor in tensors)
        if count_flops := flop_registry.get(getattr(func, "overloadpacket", None)):
            with contextlib.suppress(AssertionError):  # a formula that does not cover these shapes
                self.flops += count_flops(*args, **(kwargs or {}), out_val=result)
        if self.calls == MAX_CALLS:
            raise _Enough
        return result
