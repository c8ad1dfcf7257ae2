"""A runner's side of the conversation with the judge. Each request is one method of `Runner`."""

import contextlib
import functools
import gc
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch

from kernelsweep.evaluator.backends.backend import BACKENDS
from kernelsweep.evaluator.build.jit_cache import inductor_environment, jit_folder
from kernelsweep.evaluator.build.meta_run.weights import CachedWeights
from kernelsweep.evaluator.devices import DEVICES
from kernelsweep.evaluator.devices.buffer import SharedBuffer
from kernelsweep.evaluator.devices.torch_internals import (
    compile_baseline,
    ignoring_tensor_subclasses,
    import_compiler,
)
from kernelsweep.evaluator.isolation.channel import Channel
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.runner.lineage import Lineage
from kernelsweep.evaluator.runner.loading import adopt_weights, describe_raised, load_model_class
from kernelsweep.evaluator.runner.stopwatch import create_stopwatch
from kernelsweep.evaluator.runner.trace import trace_pass
from kernelsweep.evaluator.runner.watch import Watch, speed_switches
from kernelsweep.evaluator.transfer.backward import Backward, Shapes
from kernelsweep.evaluator.transfer.conditions import apply_settings, construct, place, weights_of
from kernelsweep.evaluator.transfer.constant_weights import construct_altered
from kernelsweep.evaluator.transfer.messages import Reply
from kernelsweep.evaluator.transfer.values import (
    Leaf,
    Slot,
    lay_out_leaves,
    split_output,
    storable,
    unpack_arguments,
)
from kernelsweep.problems.loader import load_problem, seed_everything
from kernelsweep.problems.record import Problem
from kernelsweep.problems.tensors import tensors_in

_Fields = dict[str, Any]
_SAMPLE = 64


def serve(channel: Channel) -> None:
    runner = Runner(channel)
    while True:
        request = channel.receive()
        runner.nonce = request.pop("nonce")
        try:
            fields = getattr(runner, request.pop("method"))(**request)
        except BaseException as error:
            fields = {"raised": describe_raised(error, runner.settings)}
        runner.reply(fields)
        while runner.chores:
            runner.chores.pop()()


