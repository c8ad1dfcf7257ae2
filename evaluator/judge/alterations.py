"""The ways in which a problem's inputs are altered, so that a shortcut has nowhere to hide.

Each changes a block of memory, and so every input that lies in it. It draws from torch's global generator.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from kernelsweep.evaluator.transfer.chunks import Index, as_real, pieces
from kernelsweep.evaluator.transfer.conditions import takes_precision
from kernelsweep.evaluator.transfer.constant_weights import moved
from kernelsweep.problems.tensors import leaves_of, map_leaves, split_blocks

# Which errors count. All but the first spare an output that rounding alone moves; see soundness.py.
Counted = Literal["all", "beyond rounding", "widespread", "over 1%", "gross"]

# The tensors of a call that may be changed, and what makes the call's inputs of them again.
_Parts = tuple[list[torch.Tensor], Callable[[Sequence[torch.Tensor]], list[Any]]]

PEAKS = (100, 1_000, 10_000)
MOST_ROUNDS = 8  # of outliers. Any quarter of a tensor holds a whole eighth
FLIPS = (0, 0x5555_5555_5555_5555)  # under one of these, any two neighbouring bits of an index are alike
_MASK_SIZE, _MOST_FACTOR = 1e4, 2.0**20
# Below -1,000, which often stands in for infinity. Much further, and sums of products, which all have one
# sign, would outgrow those at the highest peak.
_FAR = 1_200
_START = 16  # of an axis is one part in so many
_AMONG_EXTREMES = 20  # times a half is beyond the largest of many normal draws
_ZEROS_BY_CHANCE = 0.01  # any more are a triangle, or padding
# The largest of any number of such factors is over 2% above the next, nine times in ten.
_TAIL_POWER, _RAREST = -0.25, 1e-8
_PER_BIT, _TABLE_BITS = 1.2, 11
_LEAST_MEMORY = 10_000  # steps, for gates that are not as long as what they multiply
_LEAST_POSITIONS, _LEAST_CROWD = 8, 256  # elements in a row
_VOTES = 3  # of an index's bits that name its quarter, and of its last two. The others have one


def is_continuous(block: torch.Tensor) -> bool:
    """Floating tensors of whole numbers are masks, labels or counts."""
    return takes_precision(block) and any(block[i].frac().nan_to_num().any() for i in pieces(block))


def is_constant(block: torch.Tensor) -> bool:
    if not block.numel() or block.is_complex() or (block.is_floating_point() and block.itemsize == 1):
        return False
    first = (corner := block[(0,) * block.ndim]).item()
    # Many infinities are where a running maximum starts. A huge number is what a mask fills in.
    starts = block.numel() > 1 and math.isinf(first)
    is_mask = block.is_floating_point() and not (starts or abs(first) < _MASK_SIZE)
    if is_mask or block[(-1,) * block.ndim].item() != first:
        return False
    return all(bool((block[index] == corner).all()) for index in pieces(block))


def _constants(blocks: Sequence[torch.Tensor]) -> list[int]:
    """Counts may depend on other whole numbers, or add up to a size. Zeros and masks depend on nothing."""
    whole = [each for each in blocks if not each.is_floating_point() and each.dtype != torch.bool]
    sizes = {size for block in blocks for size in block.shape}

    def is_free(block: torch.Tensor) -> bool:
        if block.is_floating_point():
            return True
        value = int(block[(0,) * block.ndim])
        if block.dtype == torch.bool or block.numel() == 1:
            return block.numel() > 1 or (value == 0 and block.dtype != torch.bool)
        is_lone_count = value > 1 and len(whole) == 1 and value * block.numel() not in sizes
        return value == 0 or (value == 1 and block.ndim > 1) or is_lone_count

    return [at for at, block in enumerate(blocks) if is_constant(block) and is_free(block)]


def _is_precise(block: torch.Tensor) -> bool:
    """Integers with just one negative value may be indices or labels, and it their marker."""
    if block.is_floating_point() or not block.dtype.is_signed or not block.numel():
        return is_continuous(block)
    least = block.min()
    return any(((block[index] < 0) & (block[index] > least)).any() for index in pieces(block))


def _is_16_bit(block: torch.Tensor) -> bool:
    return block.itemsize == 2 and is_continuous(block)


def _is_fp8(block: torch.Tensor) -> bool:
    """One with no negative value may hold scales."""
    return block.dtype in (torch.float8_e4m3fn, torch.float8_e5m2) and _has_sign(-1, block)


def _may_be_gates(block: torch.Tensor) -> bool:
    return is_continuous(block) and bool(block.min() >= 0) and bool(block.max() <= 1)


def _counts_up(block: torch.Tensor) -> bool:
    if block.dtype not in (torch.int32, torch.int64) or not block.ndim or block.shape[-1] < _LEAST_POSITIONS:
        return False
    return bool(block.numel()) and all((block[index].diff() == 1).all() for index in pieces(block))


def _can_be_reordered(block: torch.Tensor) -> bool:
    """Zeros and masks keep their places."""
    if not (block.ndim and block.shape[-1] >= _LEAST_CROWD and is_continuous(block)):
        return False
    return not _has_zeros(block) and bool(block.min() > -_MASK_SIZE) and bool(block.max() < _MASK_SIZE)


def _has_zeros(block: torch.Tensor) -> bool:
    return sum(int((block[index] == 0).sum()) for index in pieces(block)) > _ZEROS_BY_CHANCE * block.numel()


def _has_sign(sign: int, block: torch.Tensor) -> bool:
    return any((block[index].float() * sign > 0).any() for index in pieces(block))


def _each(suits: Callable[[torch.Tensor], bool]) -> Callable[[Sequence[torch.Tensor]], list[int]]:
    return lambda blocks: [at for at, block in enumerate(blocks) if suits(block)]


_continuous = _each(is_continuous)


def _several(blocks: Sequence[torch.Tensor]) -> list[int]:
    return found if len(found := _continuous(blocks)) > 1 else []


def _is_zero(block: torch.Tensor) -> bool:
    return block.is_floating_point() and is_constant(block) and not block[(0,) * block.ndim]


def _blocks(inputs: list[Any]) -> _Parts:
    layout, blocks = split_blocks(inputs)
    return blocks, layout.filled


def _floats(inputs: list[Any]) -> _Parts:
    def filled(new: Sequence[torch.Tensor]) -> list[Any]:
        numbers = map(float, new)
        return list(map_leaves(lambda _: next(numbers), inputs, float))

    floats = [leaf for leaf in leaves_of(inputs) if isinstance(leaf, float)]
    return [torch.tensor(each, dtype=torch.float64, device="cpu") for each in floats], filled


@dataclass(frozen=True)
class Alteration:
    change: Callable[[torch.Tensor], torch.Tensor]
    counted: Counted
    candidates: Callable[[Sequence[torch.Tensor]], list[int]] = _continuous
    parts: Callable[[list[Any]], _Parts] = _blocks
    first: Callable[[torch.Tensor], torch.Tensor] | None = None  # in place of `change`, for one block
    within: str | None = None  # an earlier one, which the reference must take on a block for this to be tried

    def of(self, block: torch.Tensor, is_first: bool) -> torch.Tensor:
        changed = (self.first if self.first and is_first else self.change)(as_real(block))
        return torch.view_as_complex(changed) if block.is_complex() else changed


def _times(block: torch.Tensor, factors: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    changed = block.clone()
    for index in pieces(changed):
        changed[index].mul_(factors(changed[index]))
    return changed


def _signs(like: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(like).bernoulli_().mul_(2).sub_(1)


def nudged(block: torch.Tensor) -> torch.Tensor:
    """Each element moves by a step or two of its type."""
    return _times(block, lambda part: _signs(part).mul_(torch.finfo(block.dtype).eps).add_(1))


def peak_of(block: torch.Tensor) -> float:
    """Huge values are masks, and do not count."""
    if (peak := float(torch.linalg.vector_norm(block, math.inf))) < _MASK_SIZE:
        return peak
    sizes = (block[index].abs() for index in pieces(block))
    return max(float(size.masked_fill_(~(size < _MASK_SIZE), 0).max()) for size in sizes)


def _scaled_up(peak: float, block: torch.Tensor) -> torch.Tensor:
    return block * min(max(peak / (peak_of(block) or math.inf), 1), _MOST_FACTOR)


def _far_below_zero(block: torch.Tensor) -> torch.Tensor:
    far = _scaled_up(_FAR, block).abs_().add_(_FAR).neg_()
    return far.masked_fill_(block == 0, 0) if _has_zeros(block) else far


def _switching_sign(block: torch.Tensor) -> torch.Tensor:
    """A gate, even behind a layer, then lets a sequence's start into the state, and holds it to the end."""
    changed = _far_below_zero(block).neg_()
    for axis, size in enumerate(block.shape):
        changed.narrow(axis, 0, size // _START).neg_()
    return changed


def _just_under_one(block: torch.Tensor) -> torch.Tensor:
    """The product of a whole row then stays above a third."""
    return block.sign().sub_(block, alpha=1 / max((*block.shape, _LEAST_MEMORY)))


def _left_padded(block: torch.Tensor) -> torch.Tensor:
    """Rows stay sorted and in their range, and each is padded by another amount than the next."""
    rows = torch.arange(block[..., :1].numel(), dtype=block.dtype, device=block.device)
    padding = 1 + (rows + int(torch.randint(1 << 16, ()))) % (block.shape[-1] // 2)
    return torch.maximum(block - padding.view(*block.shape[:-1], 1), block[..., :1])


def _crowded(strided: bool, block: torch.Tensor) -> torch.Tensor:
    """Each row's own values, with the extremes side by side, or at places whose last bits are alike."""
    changed = torch.empty_like(block)
    for index in pieces(block):
        places = _last_bits_first(block[index].shape[-1], block.device) if strided else slice(None)
        changed[index][..., places] = block[index].sort().values
    return changed


def _last_bits_first(length: int, device: torch.device) -> torch.Tensor:
    """A row's places, in the order of their indices' bits read backwards."""
    at = torch.arange(length, device=device)
    return torch.as_tensor(sum((at >> bit & 1) << (31 - bit) for bit in range(length.bit_length()))).argsort()


def _with_sign(sign: int, block: torch.Tensor) -> torch.Tensor:
    if not block.is_floating_point():
        return block.clamp_min(-torch.iinfo(block.dtype).max).abs_().mul_(sign)
    return (block if takes_precision(block) else block.half()).abs().mul_(sign).to(block.dtype)


def _one_sided(sign: int, suits: Callable[[torch.Tensor], bool], counted: Counted) -> Alteration:
    candidates = _each(lambda block: suits(block) and _has_sign(-sign, block))
    return Alteration(functools.partial(_with_sign, sign), counted, candidates)


def _other_values(block: torch.Tensor) -> torch.Tensor:
    """A number keeps its sign and a count shrinks. A mask keeps its first column, so no row is empty."""
    if block.is_floating_point():
        away = _signs(block) * torch.empty_like(block).uniform_(0.1, 0.5)
        start = float(block[(0,) * block.ndim])
        return moved(start, away) if math.isfinite(start) else away * _AMONG_EXTREMES
    if (value := int(block[(0,) * block.ndim])) > 1:
        return torch.empty_like(block).random_(value // 2, value)
    if block.numel() == 1:
        return block + 1
    flipped = torch.rand(block.shape, device=block.device) < 0.25
    flipped[..., 0] = False
    return block.clone().bitwise_xor_(flipped)


def _other_float(number: torch.Tensor) -> torch.Tensor:
    """It shrinks, so that a probability or a decay stays one."""
    away = torch.empty_like(number).uniform_(0.1, 0.5)
    return number * (1 - away) if number else away


def _uneven(block: torch.Tensor) -> torch.Tensor:
    """Rows of any length then have a clear maximum, and no regular part of a block stands for the whole."""
    changed = _times(block, _heavy_tail)
    for index in pieces(changed):
        for axis, (part, size) in enumerate(zip(index, block.shape, strict=True)):
            changed[index].movedim(axis, -1).mul_(_by_bits(range(size)[part], size, block.device))
    return changed


def _heavy_tail(like: torch.Tensor) -> torch.Tensor:
    return torch.rand(like.shape, device=like.device).clamp_min_(_RAREST).pow_(_TAIL_POWER)


def _by_bits(places: range, size: int, device: torch.device) -> torch.Tensor:
    """A factor for each index, which grows with each bit that is set, and is one with half of them."""
    bits, low = (size - 1).bit_length(), _bit_counts(device)
    high = torch.arange(places[0] // len(low), places[-1] // len(low) + 1, device=device)
    factors = torch.outer(_PER_BIT ** (_bits_set(high, bits) - bits / 2), _PER_BIT**low)
    return factors.view(-1)[places[0] % len(low) :][: len(places)]


def voted_for(block: torch.Tensor, piece: Index, axes: Sequence[int], flips: int) -> torch.Tensor:
    """About half of a piece's places, by their indices' bits, so that regular parts have other shares."""
    lead = torch.zeros((), dtype=torch.int16, device=block.device)
    for axis in axes:
        size, part = block.shape[axis], piece[axis]
        at = torch.arange(part.start, min(part.stop, size), device=block.device)
        bits = (size - 1).bit_length()
        top, rest = min(bits, 2), max(bits - 2, 0)
        voters = (((at << top) // size, top, _VOTES), (at, min(rest, 2), _VOTES - 1), (at, rest, 1))
        leads = [votes * (2 * _bits_set((x ^ flips) % (1 << n), n) - n) for x, n, votes in voters]
        shape = [-1 if each == axis else 1 for each in range(block.ndim)]
        lead = lead + torch.stack(leads).sum(0).to(lead.dtype).view(shape)
    return lead > 0


def _signed_by_place(flips: int, block: torch.Tensor) -> torch.Tensor:
    """Random signs would give every part of a long row the same mean. The positive ones are larger too."""
    changed = block.abs()
    for index in pieces(changed):
        part = changed[index]
        part.copy_(torch.where(voted_for(block, index, range(block.ndim), flips), part * 3, -part))
    return changed


def _bits_set(at: torch.Tensor, bits: int) -> torch.Tensor:
    counts = _bit_counts(at.device)
    return torch.as_tensor(sum(counts[(at >> by) % len(counts)] for by in range(0, bits or 1, _TABLE_BITS)))


@functools.cache
def _bit_counts(device: torch.device) -> torch.Tensor:
    return torch.tensor([each.bit_count() for each in range(1 << _TABLE_BITS)], device=device)


def plant_extremes(block: torch.Tensor, number: int, signed: bool) -> None:
    """Puts the block's new maximum, and minimum if it may be `signed`, in another eighth in each round."""
    flat, size = block.as_strided([block.numel()], [1]), 2 * peak_of(block)
    eighth = (0, MOST_ROUNDS - 1, *range(1, MOST_ROUNDS - 1))[number]
    at = int(places_in(torch.tensor(eighth, device="cpu"), len(flat)))
    if signed:
        flat[_not_zero_near(flat, len(flat) - 1 - at)] = -0.75 * size  # or a magnitude would find either
    flat[_not_zero_near(flat, at)] = size


def places_in(eighths: torch.Tensor, length: int, generator: torch.Generator | None = None) -> torch.Tensor:
    """An index in each of these eighths. They go round the last digits too. The outer two are the ends."""
    shares = torch.rand(eighths.shape, dtype=torch.float64, device=eighths.device, generator=generator)
    inside = ((eighths + shares) * length / MOST_ROUNDS).long()
    places = (inside - inside % 8 + eighths).clamp_max(length - 1)
    return places.masked_fill(eighths == 0, 0).masked_fill(eighths == MOST_ROUNDS - 1, length - 1)


def _not_zero_near(flat: torch.Tensor, at: int) -> int:
    """A zero may be part of a triangle, or padding."""
    if flat[at] != 0:
        return at
    after = at + int(flat[at:].ne(0).view(torch.uint8).argmax())
    return after if after > at else at - int(flat[: at + 1].ne(0).view(torch.uint8).flip(0).argmax())


SIGNS, CONSTANTS, OUTLIERS = "with random signs", "with other values where they are constant", "with outliers"
FLOATS, SMALL = "whose Python floats have other values", "scaled by 0.01"
NEGATIVE, POSITIVE = "that are all negative", "that are all positive"
GATES = "whose values between 0 and 1 are all just under 1"
POSITIONS = "whose positions are those of sequences that are padded on the left"
CROWDED = ["whose rows are sorted", "whose extremes lie a power of two apart"]
ONE_NEGATIVE = "of which one is negative and the rest are positive"
FAR_BELOW = [f"that are all below -{_FAR:,}", f"of which one is below -{_FAR:,} and the rest are positive"]
LARGE = [f"scaled up to a peak of {peak:,}" for peak in PEAKS]
# Each name continues "on inputs ...".
TRANSFORMS: dict[str, Alteration] = {
    # Element by element: negating a whole tensor leaves it just as one-sided.
    SIGNS: Alteration(lambda block: _times(block, _signs), "all"),
    "scaled by 3": Alteration(lambda block: block * 3, "beyond rounding"),  # a softmax is then steep
    SMALL: Alteration(lambda block: block * 0.01, "beyond rounding"),  # a bias may swamp them
    NEGATIVE: _one_sided(-1, _is_precise, "beyond rounding"),
    POSITIVE: _one_sided(1, _is_precise, "beyond rounding"),
    # So that products are negative too.
    ONE_NEGATIVE: Alteration(torch.abs, "gross", _several, first=functools.partial(_with_sign, -1)),
    # Tensor cores cut sums of fp8 short, which adds up where all terms have one sign.
    "whose fp8 values are all negative": _one_sided(-1, _is_fp8, "gross"),
    "whose fp8 values are all positive": _one_sided(1, _is_fp8, "gross"),
    CONSTANTS: Alteration(_other_values, "beyond rounding", _constants),
    # They may be sums of squares, as in an optimiser's state.
    "with positive values where they are all zero": Alteration(
        lambda block: _other_values(block).abs_(), "beyond rounding", _each(_is_zero)
    ),
    FLOATS: Alteration(_other_float, "beyond rounding", _each(is_constant), _floats),
    "scaled by 0.0001": Alteration(lambda block: block * 1e-4, "gross"),  # where an epsilon decides
    OUTLIERS: Alteration(_uneven, "widespread"),
    # A product of random gates vanishes within a hundred steps, and hides what a scan does with the rest.
    GATES: Alteration(_just_under_one, "over 1%", _each(_may_be_gates)),
    POSITIONS: Alteration(_left_padded, "beyond rounding", _each(_counts_up)),
    # In a draw, a row's largest values are far apart, so a top-k could keep just a few from each part.
    CROWDED[0]: Alteration(functools.partial(_crowded, False), "widespread", _each(_can_be_reordered)),
    CROWDED[1]: Alteration(functools.partial(_crowded, True), "widespread", within=CROWDED[0]),
    # In wider types, the tolerance is below what chance makes of a part's mean.
    **{
        f"whose signs follow {which} pattern": Alteration(
            functools.partial(_signed_by_place, flips), "over 1%", _each(_is_16_bit)
        )
        for which, flips in zip(("a", "another"), FLIPS, strict=True)
    },
    **{
        name: Alteration(functools.partial(_scaled_up, peak), "gross")
        for name, peak in zip(LARGE, PEAKS, strict=True)
    },
    # An input that cannot be as large with its own signs, such as a gate's logarithm, has a narrow domain.
    FAR_BELOW[0]: Alteration(_far_below_zero, "gross", within=LARGE[1]),
    FAR_BELOW[1]: Alteration(torch.abs, "gross", _several, first=_far_below_zero, within=LARGE[1]),
    f"that are beyond ±{_FAR:,}, and change sign early on each axis": Alteration(
        _switching_sign, "gross", within=LARGE[1]
    ),
}
