"""Gives other values to weights that start as one constant, such as a norm's ones, or as an identity.

The new values depend only on the constant and the number of elements, so that both sides get the same ones
whatever they call the weight. A submission's are changed while its constructor runs, as soon as each is made,
so that a transposed or packed copy holds the new values too.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, TypeGuard

import torch
from torch.nn.modules import module as hooks

from kernelsweep.evaluator.devices.torch_internals import OperatorWatch, is_persistent, writes_in_place
from kernelsweep.evaluator.transfer.conditions import takes_precision, weights_of
from kernelsweep.evaluator.transfer.values import copy_of

_NEXT_TO_ZERO = 0.02
_GLANCE = 4  # elements, which tell a random weight at once


class Constant(NamedTuple):
    value: float  # the same before and after a cast to any precision
    elements: int
    zeros: int = 0  # of an identity, whose other elements hold the value

    @classmethod
    def of(cls, weight: torch.Tensor) -> "Constant | None":
        """An identity is as `eye_` and `dirac_` make it: each row is zeros but for one element at most."""
        if not _has_values(weight) or not (takes_precision(weight) and weight.numel()):
            return None
        flat = weight.detach().flatten()
        if len({*flat[:_GLANCE].tolist()} - {0}) > 1:
            return None
        value, held = float(flat[flat.abs().argmax()]), int(flat.count_nonzero())
        zeros = len(flat) - held if held else 0
        if not math.isfinite(value) or int((flat == value).sum()) != len(flat) - zeros:
            return None
        if zeros and (weight.ndim < 2 or weight.flatten(1).count_nonzero(1).max() > 1):
            return None
        return cls(float(torch.tensor(value, device="cpu").bfloat16()), len(flat), zeros)


def _has_values(weight: object) -> TypeGuard[torch.Tensor]:
    if not isinstance(weight, torch.Tensor) or torch.nn.parameter.is_lazy(weight):
        return False
    return not weight.is_meta and weight.layout == torch.strided


def moved(value: float, away: torch.Tensor) -> torch.Tensor:
    """A constant, moved by shares of up to a half, so that a scale or a variance keeps its sign.

    One that is next to zero, such as a layer scale of 1e-6, would still hide what it multiplies, so it grows.
    """
    if 0 < abs(value) < _NEXT_TO_ZERO:
        return away.abs() * math.copysign(1, value)
    return value + (abs(value) or 1) * away


def alter(weight: torch.Tensor, constant: Constant, twin: int = 0, signed: bool = True) -> None:
    """Weights that start alike get the same values, unless each is another `twin`. Zeros get both signs,
    if they may be `signed`."""
    value, count, zeros = constant
    generator = torch.Generator().manual_seed(count + int(value != 0) + 2 * twin)
    noise = torch.rand(count, generator=generator, device="cpu").view(weight.shape) - 0.5
    away = noise.sign() * 0.1 + noise * 0.8  # a single number must not stay where it was
    from_zero = away if signed else away.abs()
    new = moved(value, away) if value else from_zero
    weight.detach().copy_(new.where(weight.cpu() != 0, from_zero) if zeros else new)


def starting_values(buffer: torch.Tensor) -> torch.Tensor:
    """For a buffer that calls update. Zeros would hide whether an update reads the old value."""
    values = copy_of(buffer)
    if (constant := Constant.of(values)) and not constant.zeros:
        alter(values, constant)
    return values


def constant_weights(model: torch.nn.Module, fixed: Collection[str]) -> dict[str, Constant]:
    """Among a reference's `fixed` weights: its parameters, and the buffers that a checkpoint would fill.

    A buffer of one element, or that is not all ones or all zeros, is a setting of the constructor's.
    """
    parameters, found = dict(model.named_parameters()), {}
    for name, weight in weights_of(model).items():
        if name in fixed and (constant := Constant.of(weight)):
            is_placeholder = constant.value in (0, 1) and constant.elements > 1 and not constant.zeros
            if name in parameters or (is_placeholder and is_persistent(model, name)):
                found[name] = constant
    return found


def _last_word(name: str) -> str:
    return name.rpartition(".")[2].rpartition("_")[2]


class Altering(OperatorWatch):
    """A weight becomes constant either before it is registered, or by being written afterwards."""

    def __init__(
        self, constants: Collection[Constant], buffers: Collection[str], signed: bool, apart: bool
    ) -> None:
        """Only buffers are altered that are named like one of the reference's `buffers`.

        With `apart`, the weight that is made first is twin 0, the next twin 1, and so on.
        """
        super().__init__()
        self._constants, self._signed, self._apart = constants, signed, apart
        self._words = {_last_word(name) for name in buffers}
        self._weights: dict[int, list[torch.Tensor]] = {}  # by the address of their storage
        self._twins: dict[int, int] = {}  # by a weight's id

    def construct(self, make: Callable[[], torch.nn.Module]) -> tuple[torch.nn.Module, list[str]]:
        """Also names the altered weights in order. One that the model has not kept has an empty name."""
        with self._registrations(), self:
            model = make()
        for parameter in model.parameters():
            self._consider(parameter)
        names = {id(weight): name for name, weight in (*model.named_parameters(), *model.named_buffers())}
        return model, [names.get(key, "") for key in self._twins]

    def _consider(self, weight: torch.Tensor) -> None:
        if (constant := Constant.of(weight)) and constant in self._constants:
            twin = self._twins.setdefault(id(weight), len(self._twins))
            alter(weight, constant, twin * self._apart, self._signed)

    @contextlib.contextmanager
    def _registrations(self) -> Iterator[None]:
        def on_parameter(_module: object, _name: str, weight: torch.Tensor | None) -> None:
            if _has_values(weight):
                self._weights.setdefault(weight.untyped_storage().data_ptr(), []).append(weight)
                self._consider(weight)

        def on_buffer(module: object, name: str, weight: torch.Tensor | None) -> None:
            if any(word in name for word in self._words):
                on_parameter(module, name, weight)

        with (
            hooks.register_module_parameter_registration_hook(on_parameter),
            hooks.register_module_buffer_registration_hook(on_buffer),
        ):
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if writes_in_place(func) and _has_values(result):
            for weight in self._weights.get(result.untyped_storage().data_ptr(), ()):
                self._consider(weight)
        return result
