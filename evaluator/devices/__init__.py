"""All that differs between a CPU and a GPU, for the judge and its runners."""

from kernelsweep.evaluator.devices.cpu import Cpu
from kernelsweep.evaluator.devices.device import Device
from kernelsweep.evaluator.devices.gpu import Gpu

__all__ = ["DEVICES", "Device"]

DEVICES: dict[str, Device] = {device.kind.type: device for device in (Gpu(), Cpu())}
