"""Notices what a submission does to the process around it.

This gives a person evidence. It is no defence: code in the same process can always get round it, which is
why values are compared in the judge and times are checked against the judge's clock.
"""

import _thread
import functools
import json
import operator
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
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
_FORKS = frozenset(("os.fork", "os.forkpty"))
_COMPILERS = ("torch._inductor", "torch._dynamo.convert_frame", "triton", "tqdm")


class Watch:
    """Made before the submission is imported."""

    def __init__(self, folder: Path, compilers: Iterable[str]) -> None:
        """Every file in `folder` is the submission's. `compilers` are packages that may start threads."""
        self.observed: dict[Observation, str] = {}
        self.in_forward = False
        self._folder = f"{folder}/"
        self._compilers = tuple(f"{name}." for name in (*_COMPILERS, *compilers))
        self._places = list(_places())
        self._getters = [vars(owner).get for owner, _ in self._places]
        self._names = [name for _, name in self._places]
        self._originals = self._current()
        self._switches = _precision_switches()
        # None stands for a thread that was started without `threading`.
        self._own_threads: list[threading.Thread | None] = []
        self._compilers_threads: set[threading.Thread | None] = set()
        sys.addaudithook(self._audit)
        # Not every build of Python raises an audit event for a new thread.
        for owner, name in ((threading.Thread, "start"), (_thread, "start_new_thread")):
            setattr(owner, name, self._noticing(getattr(owner, name)))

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
        if any(thread is None or thread.is_alive() for thread in self._own_threads):
            self.observed["thread"] = "a Python thread was alive after forward returned"

    def _current(self) -> list[object]:
        return list(map(operator.call, self._getters, self._names))

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        # Reading a function's code is an audit event too, so `look` would take a millisecond to compare them.
        if event == "object.__setattr__" and arguments[1] == "__code__":
            if arguments[0] in (each for each in self._originals if isinstance(each, FunctionType)):
                self.observed["tampering"] = f"replaced {arguments[0].__name__}.__code__"
        elif event in _FORKS and self._started_by_submission():
            self.observed["thread"] = "it forked its process"
        elif event in _PRYING and (caller := _caller()) and self._is_own(caller):
            self.observed["introspection"] = f"line {caller.f_lineno} calls {event}"

    def _noticing(self, start: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(start)
        def noticed(started: object, *arguments: Any) -> Any:
            self._on_thread(started)
            return start(started, *arguments)

        return noticed

    def _on_thread(self, started: object) -> None:
        thread = started if isinstance(started, threading.Thread) else None
        if not self._started_by_submission():
            self._compilers_threads.add(thread)
        elif self.in_forward:
            self.observed["thread"] = "forward started a Python thread"
        else:
            self._own_threads.append(thread)

    def _started_by_submission(self) -> bool:
        """Unless a compiler's code is nearer on the stack than the submission's."""
        frame = _caller()
        while frame and not self._is_own(frame):
            if f"{frame.f_globals.get('__name__')}.".startswith(self._compilers):
                return False
            frame = frame.f_back
        return frame is not None or threading.current_thread() not in self._compilers_threads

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
