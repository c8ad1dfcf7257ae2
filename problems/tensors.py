"""Finds and replaces the tensors inside nested arguments. The only user of torch's private `_pytree`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree


def leaves_of(values: Any) -> list[Any]:
    return _pytree.tree_leaves(values)


def tensors_in(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(values) if isinstance(leaf, torch.Tensor)]


def map_leaves(change: Callable[[Any], Any], values: Any, kind: type = torch.Tensor) -> Any:
    return _pytree.tree_map_only(kind, change, values)
