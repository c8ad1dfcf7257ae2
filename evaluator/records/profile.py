"""A forward call, one device kernel at a time. What was not measured is None."""

from typing import Literal, Self

from pydantic import model_validator

from kernelsweep.evaluator.records.base import Record

Bottleneck = Literal["memory", "uncoalesced", "cache", "compute", "latency", "launch"]


class Stall(Record):
    reason: str
    share_pct: float  # of all the cycles of all warps


class KernelProfile(Record):
    """All launches of one kernel. The counters are those of the longest launch that was profiled."""

    name: str
    custom: bool  # the submission's own
    time_us: float
    launches: int = 1
    bottleneck: Bottleneck | None = None
    hints: list[str] = []

    profiled_time_us: float | None = None
    grid: list[int] | None = None
    block: list[int] | None = None
    waves: float | None = None
    registers: int | None = None
    shared_memory_bytes: int | None = None
    occupancy_pct: float | None = None
    max_occupancy_pct: float | None = None
    occupancy_limiter: str | None = None

    dram_pct: float | None = None
    memory_pct: float | None = None  # of the busiest part of the memory system, caches included
    compute_pct: float | None = None
    tensor_pct: float | None = None
    l1_hit_pct: float | None = None
    l2_hit_pct: float | None = None
    load_sectors_per_request: float | None = None
    store_sectors_per_request: float | None = None
    sector_use_pct: float | None = None  # of the bytes moved by global loads and stores, those asked for
    bank_conflict_pct: float | None = None
    local_store_bytes: int | None = None
    stalls: list[Stall] = []

    dram_bytes: int | None = None
    flops: float | None = None
    ridge_flops_per_byte: float | None = None  # where this kind of arithmetic meets the bandwidth ceiling
    roofline_pct: float | None = None

    @model_validator(mode="after")
    def _shares_are_shares(self) -> Self:
        shares = {name: value for name, value in self if name.endswith("_pct") and value is not None}
        shares["stalls"] = round(sum(stall.share_pct for stall in self.stalls), 6)
        for name, value in shares.items():
            if not 0 <= value <= 100:
                raise ValueError(f"{name} must lie between 0 and 100, not {value}")
        return self


class Profile(Record):
    source: str  # "ncu" or "torch"
    kernels: list[KernelProfile] = []  # the longest first
    time_us: float | None = None  # of all kernels, listed or not
    launches: int | None = None
    floor_us: float | None = None
    missing: str | None = None  # which figures could not be had or are in doubt, and why
