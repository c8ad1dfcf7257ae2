"""One model in one runner: hands it inputs, has it called, and takes its answer back as raw bytes."""

import dataclasses
import pickle
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kernelsweep.evaluator.build.cache import weights_cache
from kernelsweep.evaluator.build.meta_run.weights import MIN_CACHED_BYTES
from kernelsweep.evaluator.devices.buffer import SharedBuffer
from kernelsweep.evaluator.judge.chunks import same_bits
from kernelsweep.evaluator.judge.compare import Outputs
from kernelsweep.evaluator.judge.evidence import Series, all_known
from kernelsweep.evaluator.judge.inputs import Trial
from kernelsweep.evaluator.judge.reference import Reference
from kernelsweep.evaluator.judge.runners import RunnerHandle
from kernelsweep.evaluator.records.base import BadProblem
from kernelsweep.evaluator.transfer.backward import trained_shapes
from kernelsweep.evaluator.transfer.conditions import weights_of
from kernelsweep.evaluator.transfer.messages import Reply, Trace
from kernelsweep.evaluator.transfer.values import Slot, copy_of, lay_out, lay_out_leaves, pack_arguments
from kernelsweep.problems.tensors import tensors_in

# An output this many times the reference's usual size is wrong whatever it holds, and is not fetched.
_MOST_GROWTH = 64


@dataclass(frozen=True)
class CallResult:
    reply: Reply
    answer: Outputs  # without tensors, if they were too large to fetch
    wall_us: float  # on the judge's clock, from when the inputs were in place until the answer was
    waited_us: float  # the part of that spent waiting for a core
    changed_inputs: Sequence[int] = ()  # positions among the input tensors
    backward_us: float | None = None  # the backward pass's part of the reply's time

    def without_answer(self) -> "CallResult":
        """Its tensors must be freed before the next call's are made."""
        return dataclasses.replace(self, answer=Outputs({}, {}))

    def add_to(self, series: Series) -> None:
        series.times_us.append(self.reply.time_us)
        series.walls_us.append(self.wall_us)
        series.waits_us.append(self.waited_us)
        if self.backward_us is not None:
            series.backward_us.append(self.backward_us)
        series.strided |= self.reply.strided


