"""A runner's side of the conversation with the judge. Each request is one method of `Runner`."""

import contextlib
import functools
import gc
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import torch

from kernelsweep.evaluator.backends.backend import BACKENDS, Backend
from kernelsweep.evaluator.build.importing.intercept import extension_calls
from kernelsweep.evaluator.build.jit_cache import jit_folder
from kernelsweep.evaluator.build.meta_run.weights import CachedWeights
from kernelsweep.evaluator.devices import DEVICES
from kernelsweep.evaluator.devices.buffer import SharedBuffer
from kernelsweep.evaluator.devices.cpu import keep_freed_host_memory
from kernelsweep.evaluator.devices.gpu import pinned_cache_bytes
from kernelsweep.evaluator.devices.torch_internals import (
    free_cublas_workspaces,
    ignoring_tensor_subclasses,
    import_compiler,
)
from kernelsweep.evaluator.isolation import seccomp
from kernelsweep.evaluator.isolation.channel import Channel
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.runner.batch import Batch, DeviceBatch, HostBatch
from kernelsweep.evaluator.runner.fences import Fences
from kernelsweep.evaluator.runner.heap import Heap
from kernelsweep.evaluator.runner.lineage import Lineage
from kernelsweep.evaluator.runner.loading import LoadedModel, Submission, describe_raised
from kernelsweep.evaluator.runner.trace import (
    counting_extension_calls,
    expose_calls,
    returned_numbers,
    trace_pass,
)
from kernelsweep.evaluator.runner.watch import Watch, speed_switches, watched_places
from kernelsweep.evaluator.runner.weights import adopt_weights
from kernelsweep.evaluator.transfer.arena import Arena, BatchPlan
from kernelsweep.evaluator.transfer.backward import Backward, GradientLayout, Shapes
from kernelsweep.evaluator.transfer.chunks import checksum
from kernelsweep.evaluator.transfer.conditions import apply_settings, weights_of
from kernelsweep.evaluator.transfer.constant_weights import Altering, Constant
from kernelsweep.evaluator.transfer.messages import RunnerReply, WeightRules
from kernelsweep.evaluator.transfer.values import Leaf, Slot, lay_out_leaves, split_output, unpack_layout
from kernelsweep.problems import distributed_collectives
from kernelsweep.problems.loader import load_problem, seed_everything
from kernelsweep.problems.record import Problem
from kernelsweep.problems.tensors import tensors_in

