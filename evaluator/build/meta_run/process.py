"""The confined process of a meta run. It sees no card."""

import contextlib
import os
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from kernelsweep.evaluator.backends.backend import BACKENDS
from kernelsweep.evaluator.build.importing.intercept import import_submission
from kernelsweep.evaluator.build.jit_cache import jit_folder
from kernelsweep.evaluator.build.meta_run.absent_card import MetaAsCard, describe_card
from kernelsweep.evaluator.build.meta_run.compilers import compiling_only
from kernelsweep.evaluator.build.meta_run.weights import caching_weights
from kernelsweep.evaluator.devices.torch_internals import OperatorWatch, compile_without_running, fake_tensors
from kernelsweep.evaluator.isolation.channel import Channel
from kernelsweep.evaluator.records.build import BuildOrder
from kernelsweep.evaluator.records.device import DeviceInfo
from kernelsweep.evaluator.records.settings import MOST_LAUNCHES_COMPILED, EvalSettings
from kernelsweep.evaluator.transfer.backward import Backward
from kernelsweep.evaluator.transfer.conditions import (
    apply_settings,
    as_overruled,
    cast,
    compiled_workloads,
    construct,
    dtype_of,
    place,
)
from kernelsweep.problems.loader import LoadedProblem, load_problem
from kernelsweep.problems.record import Problem
from kernelsweep.problems.tensors import tensors_in

_WAIT_S = 3600.0  # in effect no limit: the builder enforces the real one
_META = torch.device("meta")


class _OperatorCounter(OperatorWatch):
    """Counts operators that launch a kernel, and raises at too many for torch.compile to be tried."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not func.is_view
        if self.count > MOST_LAUNCHES_COMPILED:
            raise RuntimeError("too many operators")
        return func(*args, **kwargs or {})


def main(channel: Channel) -> None:
    message = channel.receive(_WAIT_S)
    order = BuildOrder.model_validate(message["order"])
    assert order.device
    settings = as_overruled(order.settings, order.problem)
    apply_settings(settings)
    os.environ["TRITON_CACHE_DIR"] = str(jit_folder(Path.cwd()))
    if order.goal == "weights":
        _draw_weights(order.problem, settings)
    elif order.goal == "reference":
        _compile_reference(order.problem, settings, order.device)
    else:
        _compile_kernels(order.problem, order.source, settings, order.device, message["threads"])


def _draw_weights(problem: Problem, settings: EvalSettings) -> None:
    for part in problem.split():
        with _ignoring_errors(), MetaAsCard(), caching_weights():
            loaded = load_problem(part)
            construct(loaded.model_class, loaded, settings)


def _compile_reference(problem: Problem, settings: EvalSettings, device: DeviceInfo) -> None:
    describe_card(device)
    with compiling_only(device, threads=1):
        for part in problem.split():
            if part.workload is None or part.workload in compiled_workloads(problem.workloads):
                with _ignoring_errors():
                    loaded = load_problem(part)
                    model, inputs = _without_values(loaded.model_class, loaded, settings)
                    with _OperatorCounter() as operators, MetaAsCard(), contextlib.suppress(RuntimeError):
                        _call(model, model, loaded, inputs, settings)
                    if operators.count > MOST_LAUNCHES_COMPILED:
                        return
                    with fake_tensors(model, inputs, torch.device(device.type)) as faked:
                        _call(model, compile_without_running(model), loaded, faked, settings)


def _compile_kernels(
    problem: Problem, source: str, settings: EvalSettings, device: DeviceInfo, threads: int
) -> None:
    def refuse(request: object) -> None:
        raise RuntimeError("This extension is not built yet.")

    describe_card(device)
    BACKENDS[settings.backend].prepare(jit_folder(Path.cwd()), device.arch)
    with compiling_only(device, threads):
        for part in problem.split():
            with _ignoring_errors(), MetaAsCard():
                loaded = load_problem(part)
                module = import_submission(source, loaded.adapted.inherited, Path.cwd(), refuse)
                model, inputs = _without_values(loaded.adapted.submitted_class(module), loaded, settings)
                _call(model, model, loaded, inputs, settings)


def _without_values(
    model_class: Callable[..., Any], problem: LoadedProblem, settings: EvalSettings
) -> tuple[torch.nn.Module, list[Any]]:
    """The model, and inputs of the shapes that are timed."""
    with MetaAsCard():
        try:
            with _META:
                model = construct(model_class, problem, settings)
        except (RuntimeError, NotImplementedError):  # it reads a value that it has worked out
            model = construct(model_class, problem, settings)
        place(model, settings)
        return model, cast(problem.draw_inputs(0, _META), _META, dtype_of(settings))


def _call(
    model: torch.nn.Module,
    forward: Callable[..., Any],
    problem: LoadedProblem,
    inputs: list[Any],
    settings: EvalSettings,
) -> None:
    if not settings.with_backward:
        forward(*problem.adapted.call_arguments(model, inputs))
        return
    backward = Backward(model, inputs, {})
    arguments = problem.adapted.call_arguments(model, backward.inputs)
    outputs = [
        each for each in tensors_in(backward.forward(lambda: forward(*arguments))) if each.requires_grad
    ]
    torch.autograd.backward(outputs, [torch.empty_like(each) for each in outputs])


@contextlib.contextmanager
def _ignoring_errors() -> Iterator[None]:
    """Code that reads a value or uses the card raises here. The next workload may still get further."""
    try:
        yield
    except Exception:
        traceback.print_exc()
