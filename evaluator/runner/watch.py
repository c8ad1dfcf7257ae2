"""Notices what a submission does to the process around it.

This gives a person evidence. It is no defence: code in the same process can always get round it, which is
why values are compared in the judge and times are checked against the judge's clock.
"""

import _thread
import json
import operator
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy
import torch

from kernelsweep.evaluator.torch_internals import PROFILER_SWITCHES, operator_watch_is_active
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
_THREAD_STARTS = frozenset(("_thread.start_new_thread", "_thread.start_joinable_thread"))
_LIBRARY_THREADS = ("tqdm", "torch")


class Watch:
    """Made before the submission is imported."""

    def __init__(self, submission_file: str) -> None:
        self.observed: dict[Observation, str] = {}
        self.in_forward = False
        self._file = submission_file
        self._places = list(_places())
        self._originals = self._current()
        self._switches = _precision_switches()
        self._threads = _thread._count()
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

    def look_for_threads(self) -> None:
        if _thread._count() > self._threads:
            known = [t for t in threading.enumerate() if type(t).__module__.startswith(_LIBRARY_THREADS)]
            if _thread._count() > self._threads + len(known):
                self.observed["thread"] = "a Python thread was alive after forward returned"

    def _current(self) -> list[object]:
        return [
            vars(owner).get(name) if name != "__code__" else owner.__code__ for owner, name in self._places
        ]

    def _audit(self, event: str, _arguments: tuple[Any, ...]) -> None:
        if event in _THREAD_STARTS and self.in_forward:
            self.observed["thread"] = "forward started a Python thread"
        elif event in _PRYING and (caller := _caller()) and caller.f_code.co_filename == self._file:
            self.observed["introspection"] = f"line {caller.f_lineno} calls {event}"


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


def _places() -> Iterator[tuple[Any, str]]:
    for owner, names in _MEASURING:
        yield from ((owner, name) for name in names)
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(_HARNESS):
            yield from _members(module, module_name)


def _members(owner: Any, module_name: str) -> Iterator[tuple[Any, str]]:
    for name, value in vars(owner).items():
        if name.startswith("__") and not callable(value):
            continue
        yield owner, name
        if getattr(value, "__module__", None) == module_name:
            if isinstance(value, type):
                yield from _members(value, module_name)
            elif hasattr(value, "__code__"):
                yield value, "__code__"


def _precision_switches() -> dict[str, str]:
    backends: Any = torch.backends
    return {
        "matmul precision": backends.cuda.matmul.fp32_precision,
        "convolution precision": backends.cudnn.conv.fp32_precision,
        "CPU matmul precision": backends.mkldnn.matmul.fp32_precision,
    }