_Fields = dict[str, Any]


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
        if runner.settings and runner.settings.device_kind.is_gpu:
            channel.stay_awake()


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """The garbage collector would add to a batch's time, and a graph that it frees would end a capture."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class Runner:
    """It holds a model for each workload that the judge has loaded, and calls the one that is selected."""

    def __init__(self, channel: Channel) -> None:
        self.nonce = ""
        self.settings: EvalSettings | None = None
        self.chores: list[Callable[[], object]] = []  # for after the reply, so that the judge need not wait
        self._channel = channel
        self._watch: Watch | None = None
        self._backend: Backend | None = None
        self._submission: Submission | None = None
        self._models: dict[int, LoadedModel] = {}
        self._buffers: dict[str, SharedBuffer] = {}
        self._arenas: list[
            Arena
        ] = []  # the last is in use, and earlier ones hold something that a model kept
        self._batch: Batch | None = None
        self._leaves: dict[str, Leaf] = {}
        self._released: list[int] = []
        self._views: dict[int, tuple[Slot, torch.Tensor, int]] = {}
        self._dtypes: set[torch.dtype] = set()  # of every output so far
        self._has_compiled = self._ran_own_code = False
        self._pid = os.getpid()
        self._forget_call()

    def _forget_call(self) -> None:
        self._given: list[torch.Tensor] = []
        self._arguments: list[Any] = []
        self._outputs: dict[str, torch.Tensor] = {}
        self._pass: Callable[[], Any] = list
        self._backward: Backward | None = None
        self._lineage: Lineage | None = None
        self._fences: Fences | None = None
        self._gradient_sums: list[int] = []
        batch, self._batch = self._batch, None
        if batch:
            batch.close()

    def reply(self, fields: _Fields) -> None:
        if os.getpid() != self._pid:  # the submission forked, and the child came back here too
            os._exit(0)
        observed, fds = self._watch.observed if self._watch else {}, fields.pop("fds", ())
        self._channel.send(RunnerReply(nonce=self.nonce, observed=observed, **fields).model_dump(), fds)

    def start(self, device: str, cache_bytes: int, arch: str | None, compiling: bool) -> _Fields:
        """On a CPU it hands over its own memory, to be read: the judge could not open that later."""
        self._device, self._arch = DEVICES[device], arch
        torch.set_num_threads(1)
        self._device.open()
        self._switches = speed_switches()
        self.chores.append(watched_places)
        if compiling:
            self.chores += [gc.freeze, import_compiler]
        if self._device.kind.is_gpu:
            # Made later, it could be cut from a freed block that a large output is about to need.
            self._sweep = self._device.cache_sweep(cache_bytes)
            self._heap, self._pinned_at_start = Heap(), pinned_cache_bytes()
            self.chores.append(self._load_kernels)
            return {}
        keep_freed_host_memory()
        return {"fds": [os.open("/proc/self/mem", os.O_RDONLY)]}

    def seal(self) -> _Fields:
        return {"sealed": seccomp.seal()}

    def load(
        self,
        key: int,
        keep: list[int],
        problem: _Fields,
        settings: _Fields,
        source: str | None,
        known_names: list[str] | None,
        trained: Shapes,
        draws: str | None,
        weight_rules: _Fields,
    ) -> _Fields:
        """With no source, the reference. Counts the buffers that were spared the cast to the precision."""
        self.settings = EvalSettings(**settings)
        apply_settings(self.settings)
        self._keep_only([each for each in keep if each != key])
        # A reference has no backend to say this, and Triton's default is a home that is read-only here.
        os.environ["TRITON_CACHE_DIR"] = str(jit_folder(Path.cwd()))
        distributed_collectives.use_device(self._device.torch_device)
        loaded = load_problem(Problem(**problem))
        self._watch = self._watch or Watch(Path.cwd())
        if source is None:
            model_class = loaded.model_class
        else:
            self._backend = BACKENDS[self.settings.backend]
            self._submission = self._submission or Submission(
                source, self.settings, self._arch, self._ask_for_build
            )
            model_class = self._submission.model_class(loaded)
        cached = CachedWeights(Path(draws)) if draws else contextlib.nullcontext()
        self._loaded = LoadedModel(
            loaded, model_class, self.settings, known_names, trained, cached, WeightRules(**weight_rules)
        )
        spared = self._loaded.build()
        self._models[key] = self._loaded
        self._watch.look()
        return {"count": spared}

    def select(self, key: int, keep: list[int]) -> _Fields:
        self._keep_only(keep)
        self._loaded = self._models[key]
        self.settings = self._loaded.settings
        return {}

    def use_compiler(self, wanted: bool) -> _Fields:
        self._forget_call()
        if wanted and self._has_compiled:  # or Dynamo would take another workload's sizes for dynamic ones
            torch.compiler.reset()
        self._loaded.use_compiler(wanted)
        self._has_compiled |= wanted
        return {}

    def unload(self) -> _Fields:
        """Before another problem's reference. Counts the global switches that this one has changed."""
        self._keep_only([])
        if self._has_compiled:
            torch.compiler.reset()
            self._has_compiled = False
        gc.collect()
        self.rest()
        return {"count": sum(now != was for now, was in zip(speed_switches(), self._switches, strict=True))}

    def reconstruct(
        self, constants: list[tuple[float, int, int]], buffers: list[str], signed: bool, apart: bool
    ) -> _Fields:
        self._forget_call()
        altering = Altering([Constant(*each) for each in constants], buffers, signed, apart)
        return {"names": self._loaded.build_altered(altering)}

    def attach(self, role: str, size: int) -> _Fields:
        if role == "inputs":
            self._forget_call()
            self._views = {}
        if old := self._buffers.pop(role, None):
            old.close()
        self._buffers[role] = self._device.open_buffer(size, *self._channel.take_fds())
        return {}

    def attach_arena(self, size: int, heap_start: int) -> _Fields:
        self._arenas.append(Arena(self._device.open_buffer(size, *self._channel.take_fds()), heap_start))
        return {}

    def close_arena(self) -> _Fields:
        self._forget_call()
        self._device.release()
        for arena in list(self._arenas):
            if not (self._device.kind.is_gpu and self._heap.is_in_use(arena)):
                self._arenas.remove(arena)
                del arena.memory
                arena.buffer.close()
        return {}

    def adopt(self, slots: dict[str, _Fields]) -> _Fields:
        buffer = self._buffers.pop("weights")
        given = {name: Slot(**slot).view(buffer, self._device.torch_device) for name, slot in slots.items()}
        changed = adopt_weights(self._loaded.model, given)
        self._loaded.weights.forget()
        buffer.close()
        return {"count": changed}

    def prepare(
        self,
        arguments: str,
        slots: list[_Fields],
        seed: int,
        output_sizes: list[int],
        sized: bool,
        fenced: bool,
    ) -> _Fields:
        """For a single call: all that can be done without the inputs' values."""
        self._start_afresh()
        self._loaded.weights.before_call()
        self._device.poison(self._released or output_sizes)
        self._released = []
        if sized:
            self._peak_bytes = self._device.watch_peak()
        self._given = [self._input_at(Slot(**slot)) for slot in slots]
        loaded, inputs = self._loaded, unpack_layout(arguments).filled(self._given)
        self._fences = Fences() if fenced else None
        if loaded.settings.with_backward:
            self._backward = Backward(loaded.model, inputs, loaded.trained)
            inputs = self._backward.inputs
        self._arguments = self._run(lambda: loaded.problem.adapted.call_arguments(loaded.model, inputs))
        self._pass = functools.partial(loaded.forward, *self._arguments)
        if self._backward:
            self._pass = functools.partial(self._backward.forward, self._pass)
        seed_everything(seed)
        return {}

    def prepare_backward(self, seed: int, layout: GradientLayout) -> _Fields:
        """From here on, a call is the backward pass of the last one."""
        assert self._backward
        self._given, self._pass = self._backward.prepare(seed, layout), self._backward.run
        self._gradient_sums = list(map(checksum, self._given))
        return {}

    def call(self) -> _Fields:
        looking = self._backend is not None and not self._ran_own_code
        with (
            self._device.poisoning_allocations(),
            counting_extension_calls(looking) as calls,
        ):
            output = self._run(self._pass)
        if looking and self._backend:
            operators = any(
                isinstance(each, str) for each in extension_calls.loaded.values()
            )  # their calls are not seen
            self._ran_own_code = operators or any((*calls, *self._backend.compiled_kernels().values()))
        overrun = self._fences.broken(output) if self._fences else None
        return self._hand_over(output) | {"ran_own_code": self._ran_own_code, "overrun": overrun}

    def prepare_and_call(self, **preparation: Any) -> _Fields:
        self.prepare(**preparation)
        return self.call()

    def peak(self) -> _Fields:
        """Counts the most bytes that the last call held, if it was `sized`."""
        return {"count": self._peak_bytes()}

    def trace(self) -> _Fields:
        if self._device.kind.is_gpu:
            self._sweep()
            self._device.synchronize()
        output, trace = trace_pass(
            self._pass, self._device, self._backend, self._loaded.model, self._arguments
        )
        return self._hand_over(output) | {"trace": trace}

    def follow(self, has_graphs: bool, uncaptured: bool) -> _Fields:
        """Buffers that are passed in for the output count as weights do: they hold nothing of the inputs."""
        if self._lineage is None:
            weights = weights_of(self._loaded.model).values()
            self._lineage = Lineage([*weights, *tensors_in(self._arguments)], self._dtypes, has_graphs)
        for extension in extension_calls.loaded.values():
            if isinstance(extension, ModuleType):
                expose_calls(extension)
        returned_numbers.clear()
        buffers = self._loaded.weights.buffers
        output, alone = self._lineage.follow(self._pass, self._given, lambda: buffers().values(), uncaptured)
        return self._hand_over(output) | {"torch_alone": None if alone and returned_numbers else alone}

    def deliver(self) -> _Fields:
        slots, size = lay_out_leaves(list(self._leaves.values()))
        buffer = self._buffers["outputs"]
        if size <= buffer.size:
            for path, slot in zip(self._leaves, slots, strict=True):
                if path in self._outputs:
                    slot.write(buffer, self._device.torch_device, self._outputs[path])
            self._device.synchronize()
        return {}

    def plan(self, plan: _Fields, idle: bool) -> _Fields:
        self._forget_call()
        if not idle:
            self._start_afresh()
        what = BatchPlan(**plan), self._arenas[-1], None if idle else self._loaded
        self._batch = DeviceBatch(*what, self._heap) if self._device.kind.is_gpu else HostBatch(*what)
        with _no_collection():
            self._batch.prepare()
        return {"timed_as": self._batch.timed_as}

    def batch(self, token: int, seed: int) -> _Fields:
        assert self._batch
        with _no_collection():
            self._batch.issue(token, seed, lambda: self.reply({}), self._channel.receive)
        return {}

    def describe(self, numbers: list[int]) -> _Fields:
        assert self._batch
        with ignoring_tensor_subclasses():
            return {"described": list(map(self._batch.describe, numbers))}

    def look(self) -> _Fields:
        assert self._watch
        self._watch.look()
        if changed := self._loaded.weights.changed():
            self._watch.observed["mutation"] = f"its weight {changed}"
        if self._device.kind.is_gpu and (pinned := pinned_cache_bytes()) != self._pinned_at_start:
            self._watch.observed["l2_pinning"] = f"set aside {pinned:,} bytes of L2 for persisting data"
        return {}

    def repeat(self, seconds: float) -> _Fields:
        """Calls back to back, for the energy meter."""
        started, count = time.perf_counter(), 0
        while time.perf_counter() - started < seconds:
            for _ in range(batch := min(count // 4 + 1, 256)):
                self._pass()
            count += batch
            self._device.synchronize()
        return {"count": count, "repeated_s": time.perf_counter() - started}

    def release(self) -> _Fields:
        self._outputs, self._backward = {}, None
        self._released = self._device.release()
        return {}

    def rest(self) -> _Fields:
        self._forget_call()
        self._views = {}
        while self._buffers:
            self._buffers.popitem()[1].close()
        if (
            self._device.kind.is_gpu and self._backend is None
        ):  # a submission's own graphs may point into them
            free_cublas_workspaces()
        return self.close_arena()

    def _keep_only(self, keys: list[int]) -> None:
        self._forget_call()
        vars(self).pop("_loaded", None)
        self._models = {key: self._models[key] for key in keys if key in self._models}

    def _start_afresh(self) -> None:
        """Notes what earlier calls did to the process, and undoes what it can."""
        assert self._watch
        self._watch.look()
        apply_settings(self._loaded.settings)
        self._forget_call()
        if self._device.kind.is_gpu:
            torch.cuda.set_stream(torch.cuda.default_stream())

    def _input_at(self, slot: Slot) -> torch.Tensor:
        """The same object as in the last call, marked as changed: what a static input buffer looks like."""
        was, tensor, address = self._views.get(slot.offset, (None, None, 0))
        if tensor is None or was != slot or not slot.describes(tensor) or tensor.data_ptr() != address:
            tensor = slot.view(self._buffers["inputs"], self._device.torch_device)
            self._views[slot.offset] = (slot, tensor, tensor.data_ptr())
        torch.autograd.graph.increment_version(tensor)
        return tensor

    def _load_kernels(self) -> None:
        """CUDA loads each at its first launch, which would add a tenth of a second to a submission's turn."""
        fences = Fences()
        for dtype in (torch.float32, torch.bfloat16):
            made = fences.around(
                functools.partial(torch.ones, 64, dtype=dtype, device=self._device.torch_device)
            )
            checksum(made)
            torch.equal(made, made.clone())
            fences.broken(made)

    def _run(self, function: Callable[[], Any]) -> Any:
        return self._fences.around(function) if self._fences else function()

    def _hand_over(self, output: object) -> _Fields:
        assert self._watch
        if self._gradient_sums and self._gradient_sums != list(map(checksum, self._given)):
            self._watch.observed["mutation"] = "an incoming gradient"
        with ignoring_tensor_subclasses():
            self._leaves, self._outputs = split_output(output)
            leaves, buffers = split_output(self._loaded.weights.buffers())
            self._leaves, self._outputs = self._leaves | leaves, self._outputs | buffers
            self.deliver()
        self._dtypes.update(tensor.dtype for tensor in self._outputs.values())
        return {"leaves": self._leaves}

    def _ask_for_build(self, request: _Fields) -> NoReturn:
        self.reply({"late_request": request})
        os._exit(0)