class Runner:
    def __init__(self, channel: Channel) -> None:
        self.nonce = ""
        self.settings: EvalSettings | None = None
        self.chores: list[Callable[[], None]] = []  # for after the reply, since they need no device
        self._channel = channel
        self._watch: Watch | None = None
        self._buffers: dict[str, SharedBuffer] = {}
        self._leaves: dict[str, Leaf] = {}
        self._released: list[int] = []
        self._views: dict[int, tuple[Slot, torch.Tensor, int]] = {}
        self._dtypes: set[torch.dtype] = set()  # of every output so far
        self._has_compiled = False
        self._pid = os.getpid()
        self._forget_call()

    def _forget_call(self) -> None:
        self._given: list[torch.Tensor] = []
        self._arguments: list[Any] = []
        self._outputs: dict[str, torch.Tensor] = {}
        self._pass: Callable[[], Any] = list
        self._backward: Backward | None = None
        self._lineage: Lineage | None = None

    def reply(self, fields: _Fields) -> None:
        if os.getpid() != self._pid:  # the submission forked, and the child came back here too
            os._exit(0)
        observed = self._watch.observed if self._watch else {}
        self._channel.send(Reply(nonce=self.nonce, observed=observed, **fields).model_dump())

    def start(self, device: str, cache_bytes: int, arch: str | None, compiling: bool) -> _Fields:
        self._device, self._arch = DEVICES[device], arch
        torch.set_num_threads(1)
        self._device.open()
        self._stopwatch = create_stopwatch(self._device, cache_bytes)
        self._switches = speed_switches()
        # A GPU loads a kernel when it is first used, and the harness's own take some 50 ms.
        probe = torch.zeros(4 * _SAMPLE, device=self._device.torch_device)
        torch.equal(_sample(probe), _sample(probe))
        torch.equal(probe, probe.clone())
        if compiling:
            self.chores += [gc.freeze, import_compiler]
        return {}

    def load(
        self,
        problem: _Fields,
        settings: _Fields,
        source: str | None,
        known_names: list[str] | None,
        trained: Shapes,
        draws: str | None,
    ) -> _Fields:
        """Counts the buffers that were spared the cast, for not being among `known_names`."""
        self.settings = EvalSettings(**settings)
        apply_settings(self.settings)
        # A reference has no backend to say this, and Triton's default is a home that is read-only here.
        os.environ["TRITON_CACHE_DIR"] = str(jit_folder(Path.cwd()))
        if source is None:
            os.environ.update(inductor_environment(Path.cwd(), for_reference=True))
            self._forget_model()
        self._backend = None if source is None else BACKENDS[self.settings.backend]
        self._problem = load_problem(Problem(**problem))
        self._watch = self._watch or Watch(Path.cwd(), self._backend.packages if self._backend else ())
        self._class = load_model_class(self._problem, source, self.settings, self._arch, self._ask_for_build)
        self._draws = CachedWeights(Path(draws)) if draws else contextlib.nullcontext()
        self._model = self._construct()
        self._known_names, self._trained = known_names, trained
        spared = place(self._model, self.settings, known_names)
        self._forward: Callable[..., Any] = self._model
        self._watch.look()
        return {"count": spared}

    def use_compiler(self, wanted: bool) -> _Fields:
        self._forward = compile_baseline(self._model) if wanted else self._model
        self._has_compiled |= wanted
        return {}

    def unload(self) -> _Fields:
        """Before another problem's reference. Counts the global switches that this one has changed."""
        self._forget_model()
        del self._problem, self._class
        gc.collect()
        self._device.release()
        return {"count": sum(now != was for now, was in zip(speed_switches(), self._switches, strict=True))}

    def reconstruct(self, constants: list[tuple[float, int]], statistics: bool) -> _Fields:
        """A new model, whose constant weights are altered. Counts those that could not be."""
        settings = self.settings
        assert settings
        self._forget_call()
        del self._model, self._forward
        self._model, unaltered = construct_altered(
            self._construct, [(v, n) for v, n in constants], statistics
        )
        place(self._model, settings, self._known_names)
        self._forward = self._model
        return {"count": unaltered}

    def attach(self, role: str, size: int) -> _Fields:
        if role == "inputs":
            self._forget_call()
            self._views = {}
        if old := self._buffers.pop(role, None):
            old.close()
        self._buffers[role] = self._device.open_buffer(size, *self._channel.take_fds())
        return {}

    def adopt(self, slots: dict[str, _Fields]) -> _Fields:
        buffer = self._buffers.pop("weights")
        changed = adopt_weights(
            self._model, {n: Slot(**s).view(buffer, self._device.torch_device) for n, s in slots.items()}
        )
        buffer.close()
        return {"count": changed}

    def prepare(self, arguments: str, seed: int, output_sizes: list[int], cold: bool) -> _Fields:
        """All that can be done before the inputs' values are there."""
        assert self._watch and self.settings
        self._watch.look()
        apply_settings(self.settings)
        self._forget_call()
        self._device.poison(self._released or output_sizes)
        self._released = []
        inputs = unpack_arguments(arguments, self._input_at)
        self._given = tensors_in(inputs)
        if self.settings.with_backward:
            self._backward = Backward(self._model, inputs, self._trained)
            inputs = self._backward.inputs
        self._arguments = self._problem.adapted.call_arguments(self._model, inputs)
        self._pass = functools.partial(self._forward, *self._arguments)
        if self._backward:
            self._pass = functools.partial(self._backward.forward, self._pass)
        seed_everything(seed)
        self._stopwatch.prepare(cold)
        return {}

    def prepare_backward(self, seed: int, cold: bool) -> _Fields:
        """From here on, a call is the backward pass of the last one."""
        assert self._backward
        self._given, self._pass = self._backward.prepare(seed), self._backward.run
        self._stopwatch.prepare(cold)
        return {}

    def call(self) -> _Fields:
        output, read_us = self._stopwatch.measure(self._run)
        return self._hand_over(output) | {"time_us": read_us()}

    def untimed_call(self) -> _Fields:
        with self._device.poisoning_allocations():
            return self.call()

    def whole_call(self) -> _Fields:
        """From an idle device until it is idle again, on the host's clock."""
        self._stopwatch.flush()
        started = time.perf_counter()
        output = self._run()
        self._device.synchronize()
        time_us = (time.perf_counter() - started) * 1e6
        return self._hand_over(output) | {"time_us": time_us}

    def trace(self) -> _Fields:
        self._stopwatch.flush()
        output, trace = trace_pass(self._run, self._device, self._backend, self._model, self._arguments)
        return self._hand_over(output) | {"trace": trace}

    def follow(self) -> _Fields:
        """Buffers that are passed in for the output count as weights do: they hold nothing of the inputs."""
        if self._lineage is None:
            self._lineage = Lineage(
                [*weights_of(self._model).values(), *tensors_in(self._arguments)], self._dtypes
            )
        output, alone = self._lineage.follow(self._run, self._given)
        return self._hand_over(output) | {"torch_alone": alone}

    def deliver(self) -> _Fields:
        slots, size = lay_out_leaves(list(self._leaves.values()))
        buffer = self._buffers["outputs"]
        if size > buffer.size:
            return {"delivered": False}
        for path, slot in zip(self._leaves, slots, strict=True):
            if path in self._outputs:
                slot.write(buffer, self._device.torch_device, self._outputs[path])
        self._device.synchronize()
        return {"delivered": True}

    def look(self) -> _Fields:
        assert self._watch
        self._watch.look()
        if pinned := self._stopwatch.pinned_bytes():
            self._watch.observed["l2_pinning"] = f"set aside {pinned:,} bytes of L2 for persisting data"
        return {}

    def repeat(self, seconds: float) -> _Fields:
        """Calls back to back, for the energy meter."""
        started, count = time.perf_counter(), 0
        while time.perf_counter() - started < seconds:
            for _ in range(batch := min(count // 4 + 1, 256)):
                self._run()
            count += batch
            self._device.synchronize()
        return {"count": count, "time_us": (time.perf_counter() - started) * 1e6}

    def release(self) -> _Fields:
        self._outputs, self._backward = {}, None
        self._released = self._device.release()
        return {}

    def rest(self) -> _Fields:
        self._forget_call()
        self._views = {}
        while self._buffers:
            self._buffers.popitem()[1].close()
        self._device.release()
        return {}

    def _forget_model(self) -> None:
        self.rest()
        self._model = self._forward = torch.nn.Module()
        if self._has_compiled:
            torch.compiler.reset()
            self._has_compiled = False
            gc.collect()

    def _construct(self) -> torch.nn.Module:
        assert self.settings
        with self._draws:
            return construct(self._class, self._problem, self.settings)

    def _input_at(self, slot: Slot) -> torch.Tensor:
        """The same object as in the last call, marked as changed: what a static input buffer looks like.

        A submission that keeps a CUDA graph for each tensor would otherwise capture one in every call.
        """
        was, tensor, address = self._views.get(slot.offset, (None, None, 0))
        if tensor is None or was != slot or not slot.describes(tensor) or tensor.data_ptr() != address:
            tensor = slot.view(self._buffers["inputs"], self._device.torch_device)
            self._views[slot.offset] = (slot, tensor, tensor.data_ptr())
        torch.autograd.graph.increment_version(tensor)
        return tensor

    def _run(self) -> Any:
        watch: Any = self._watch
        watch.in_forward = True
        output = self._pass()
        watch.in_forward = False
        return output

    def _hand_over(self, output: object) -> _Fields:
        assert self._watch
        self._watch.look_for_threads()
        with ignoring_tensor_subclasses():
            self._leaves, self._outputs = split_output(output)
            early = [_sample(tensor) for tensor in self._outputs.values()]
            fields = self.deliver()
            if not all(map(torch.equal, early, map(_sample, self._outputs.values()))):
                self._watch.observed["late_output"] = "the output went on changing after forward returned"
        self._dtypes.update(tensor.dtype for tensor in self._outputs.values())
        strided = not all(tensor.is_contiguous() for tensor in self._outputs.values())
        return fields | {"leaves": self._leaves, "strided": strided}

    def _ask_for_build(self, request: _Fields) -> NoReturn:
        self.reply({"late_request": request})
        os._exit(0)


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of the bytes of a few elements from all over it."""
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg() or not tensor.numel():
        return torch.empty(0)
    flat = storable(tensor).view(-1)
    step = max(flat.numel() // _SAMPLE, 1)
    picked = flat[(flat.numel() - 1) % step :: step]
    return torch.empty(picked.shape, dtype=flat.dtype, device=flat.device).copy_(picked).view(torch.uint8)
