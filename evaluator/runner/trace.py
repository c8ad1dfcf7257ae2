"""Lists what one call ran. Uses the profiler's lowest layer: the usual one imports for eight seconds."""

import functools
import itertools
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch
from torch.autograd import DeviceType, profiler

from kernelsweep.evaluator.transfer.messages import Activity, Trace

_EXTENSION = "extension::"
_RAISED = _EXTENSION + "(raised)"
_MARKER = "spin_kernel"
_LAUNCH = re.compile(r"cu(da)?(Launch(Cooperative)?Kernel|GraphLaunch)")
_LOW_PRECISION = re.compile(r"c10::(Half|BFloat16|Float8)")


def trace_call(
    function: Callable[[], Any], device: torch.device, extensions: Collection[str]
) -> tuple[Any, Trace]:
    """The trace's peak is what the call allocated beyond what was there before it."""
    return _trace_device(function) if device.type == "cuda" else _trace_host(function, extensions)


def expose_calls(extension: ModuleType) -> None:
    """A CPU trace sees only the calls that Python code makes, and would miss one made by `map`."""

    def through_python(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    for name, value in list(vars(extension).items()):
        if isinstance(value, BuiltinFunctionType):
            wrapper = functools.update_wrapper(functools.partial(through_python, value), value)
            # Like the function that it stands for, it must not become a method of a class that holds it.
            setattr(extension, name, staticmethod(wrapper))


def _trace_device(function: Callable[[], Any]) -> tuple[Any, Trace]:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with _recording(use_device="cuda") as events:
        torch.cuda._sleep(1)  # names the main stream, and proves that the profiler was listening
        result = function()
        torch.cuda.synchronize()
        torch.cuda._sleep(1)
        torch.cuda.synchronize()
    host = [event for event in events if event.device_type() == DeviceType.CPU]
    on_card = [e for e in events if e.device_type() == DeviceType.CUDA and not e.is_user_annotation()]
    on_card.sort(key=lambda event: event.start_ns())
    operators = {event.correlation_id() for event in host if event.name().startswith("aten::")}
    launches = {event.correlation_id() for event in host if _LAUNCH.match(event.name())}
    marked = len(on_card) >= 2 and _MARKER in on_card[0].name() and _MARKER in on_card[-1].name()
    activities = [
        Activity(
            name=event.name()[:400],
            time_us=event.duration_ns() / 1000,
            is_copy=event.name().startswith(("Memcpy", "Memset")),
            in_operator=event.linked_correlation_id() in operators,
            side_stream=event.device_resource_id() != on_card[0].device_resource_id(),
        )
        for event in (on_card[1:-1] if marked else [])
    ]
    return result, Trace(
        activities=activities,
        complete=marked and launches <= {event.correlation_id() for event in on_card},
        low_precision=_low_precision(host),
        peak_bytes=max(torch.cuda.max_memory_allocated() - before, 0),
    )


def _trace_host(function: Callable[[], Any], extensions: Collection[str]) -> tuple[Any, Trace]:
    with _recording(profile_memory=True) as events, _naming_calls_into(extensions):
        result = function()
    events.sort(key=lambda event: (event.start_ns(), -event.duration_ns()))
    allocated = itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]")
    calls = [e for e in events if e.name().startswith(_EXTENSION) or _is_operator(e)]
    activities = []
    for outer, nested in _outermost(calls):
        if any(event.name() == _RAISED for event in nested):
            continue
        own = not outer.name().startswith("aten::")
        inner = [event for event, _ in _outermost(nested)] if own else []
        activities.append(
            Activity(
                name=outer.name().removeprefix(_EXTENSION),
                time_us=outer.duration_ns() / 1000,
                in_operator=not own,
                inner=[event.name() for event in inner],
                inner_time_us=sum(event.duration_ns() for event in inner) / 1000,
            )
        )
    peak = max(itertools.chain([0], allocated))
    return result, Trace(
        activities=activities, complete=True, low_precision=_low_precision(calls), peak_bytes=peak
    )


def _is_operator(event: Any) -> bool:
    return not event.is_user_annotation() and re.fullmatch(r"\w+::\w+", event.name()) is not None


def _outermost(events: list[Any]) -> list[tuple[Any, list[Any]]]:
    groups: list[tuple[Any, list[Any]]] = []
    for event in events:
        if groups and event.start_ns() < groups[-1][0].start_ns() + groups[-1][0].duration_ns():
            groups[-1][1].append(event)
        else:
            groups.append((event, []))
    return groups


def _low_precision(events: list[Any]) -> list[str]:
    return sorted({event.name() for event in events if any(map(_LOW_PRECISION.match, event.dtypes()))})


@contextmanager
def _recording(**options: Any) -> Iterator[list[Any]]:
    session = profiler.profile(use_kineto=True, record_shapes=True, **options)
    events: list[Any] = []
    torch.autograd._prepare_profiler(session.config(), session.kineto_activities)
    torch.autograd._enable_profiler(session.config(), session.kineto_activities)
    try:
        yield events
    finally:
        events.extend(torch.autograd._disable_profiler().events())


@contextmanager
def _naming_calls_into(extensions: Collection[str]) -> Iterator[None]:
    """The profiler sees operators but not plain calls into an extension, so each gets a range of its own."""
    open_ranges = []

    def hook(_frame: object, event: str, function: Any) -> None:
        if event.startswith("c_") and getattr(function, "__module__", None) in extensions:
            if event == "c_call":
                open_ranges.append(
                    torch.autograd._record_function_with_args_enter(_EXTENSION + function.__name__)
                )
                return
            if event == "c_exception":
                torch.autograd._record_function_with_args_exit(
                    torch.autograd._record_function_with_args_enter(_RAISED)
                )
            torch.autograd._record_function_with_args_exit(open_ranges.pop())

    sys.setprofile(hook if extensions else None)
    try:
        yield
    finally:
        sys.setprofile(None)
