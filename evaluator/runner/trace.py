"""Lists what one call ran."""

import functools
import itertools
import math
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch
from torch.autograd import DeviceType

from kernelsweep.evaluator.backends.backend import Backend
from kernelsweep.evaluator.build.importing.intercept import loaded_module_names
from kernelsweep.evaluator.devices import Device
from kernelsweep.evaluator.devices.torch_internals import demangle, open_range, recording_events, spin_gpu
from kernelsweep.evaluator.transfer.conditions import weights_of
from kernelsweep.evaluator.transfer.messages import LONGEST_NAME, Activity, Trace, is_own_kernel
from kernelsweep.problems.tensors import tensors_in

_EXTENSION = "extension::"
_RAISED = _EXTENSION + "(raised)"
_MARKER = "spin_kernel"
_LAUNCH = re.compile(r"cu(da)?(Launch(Cooperative)?Kernel|GraphLaunch)")
_TORCH_OPERATOR = re.compile(
    r"(aten|prims?|inductor|mkl|mkldnn|onednn|_?quantized|sparse|_?c10d\w*|symm_mem)::"
)
_LOW_PRECISION = re.compile(r"c10::(Half|BFloat16|Float8)")

_Compiled = Callable[[], dict[str, bool]]


def trace_pass(
    function: Callable[[], Any],
    device: Device,
    backend: Backend | None,
    model: torch.nn.Module,
    arguments: list[Any],
) -> tuple[Any, Trace]:
    """The peak is the arguments, the weights and what the call allocated. The reference has no backend."""

    def compiled() -> dict[str, bool]:
        kernels = backend.compiled_kernels() if backend else {}
        return {demangle(name)[:LONGEST_NAME]: own for name, own in kernels.items()}

    on_gpu = device.kind.is_gpu
    result, trace = _trace_gpu(function, device, compiled) if on_gpu else _trace_host(function, compiled)
    known = backend.kernel_languages() if backend else {}
    languages = {demangle(name)[:LONGEST_NAME]: language for name, language in known.items()}
    held = sum(tensor.nbytes for tensor in (*tensors_in(arguments), *weights_of(model).values()))
    return result, trace.model_copy(update={"languages": languages, "peak_bytes": trace.peak_bytes + held})


returned_numbers: set[object] = set()  # extensions' functions that have handed Python a plain number


def expose_calls(extension: ModuleType) -> None:
    """A CPU trace sees only the calls that Python code makes, and would miss one made by `map`."""

    def through_python(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if isinstance(result, int | float):
            returned_numbers.add(function)
        return result

    for name, value in list(vars(extension).items()):
        if isinstance(value, BuiltinFunctionType):
            wrapper = functools.update_wrapper(functools.partial(through_python, value), value)
            # Like the function that it stands for, it must not become a method of a class that holds it.
            setattr(extension, name, staticmethod(wrapper))


@contextmanager
def counting_extension_calls(wanted: bool) -> Iterator[list[object]]:
    """Without the profiler, which would slow every later launch of this process."""
    extensions, calls = loaded_module_names(), []

    def hook(_frame: object, event: str, function: Any) -> None:
        if event == "c_return" and getattr(function, "__module__", None) in extensions:
            calls.append(function)

    sys.setprofile(hook if wanted and extensions else None)
    try:
        yield calls
    finally:
        sys.setprofile(None)


def _trace_gpu(function: Callable[[], Any], device: Device, compiled: _Compiled) -> tuple[Any, Trace]:
    peak_bytes = device.watch_peak()
    with recording_events(use_device=device.kind.type) as events:
        spin_gpu(1)  # proves that the profiler was listening
        result = function()
        torch.cuda.synchronize()
        spin_gpu(1)
        torch.cuda.synchronize()
    host = [event for event in events if event.device_type() == DeviceType.CPU]
    on_card = [e for e in events if e.device_type() == DeviceType.CUDA and not e.is_user_annotation()]
    on_card.sort(key=lambda event: event.start_ns())
    operators = {event.correlation_id(): _sizes(event) for event in host if event.name().startswith("aten::")}
    launches = {event.correlation_id() for event in host if _LAUNCH.match(event.name())}
    replays = {event.correlation_id() for event in host if "GraphLaunch" in event.name()}
    marked = len(on_card) >= 2 and _MARKER in on_card[0].name() and _MARKER in on_card[-1].name()
    activities = [
        Activity(
            name=demangle(event.name())[:LONGEST_NAME],
            time_us=event.duration_ns() / 1000,
            is_copy=event.name().startswith(("Memcpy", "Memset")),
            in_operator=event.linked_correlation_id() in operators,
            in_graph=event.correlation_id() in replays,
            sizes=operators.get(event.linked_correlation_id(), []),
        )
        for event in (on_card[1:-1] if marked else [])
    ]
    return result, Trace(
        activities=activities,
        complete=marked and launches <= {event.correlation_id() for event in on_card},
        operators=_operators(host),
        low_precision=_low_precision(host),
        compiled=compiled(),
        peak_bytes=peak_bytes(),
    )


def _trace_host(function: Callable[[], Any], compiled: _Compiled) -> tuple[Any, Trace]:
    with recording_events(profile_memory=True) as events, _naming_calls_into(loaded_module_names()):
        result = function()
    events.sort(key=lambda event: (event.start_ns(), -event.duration_ns()))
    allocated = itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]")
    kernels = compiled()
    calls = [
        e
        for e in events
        if e.name().startswith(_EXTENSION) or _is_operator(e) or is_own_kernel(kernels, e.name())
    ]
    activities = [
        _host_activity(outer, nested)
        for outer, nested in _outermost(calls)
        if not any(event.name() == _RAISED for event in nested)
    ]
    peak = max(itertools.chain([0], allocated))
    return result, Trace(
        activities=activities,
        complete=True,
        operators=_operators(calls),
        low_precision=_low_precision(calls),
        peak_bytes=peak,
    )


def _host_activity(event: Any, nested: list[Any]) -> Activity:
    own = not _TORCH_OPERATOR.match(event.name())
    return Activity(
        name=event.name().removeprefix(_EXTENSION),
        time_us=event.duration_ns() / 1000,
        in_operator=not own,
        sizes=_sizes(event),
        inner=[_host_activity(each, []) for each, _ in _outermost(nested)] if own else [],
    )


def _sizes(operator: Any) -> list[int]:
    return sorted((math.prod(shape) for shape in operator.shapes() if shape), reverse=True)


def _is_operator(event: Any) -> bool:
    return not event.is_user_annotation() and re.fullmatch(r"\w+::\w+", event.name()) is not None


def _operators(events: list[Any]) -> list[str]:
    return sorted({event.name() for event in events if _is_operator(event)})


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
def _naming_calls_into(extensions: Collection[str]) -> Iterator[None]:
    """The profiler sees operators but not plain calls into an extension, so each gets a range of its own."""
    open_ranges = []

    def hook(_frame: object, event: str, function: Any) -> None:
        if event.startswith("c_") and getattr(function, "__module__", None) in extensions:
            if event == "c_call":
                open_ranges.append(open_range(_EXTENSION + function.__name__))
                return
            if event == "c_exception":
                open_range(_RAISED)()
            open_ranges.pop()()

    sys.setprofile(hook if extensions else None)
    try:
        yield
    finally:
        sys.setprofile(None)
