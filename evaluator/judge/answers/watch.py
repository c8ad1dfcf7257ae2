"""Stands between the reference and torch's operators, so that it can be made to choose otherwise."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelsweep.evaluator.devices.torch_internals import OperatorWatch
from kernelsweep.evaluator.judge.compare import Outputs
from kernelsweep.evaluator.profiling.operators import describe_call

# Calls the reference under any number of watches. None if it fails there.
Rerun = Callable[..., Outputs | None]
COPIES = ("clone", "_to_copy")  # the operators that give a tensor's values in new memory


class OperatorCall:
    def __init__(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.operator, self._positional, self._keywords = operator, len(args), kwargs
        self.name, self.arguments = describe_call(operator, args, kwargs)
        self.in_place = operator.overloadpacket.__name__.endswith("_")

    def run(self, changed: dict[str, Any] | None = None) -> Any:
        given = self.arguments | (changed or {})
        keywords = {name: given[name] for name in self._keywords}
        return self.operator(*list(given.values())[: self._positional], **keywords)


class Chooser(OperatorWatch):
    supports_higher_order_operators = True

    def choose(self, call: OperatorCall) -> Any:
        raise NotImplementedError

    def replay(self) -> None:
        """From now on, a watch that has recorded one call's choices makes the same ones."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not hasattr(func, "overloadpacket"):  # a higher-order operator has no schema
            return func(*args, **(kwargs or {}))
        return self.choose(OperatorCall(func, args, kwargs or {}))


def paths_of_numbers(outputs: Outputs) -> Iterator[str]:
    """Packed fp4 is left out, since torch cannot compute with it."""
    return (
        path
        for path, tensor in outputs.tensors.items()
        if tensor.numel() and tensor.dtype != torch.float4_e2m1fn_x2
    )


def computable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def uniform_like(tensor: torch.Tensor, seed: int) -> torch.Tensor:
    """From a generator of its own, so that the reference's random numbers stay as they are."""
    generator = torch.Generator(tensor.device).manual_seed(seed)
    return torch.rand(tensor.shape, generator=generator, device=tensor.device)
