"""What `kernelbench.distributed_collectives` means to a problem that runs alone on one device."""

import importlib.util
import sys
import types

import torch

_device = torch.device("cpu")


def default_device() -> torch.device:
    return _device


def get_rank() -> int:
    return 0


def get_world_size() -> int:
    return 1


def is_distributed_run() -> bool:
    return False


def maybe_init_process_group(*args: object, **kwargs: object) -> None:
    """One rank needs no group."""


def use_device(device: torch.device) -> None:
    global _device
    _device = device


def install() -> None:
    module = sys.modules["kernelbench.distributed_collectives"] = sys.modules[__name__]
    if "kernelbench" not in sys.modules and importlib.util.find_spec("kernelbench") is None:
        package = sys.modules["kernelbench"] = types.ModuleType("kernelbench")
        vars(package).update(__path__=[], distributed_collectives=module)
