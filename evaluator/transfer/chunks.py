"""Walks large tensors a piece at a time, so that looking at one costs little memory."""

import math
from collections.abc import Iterator

import torch

from kernelsweep.evaluator.devices import DEVICES
from kernelsweep.evaluator.transfer.values import storable

Index = tuple[slice, ...]
_FP4 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]  # by their four bits
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def pieces(tensor: torch.Tensor) -> Iterator[Index]:
    most = DEVICES[tensor.device.type].piece_elements
    return _pieces(tuple(tensor.shape), most) if tensor.numel() else iter(())


def _pieces(shape: tuple[int, ...], most: int) -> Iterator[Index]:
    if math.prod(shape) <= most:
        yield tuple(slice(0, size) for size in shape)
        return
    rows = max(most // math.prod(shape[1:]), 1)
    for start in range(0, shape[0], rows):
        for rest in _pieces(shape[1:], most):
            yield (slice(start, start + rows), *rest)


def real(tensor: torch.Tensor) -> torch.Tensor:
    """As plain numbers. Complex ones and packed fp4 gain a last dimension of two."""
    if tensor.dtype == torch.float4_e2m1fn_x2:
        packed, table = storable(tensor), torch.tensor(_FP4, dtype=torch.float16, device=tensor.device)
        return table[torch.stack((packed & 15, packed >> 4), dim=-1).int()]
    return as_real(tensor)


def representable(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Every finite value of a floating dtype of one byte, in order."""
    values = real(torch.arange(256, dtype=torch.uint8).view(dtype)).float()
    return values[values.isfinite()].unique().to(device)


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """A complex number as two real ones. Others stay as they are stored."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor.resolve_neg()


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    values = as_real(tensor)
    return values.view(_INTEGER_OF_SIZE[values.itemsize])


def same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    one, other = _bits(one), _bits(other).to(one.device)
    if one.shape == other.shape and _packs(one) and _packs(other):  # fewer, wider elements compare faster
        one, other = (side.view(-1).view(torch.int64) for side in (one, other))
    return all(torch.equal(one[index], other[index]) for index in pieces(one))


def _packs(bits: torch.Tensor) -> bool:
    offsets = (bits.nbytes, bits.data_ptr(), bits.storage_offset() * bits.itemsize)
    return bits.numel() > 1 and bits.is_contiguous() and not any(offset % 8 for offset in offsets)


def checksum(tensor: torch.Tensor) -> int:
    bits = _bits(tensor)
    return int(
        sum(bits[index].sum(dtype=bits.dtype if bits.itemsize > 2 else None) for index in pieces(bits))
    )


def all_finite(tensor: torch.Tensor) -> bool:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return True
    values = real(tensor)
    return all(torch.stack(values[index].float().aminmax()).isfinite().all() for index in pieces(values))


def count_not_finite(tensor: torch.Tensor) -> tuple[int, int]:
    """Its negative infinities, which a mask may have made, and its NaNs and positive ones."""
    if all_finite(tensor):
        return 0, 0
    values = real(tensor)
    masked = sum(int(values[index].float().isneginf().sum()) for index in pieces(values))
    finite = sum(int(values[index].float().isfinite().sum()) for index in pieces(values))
    return masked, values.numel() - finite - masked


def finite_alike(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether the two are finite in the same places."""
    one, other = real(one), real(other).to(one.device)
    return all(torch.equal(one[i].float().isfinite(), other[i].float().isfinite()) for i in pieces(one))


def largest(tensor: torch.Tensor) -> float:
    """The magnitude of its largest finite element. Integers count as 0, since they measure no size."""
    values = real(tensor)
    sizes = (values[index].float().nan_to_num(0, 0, 0).abs_().max() for index in pieces(values))
    return max(map(float, sizes), default=0.0) if values.is_floating_point() else 0.0
