"""A device's highest bandwidth and arithmetic rates. Measured once, then read from the cache."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator

import torch

from kernelsweep.evaluator.devices import DEVICES, Device
from kernelsweep.evaluator.isolation.environment import cache_root
from kernelsweep.evaluator.records.atomic_files import write_atomically
from kernelsweep.evaluator.records.base import Record
from kernelsweep.evaluator.records.device import DeviceInfo

_METHOD = 1  # raise it when the way of measuring changes
_DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_REPEATS = 5
_LONG_ENOUGH_S = 0.004
_LARGEST_MATRIX = 8192


class Ceilings(Record):
    bandwidth_gb_s: float
    gflops: dict[str, float]  # for "fp32", "fp16", "bf16" and, on a GPU, "tf32"


def ceilings(info: DeviceInfo, keep: bool = True) -> Ceilings:
    """On a CPU they hold for torch's present number of threads.

    Pass `keep=False` while another program uses the device: what is measured then is too low to keep.
    """
    path = cache_root() / "ceilings" / f"{_identity(info)}.json"
    with contextlib.suppress(OSError, ValueError):
        return Ceilings.model_validate_json(path.read_bytes())
    measured = _measure(info)
    if keep:
        with contextlib.suppress(OSError):  # if it cannot be stored, it is measured again next time
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, measured.model_dump_json().encode(), sync=False)
    return measured


def _identity(info: DeviceInfo) -> str:
    which = DEVICES[info.type].identity()
    facts = (_METHOD, info.name, which, info.driver, info.torch_version, info.specs.get("power_limit_w"))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _measure(info: DeviceInfo) -> Ceilings:
    device = DEVICES[info.type]
    kinds = [kind for kind in _DTYPES if kind != "tf32" or info.kind.is_gpu]
    with torch.no_grad(), torch.autocast(info.type, enabled=False):
        measured = Ceilings(
            bandwidth_gb_s=_bandwidth(info, device),
            gflops={kind: _arithmetic(kind, device) for kind in kinds},
        )
    device.release()
    return measured


def _bandwidth(info: DeviceInfo, device: Device) -> float:
    """The best of reading, writing and copying buffers that the cache cannot hold."""
    size = 1 << 30 if info.kind.is_gpu else min(max(4 * info.cache_bytes, 64 << 20), 256 << 20)
    source = torch.ones(min(size, info.memory_bytes // 16) // 4, device=device.torch_device)
    target = torch.empty_like(source)
    patterns = ((1, source.sum), (1, lambda: target.fill_(1)), (2, lambda: target.copy_(source)))
    return max(passes * source.nbytes / _best_s(call, device) for passes, call in patterns) / 1e9


def _arithmetic(kind: str, device: Device) -> float:
    """Square products, doubled in size until one takes long enough to hide its overhead.

    Constant operands draw the least power, so the card throttles least: a ceiling should err upwards.
    """
    best, size = 0.0, 2048 if device.kind.is_gpu else 128
    with _tf32(kind == "tf32"):
        while size <= _LARGEST_MATRIX:
            matrix = torch.ones(size, size, dtype=_DTYPES[kind], device=device.torch_device)
            seconds = _best_s(lambda: matrix @ matrix, device)  # noqa: B023
            best = max(best, 2 * size**3 / seconds / 1e9)
            if seconds > _LONG_ENOUGH_S:
                break
            size *= 2
    return best


@contextlib.contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def _best_s(call: Callable[[], object], device: Device) -> float:
    return min(device.time_s(call) for _ in range(_REPEATS))
