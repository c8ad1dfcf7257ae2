"""The device that a station measures on."""

from kernelsweep.evaluator.records.base import Record


class DeviceInfo(Record):
    type: str  # "cuda" or "cpu"
    name: str
    memory_bytes: int
    cache_bytes: int  # the last level: L2 on a GPU
    processors: int  # multiprocessors or cores
    arch: str | None = None  # compute capability, such as "9.0"
    driver: str | None = None
    torch_version: str
    # Further facts read from the device, for `get_gpu_specs`. Units are in the names.
    specs: dict[str, int | float | str] = {}
