"""Runs a GPU MODE reference that has a forward and a backward function, and no checker."""

import functools
import inspect
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch


class Call(torch.nn.Module):
    def __init__(self, first: Callable[..., Any], second: Callable[..., Any], shared: int) -> None:
        super().__init__()
        self.first, self.second, self.shared = first, second, shared

    def forward(self, *inputs: Any) -> dict[str, Any]:
        return {"forward": self.first(*inputs[: self.shared]), "backward": self.second(*inputs)}


class Adapter:
    def __init__(self, reference: ModuleType, spec: Mapping[str, Any], sizes: Any, details: Any) -> None:
        self._reference, self._entries, self._sizes = reference, spec["entries"], sizes
        self._shared = len(inspect.signature(reference.reference_forward).parameters)
        self.Model = functools.partial(
            Call, reference.reference_forward, reference.reference_backward, self._shared
        )

    def get_inputs(self) -> list[Any]:
        seed = int(torch.randint(1 << 31, (), device="cpu"))
        return list(self._reference.generate_inputs(**self._sizes, seed=seed))

    def submitted_class(self, module: ModuleType) -> Callable[[], Call]:
        first, second = (getattr(module, name) for name in self._entries)
        return functools.partial(Call, first, second, self._shared)
