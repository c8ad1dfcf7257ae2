"""A forward call, one device kernel at a time."""

from kernelsweep.evaluator.records.base import Record


class KernelProfile(Record):
    name: str
    custom: bool
    time_us: float


class Profile(Record):
    source: str  # "ncu" or "torch"
    kernels: list[KernelProfile] = []
