"""The kinds of device, and the one that a station measures on."""

from dataclasses import dataclass

from kernelsweep.evaluator.records.base import Record

Specs = dict[str, int | float | str]


@dataclass(frozen=True)
class DeviceKind:
    type: str  # as torch names it
    label: str
    is_gpu: bool
    default_backend: str


GPU = DeviceKind("cuda", "GPU", is_gpu=True, default_backend="cuda")
CPU = DeviceKind("cpu", "CPU", is_gpu=False, default_backend="cpp")
DEVICE_KINDS = {kind.type: kind for kind in (GPU, CPU)}


class DeviceInfo(Record):
    type: str  # a key of DEVICE_KINDS
    name: str
    memory_bytes: int
    cache_bytes: int  # the last level: L2 on a GPU
    processors: int  # multiprocessors or cores
    arch: str | None = None  # compute capability, such as "9.0"
    driver: str | None = None
    torch_version: str
    # Further facts read from the device, for `get_gpu_specs`. Units are in the names.
    specs: Specs = {}

    @property
    def kind(self) -> DeviceKind:
        return DEVICE_KINDS[self.type]

    @property
    def columns(self) -> dict[str, str | None]:
        """What a row says of it."""
        return {"device": self.name, "driver": self.driver, "torch_version": self.torch_version}