class Session:
    """When `tight`, the two processes take turns with the device's memory instead of each keeping its own."""

    def __init__(
        self, runner: RunnerHandle, reference: Reference, tight: bool, sweep: torch.Tensor | None
    ) -> None:
        self.runner, self.reference = runner, reference
        self._device = reference.device
        self._tight, self._sweep = tight, sweep
        self._buffers: dict[str, SharedBuffer] = {}

    def ask(self, method: str, *fds: int, **arguments: object) -> Reply:
        self._give_way()
        return self.runner.ask(method, self.reference.settings.timeout_s, fds, **arguments)

    def load(self, source: str | None, cast_all: bool = False) -> int:
        """Returns how many buffers were spared the cast to the precision, since the reference lacks them."""
        names = None if cast_all else list(weights_of(self.reference.model))
        problem, settings = self.reference.problem.model_dump(), dataclasses.asdict(self.reference.settings)
        return self.ask(
            "load",
            problem=problem,
            settings=settings,
            source=source,
            known_names=names,
            trained=trained_shapes(self.reference.model),
            draws=str(weights_cache().path("")) if self.reference.weight_bytes >= MIN_CACHED_BYTES else None,
        ).count

    def give_weights(self) -> int:
        """Returns how many of the model's weights the seed alone had not made equal to the reference's."""
        weights = weights_of(self.reference.model)
        if not weights:
            return 0
        slots, size = lay_out(list(weights.values()))
        self._reserve("weights", size)
        self._write("weights", slots, list(weights.values()))
        reply = self.ask(
            "adopt", slots={name: slot.model_dump() for name, slot in zip(weights, slots, strict=True)}
        )
        self._buffers.pop("weights").close()
        return reply.count

    def call(self, trial: Trial, method: str = "call", cold: bool = True) -> CallResult:
        """Flushing a CPU's caches is slow, so a call whose time is not used leaves `cold` off."""
        tensors, sizes = tensors_in(trial.inputs), self.reference.traits.output_sizes
        slots, size = lay_out(tensors)
        self._give_way()
        self._reserve("inputs", size)
        self._reserve("outputs", sum(sizes) + 1024 * len(sizes))
        self.ask("prepare", arguments=_packed(trial, slots), seed=trial.seed, output_sizes=sizes, cold=cold)
        shared = self._write("inputs", slots, tensors)
        passes = {"forward": self._run_pass(method, cold)}
        if self.reference.settings.with_backward:
            self.ask("prepare_backward", seed=trial.seed, cold=cold)
            passes["backward"] = self._run_pass(method, cold)
        if self._tight:
            self.ask("release")
        watched = (at for at in range(len(tensors)) if at not in self.reference.traits.mutated)
        changed = [at for at in watched if not same_bits(tensors[at], shared[at])]
        return dataclasses.replace(_joined(passes, self.reference.settings.passes), changed_inputs=changed)

    def _run_pass(self, method: str, cold: bool) -> CallResult:
        if cold and self._sweep is not None:
            self._sweep.add_(1)
        waited_us, started = self.runner.waited_us(), time.perf_counter()
        reply = self.ask(method)
        wall_us = (time.perf_counter() - started) * 1e6
        waited_us = max(self.runner.waited_us() - waited_us, 0)
        return CallResult(reply, self._fetch(reply), wall_us, waited_us)

    def rest(self) -> None:
        """It keeps its model, and gives all other memory back until the next call."""
        self.ask("rest")
        self.runner.renew()
        self.close()

    def close(self) -> None:
        while self._buffers:
            self._buffers.popitem()[1].close()

    def _give_way(self) -> None:
        if self._tight:
            self._device.release()

    def _reserve(self, role: str, size: int) -> None:
        if role in self._buffers and self._buffers[role].size >= size:
            return
        if old := self._buffers.pop(role, None):
            old.close()
        buffer = self._buffers[role] = self._device.create_buffer(size)
        self.ask("attach", buffer.fd, role=role, size=buffer.size)

    def _write(self, role: str, slots: list[Slot], tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        views = [
            slot.write(self._buffers[role], self._device.torch_device, t)
            for slot, t in zip(slots, tensors, strict=True)
        ]
        self._device.synchronize()
        return views

    def _fetch(self, reply: Reply) -> Outputs:
        try:
            slots, size = lay_out_leaves(list(reply.leaves.values()))
        except (KeyError, RuntimeError, TypeError):
            raise self.runner.forgery("described an output that cannot exist") from None
        if size > self._buffers["outputs"].size:
            if size > _MOST_GROWTH * self._buffers["outputs"].size:
                return Outputs(reply.leaves, {})
            self._reserve("outputs", size)
            self.ask("deliver")
        views = (slot.view(self._buffers["outputs"], self._device.torch_device) for slot in slots)
        # A copy, where there is room for one, so that the runner cannot improve its answer later.
        in_place = self._tight and not self.reference.settings.with_backward
        tensors = {
            path: view if in_place else copy_of(view) for path, view in zip(reply.leaves, views, strict=True)
        }
        self._device.synchronize()  # or the runner's next pass could overwrite what is still to be copied
        return Outputs(reply.leaves, tensors)


def _joined(passes: dict[str, CallResult], timed: Sequence[str]) -> CallResult:
    """A forward call and its backward pass as one call. Only the timed passes give it times and launches."""
    if "backward" not in passes:
        return passes["forward"]
    parts = [passes[name] for name in timed]
    traces = {name: trace for name in timed if (trace := passes[name].reply.trace)}
    alone = [part.reply.torch_alone for part in parts]
    reply = Reply(
        nonce="",
        time_us=sum(part.reply.time_us for part in parts),
        strided=any(part.reply.strided for part in parts),
        trace=joined_trace(traces) if len(traces) == len(timed) else None,
        torch_alone=all_known(alone),
    )
    return CallResult(
        reply,
        passes["forward"].answer | passes["backward"].answer,
        wall_us=sum(part.wall_us for part in parts),
        waited_us=sum(part.waited_us for part in parts),
        backward_us=passes["backward"].reply.time_us,
    )


def joined_trace(traces: dict[str, Trace]) -> Trace:
    """Of the passes, in their order. The last trace knows every kernel that has been compiled."""
    every = traces.values()
    activities = [
        activity.model_copy(update={"backward": name == "backward"})
        for name, trace in traces.items()
        for activity in trace.activities
    ]
    joined = {
        "activities": activities,
        "complete": all(trace.complete for trace in every),
        "operators": sorted({name for trace in every for name in trace.operators}),
        "low_precision": sorted({name for trace in every for name in trace.low_precision}),
        "peak_bytes": max(trace.peak_bytes for trace in every),
    }
    return list(every)[-1].model_copy(update=joined)


def _packed(trial: Trial, slots: list[Slot]) -> str:
    try:
        return pack_arguments(trial.inputs, slots)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise BadProblem(
            f"get_inputs() returns something that cannot be sent to another process: {error}"
        ) from error
