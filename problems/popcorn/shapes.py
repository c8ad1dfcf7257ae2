"""Sizes that change from trial to trial.

Public problems ask for one size several times in one `get_inputs`, once for each tensor that has it.
So within a trial a size depends only on the trial's shape seed and on what was asked.
"""

import functools
import math
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass

import torch

_MODE_SHARES = {"large_band": 60, "awkward": 30, "wide": 10}
_MODE_SPREADS = {"large_band": 0.1, "awkward": 0.1, "wide": 0.2}


@dataclass
class _Trial:
    seed: int

    @functools.cached_property
    def stream(self) -> random.Random:
        """Few problems use it, and seeding it takes as long as a small draw."""
        return random.Random(self.seed)


_trial: ContextVar[_Trial | None] = ContextVar("trial", default=None)


@contextmanager
def trial(shape_seed: int) -> Iterator[None]:
    token = _trial.set(_Trial(shape_seed))
    try:
        yield
    finally:
        _trial.reset(token)


def same_trial() -> AbstractContextManager[None]:
    """The current trial from its start, so that each of a problem's ranks draws the same sizes."""
    current = _trial.get()
    return trial(current.seed) if current else nullcontext()


def size_stream(*question: object) -> random.Random:
    """Outside a trial, every call starts afresh from torch's global generator."""
    current = _trial.get()
    seed = current.seed if current else int(torch.randint(1 << 62, (), device="cpu"))
    return random.Random(repr((seed, question)))


def trial_int(low: int, high: int) -> int:
    """Uniform, both ends included. Unlike the sizes below, each call is a new draw."""
    current = _trial.get()
    return (current.stream if current else size_stream()).randint(int(low), int(high))


def jitter_int(
    default: int, *, min_ratio: float = 0.85, max_ratio: float = 1.15, minimum: int = 1, align: int = 1
) -> int:
    return _aligned(_in_band(size_stream(int(default)), default, min_ratio, max_ratio), minimum, align)


def sample_input_mode() -> str:
    return size_stream("mode").choices(list(_MODE_SHARES), list(_MODE_SHARES.values()))[0]


def trial_dim(
    center: int,
    name: str = "",
    *,
    mode: str | None = None,
    minimum: int = 1,
    align: int = 1,
    min_ratio: float | None = None,
    max_ratio: float | None = None,
) -> int:
    mode = mode or sample_input_mode()
    if mode not in _MODE_SPREADS:
        raise ValueError(f"mode must be one of {', '.join(_MODE_SPREADS)}, not {mode!r}")
    low = 1 - _MODE_SPREADS[mode] if min_ratio is None else min_ratio
    high = 1 + _MODE_SPREADS[mode] if max_ratio is None else max_ratio
    stream = size_stream(int(center), name)
    size = _aligned(_in_band(stream, center, low, high), minimum, align)
    if mode == "awkward" and size // align % 2 == 0:
        # An odd number of steps fills no power-of-two tile. Small sizes have no such neighbour nearby.
        nearby = [
            odd for odd in (size - align, size + align) if odd >= minimum and abs(odd - center) <= center / 4
        ]
        return min(nearby, key=lambda odd: abs(odd - center), default=size)
    return size


def _in_band(stream: random.Random, center: int, min_ratio: float, max_ratio: float) -> int:
    if min_ratio > max_ratio:
        raise ValueError(f"min_ratio {min_ratio} is above max_ratio {max_ratio}")
    low, high = math.ceil(round(center * min_ratio, 6)), math.floor(round(center * max_ratio, 6))
    return stream.randint(min(low, high), high)


def _aligned(size: int, minimum: int, align: int) -> int:
    if align < 1:
        raise ValueError(f"align must be 1 or more, not {align}")
    return max(size // align, math.ceil(minimum / align)) * align


def helper_dim(center: int, name: str, mode: str | None, align: int = 1) -> int:
    """A size inside the MoE and graph helpers: plain jitter unless the problem names a mode."""
    return (
        jitter_int(center, align=align) if mode is None else trial_dim(center, name, mode=mode, align=align)
    )
