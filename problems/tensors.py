"""Finds and replaces the tensors inside nested arguments. The only user of torch's private `_pytree`."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree


def leaves_of(values: Any) -> list[Any]:
    return list(values) if _is_flat(values) else _pytree.tree_leaves(values)


def tensors_in(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(values) if isinstance(leaf, torch.Tensor)]


def shapes_in(values: Any) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors_in(values)]


def map_leaves(change: Callable[[Any], Any], values: Any, kind: type = torch.Tensor) -> Any:
    if _is_flat(values):
        return [change(each) if isinstance(each, kind) else each for each in values]
    return _pytree.tree_map_only(kind, change, values)


def _is_flat(values: Any) -> bool:
    """As most inputs are. A verdict walks them a thousand times, and `_pytree` is ten times as slow."""
    return type(values) is list and all(type(each) in (torch.Tensor, _Place, int, float) for each in values)


@dataclass(frozen=True)
class _Place:
    """Where a tensor lies. With no shape, it is the whole block."""

    block: int
    shape: tuple[int, ...] | None = None
    strides: tuple[int, ...] = ()
    offset: int = 0

    def tensor_in(self, blocks: Sequence[torch.Tensor]) -> torch.Tensor:
        block = blocks[self.block]
        if self.shape is None:
            return block
        return block.as_strided(self.shape, self.strides, int(block.storage_offset()) + self.offset)


@dataclass(frozen=True)
class Layout:
    """Nested values without their memory: which block each tensor lies in, and where."""

    skeleton: Any
    owners: tuple[int, ...]  # the block of each tensor

    def filled(self, blocks: Sequence[torch.Tensor]) -> Any:
        """A tensor that was given twice is one object again."""
        return map_leaves(functools.cache(lambda place: place.tensor_in(blocks)), self.skeleton, _Place)


def split_blocks(values: Any) -> tuple[Layout, list[torch.Tensor]]:
    """Blocks are dense and share no memory, so copying, casting or changing them keeps the layout.

    A dense tensor that is alone in its memory is its own block. Slices, expanded views and tensors that
    share memory lie in a flat one, which runs from the start of their storage to the last element used.
    """
    tensors = tensors_in(values)
    groups: dict[object, list[torch.Tensor]] = {}
    for tensor in {id(each): each for each in tensors}.values():
        groups.setdefault(_memory_of(tensor), []).append(tensor)
    blocks, places = [], {}
    for number, (first, *others) in enumerate(groups.values()):
        if not others and (_memory_of(first) == id(first) or _is_whole(first)):
            blocks.append(first)
            places[id(first)] = _Place(number)
            continue
        blocks.append(first.as_strided([max(map(_end, (first, *others)))], [1], 0))
        for each in (first, *others):
            places[id(each)] = _Place(number, tuple(each.shape), each.stride(), int(each.storage_offset()))
    owners = tuple(places[id(each)].block for each in tensors)
    return Layout(map_leaves(lambda tensor: places[id(tensor)], values), owners), blocks


def map_blocks(change: Callable[[torch.Tensor], torch.Tensor], values: Any) -> Any:
    """Like `map_leaves`, but slices stay slices, and tensors that share memory go on sharing it."""
    layout, blocks = split_blocks(values)
    return layout.filled(list(map(change, blocks)))


def _memory_of(tensor: torch.Tensor) -> object:
    if tensor.layout != torch.strided or not tensor.numel() or tensor.is_conj() or tensor.is_neg():
        return id(tensor)
    return tensor.untyped_storage(), tensor.dtype


def _is_whole(tensor: torch.Tensor) -> bool:
    dense = tensor.is_contiguous() or tensor.stride() == torch.empty_like(tensor, device="meta").stride()
    return dense and not tensor.storage_offset()


def _end(tensor: torch.Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()) + last + 1
