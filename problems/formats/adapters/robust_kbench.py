"""Runs a robust-kbench task at one of its settings."""

import functools
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch


class Adapter:
    def __init__(
        self, reference: ModuleType, spec: Mapping[str, Any], sizes: Any, details: Mapping[str, Any]
    ) -> None:
        self._reference, self._spec = reference, spec
        self.Model = functools.partial(reference.Model, **details["init"])
        self.get_inputs = functools.partial(reference.get_inputs, **details["inputs"])
        if spec["direction"] == "forward":
            self.source_rule = functools.partial(_close_once_broadcast, spec["tolerance"])

    def get_init_inputs(self) -> list[Any]:
        return []

    def submitted_class(self, module: ModuleType) -> Callable[[], torch.nn.Module]:
        """The task's own model, calling the submission's function."""
        function = getattr(module, self._spec["direction"])
        if self._spec["direction"] == "backward":
            self._reference.AutogradFunction.backward_fn = function
            function = self._reference.AutogradFunction.apply

        def construct() -> torch.nn.Module:
            model = self.Model()
            model.forward = functools.partial(model.forward, fn=function)
            return model

        return construct


def _close_once_broadcast(
    tolerance: float,
    inputs: list[Any],
    expected: Mapping[str, torch.Tensor],
    actual: Mapping[str, torch.Tensor],
) -> str | None:
    """The harness compares the shapes of gradients, but not those of a forward pass's outputs."""
    for path, wanted in expected.items():
        if not torch.allclose(wanted, actual[path], tolerance, tolerance):
            return f"{path} is out of tolerance."
    return None
