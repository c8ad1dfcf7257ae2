"""Copies of a model that take a batch's calls in turn, so that no call finds its weights in the cache."""

import copy
import functools
from types import MethodType
from typing import Any

import torch


def replica(model: torch.nn.Module) -> torch.nn.Module:
    """Unlike `deepcopy`, it shares whatever holds no tensor in plain sight, such as an extension."""
    copies: dict[int, Any] = {}
    storages: dict[int, torch.UntypedStorage] = {}

    def copied(value: Any) -> Any:
        if id(value) in copies:
            return copies[id(value)]
        if isinstance(value, torch.nn.Module):
            copies[id(value)] = module = object.__new__(type(value))
            vars(module).update({name: copied(each) for name, each in vars(value).items()})
        elif isinstance(value, dict):
            copies[id(value)] = table = copy.copy(value)
            table.update({key: copied(each) for key, each in value.items()})
        elif type(value) is list:
            copies[id(value)] = []
            copies[id(value)].extend(map(copied, value))
        elif type(value) is tuple:
            copies[id(value)] = tuple(map(copied, value))
        elif type(value) is MethodType:
            copies[id(value)] = MethodType(value.__func__, copied(value.__self__))
        elif type(value) is functools.partial:
            copies[id(value)] = functools.partial(
                copied(value.func), *copied(value.args), **copied(value.keywords)
            )
        elif type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided:
            copies[id(value)] = tensor(value)
        return copies.get(id(value), value)

    def tensor(original: torch.Tensor) -> torch.Tensor:
        """Views of one storage stay views of one storage."""
        storage = original.untyped_storage()
        if storage.data_ptr() not in storages:
            storages[storage.data_ptr()] = storage.clone()
        made = original.new_empty(0).set_(
            storages[storage.data_ptr()], original.storage_offset(), original.shape, original.stride()
        )
        return (
            torch.nn.Parameter(made, original.requires_grad)
            if isinstance(original, torch.nn.Parameter)
            else made
        )

    return copied(model)
