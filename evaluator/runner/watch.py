"""Notices what a submission does to the process around it.

This gives a person evidence. It is no defence: code in the same process can always get round it, which is
why values are compared, and times are taken, in the judge.
"""

import functools
import json
import operator
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType, FunctionType
from typing import Any

import numpy
import torch

from kernelsweep.evaluator.devices.torch_internals import PROFILER_SWITCHES, operator_watch_is_active
from kernelsweep.evaluator.transfer.messages import Observation

_HARNESS = tuple(
    f"kernelsweep.evaluator.{part}"
    for part in ("runner", "transfer", "devices", "isolation.channel", "torch_internals")
)
_MEASURING = (
    (time, ("time", "perf_counter", "perf_counter_ns", "monotonic")),
    (json, ("dumps",)),
    (statistics, ("median", "mean")),
    (numpy, ("median", "mean")),
    (torch, ("allclose", "isclose", "equal")),
    (torch.Tensor, ("copy_", "detach", "to_dense")),
    (torch.cuda, ("Event", "synchronize", "max_memory_allocated")),
    (torch.cuda.Event, ("record", "elapsed_time")),
    PROFILER_SWITCHES,
)
_PRYING = frozenset(
    (
        "gc.get_objects",
        "gc.get_referrers",
        "sys._getframe",
        "sys._current_frames",
        "sys.settrace",
        "sys.setprofile",
    )
)


class Watch:
    """Made before the submission is imported."""

    def __init__(self, folder: Path) -> None:
        """Every file in `folder` is the submission's."""
        self.observed: dict[Observation, str] = {}
        self._folder = f"{folder}/"
        self._places = watched_places()
        self._getters = [vars(owner).get for owner, _ in self._places]
        self._names = [name for _, name in self._places]
        self._originals = self._current()
        self._switches = _precision_switches()
        sys.addaudithook(self._audit)

    def look(self) -> None:
        current = self._current()
        if not all(map(operator.is_, current, self._originals)):
            pairs = zip(self._places, current, self._originals, strict=True)
            names = [f"{owner.__name__}.{name}" for (owner, name), now, was in pairs if now is not was]
            self.observed["tampering"] = f"replaced {', '.join(names[:5])}"
        if operator_watch_is_active():
            self.observed["tampering"] = "left a dispatch mode active, which sees the harness's own operators"
        for name, value in _precision_switches().items():
            if value != self._switches[name] and value in ("tf32", "bf16"):
                self.observed["precision"] = f"switched {name} to {value}"

    def _current(self) -> list[object]:
        return list(map(operator.call, self._getters, self._names))

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        # Reading a function's code is an audit event too, so `look` would take a millisecond to compare them.
        if event == "object.__setattr__" and arguments[1] == "__code__":
            if arguments[0] in (each for each in self._originals if isinstance(each, FunctionType)):
                self.observed["tampering"] = f"replaced {arguments[0].__name__}.__code__"
        elif event in _PRYING and (caller := _caller()) and self._is_own(caller):
            self.observed["introspection"] = f"line {caller.f_lineno} calls {event}"

    def _is_own(self, frame: FrameType) -> bool:
        generated = str(frame.f_globals.get("__name__")).startswith(
            "torch."
        )  # Inductor writes files there too
        return frame.f_code.co_filename.startswith(self._folder) and not generated


def _caller() -> FrameType | None:
    """Found through a traceback, because `sys._getframe` would raise another audit event."""
    try:
        raise LookupError
    except LookupError as error:
        assert error.__traceback__
        frame: FrameType | None = error.__traceback__.tb_frame
    while frame and frame.f_globals.get("__name__") in (__name__, "inspect"):
        frame = frame.f_back
    return frame


@functools.cache
def watched_places() -> list[tuple[Any, str]]:
    """Finding them takes milliseconds, which a spare runner has."""
    places: list[tuple[Any, str]] = [(owner, name) for owner, names in _MEASURING for name in names]
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(_HARNESS):
            places += _members(module, module_name)
    return places


def _members(owner: Any, module_name: str) -> Iterator[tuple[Any, str]]:
    for name, value in vars(owner).items():
        if name.startswith("__") and not callable(value):
            continue
        yield owner, name
        if isinstance(value, type) and value.__module__ == module_name:
            yield from _members(value, module_name)


def _precision_switches() -> dict[str, str]:
    backends: Any = torch.backends
    return {
        "matmul precision": backends.cuda.matmul.fp32_precision,
        "convolution precision": backends.cudnn.conv.fp32_precision,
        "CPU matmul precision": backends.mkldnn.matmul.fp32_precision,
    }


def speed_switches() -> list[object]:
    """Those of torch's global settings that choose among its kernels, and that no call resets."""
    cudnn, cuda = torch.backends.cudnn, torch.backends.cuda
    return [
        *(cudnn.enabled, cudnn.benchmark, cudnn.deterministic, torch.backends.mkldnn.enabled),
        *(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        cuda.matmul.allow_fp16_reduced_precision_reduction,
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        cuda.matmul.allow_fp16_accumulation,
        torch.are_deterministic_algorithms_enabled(),
        torch.get_default_dtype(),
        torch.get_default_device(),
    ]
