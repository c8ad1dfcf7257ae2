"""The models in one runner: hands them inputs, has them called, and takes their answers back as raw bytes."""

import dataclasses
import pickle
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelsweep.evaluator.build.cache import weights_cache
from kernelsweep.evaluator.build.meta_run.weights import MIN_CACHED_BYTES
from kernelsweep.evaluator.devices import Device
from kernelsweep.evaluator.devices.buffer import SharedBuffer
from kernelsweep.evaluator.judge.clock import Clock
from kernelsweep.evaluator.judge.compare import Outputs
from kernelsweep.evaluator.judge.evidence import all_known
from kernelsweep.evaluator.judge.reference import Reference, Trial, written_inputs
from kernelsweep.evaluator.judge.runners import IMPOSSIBLE_OUTPUT, RunnerHandle
from kernelsweep.evaluator.records.base import BadProblem
from kernelsweep.evaluator.transfer.backward import trained_shapes
from kernelsweep.evaluator.transfer.conditions import weights_of
from kernelsweep.evaluator.transfer.constant_weights import Constant
from kernelsweep.evaluator.transfer.messages import RunnerReply, Trace
from kernelsweep.evaluator.transfer.values import Slot, copy_of, lay_out, lay_out_leaves, pack_layout
from kernelsweep.problems.tensors import Layout, split_blocks

# An output this many times the reference's usual size is wrong whatever it holds, and is not fetched.
_MOST_GROWTH = 64
_HOUSEKEEPING_S = 120.0
_GAP_BYTE = 0x3C  # fills the memory beside the inputs. It is a small number in every floating type


@dataclass(frozen=True)
class CallResult:
    reply: RunnerReply
    answer: Outputs  # without tensors, if they were too large to fetch
    blocks_after: Sequence[torch.Tensor] = ()  # the runner's own inputs, until its next call
    overrun: bool = False  # it wrote beside one of them


class Session:
    """The runner holds a model for each reference that it was given, for as long as the judge holds that."""

    def __init__(
        self, runner: RunnerHandle, device: Device, clock: Clock, is_tight: Callable[[Reference], bool]
    ) -> None:
        self.runner, self.clock, self._device, self._is_tight = runner, clock, device, is_tight
        self.tight = (
            False  # the two processes take turns with the device's memory, instead of each keeping its own
        )
        self._references: weakref.WeakValueDictionary[int, Reference] = weakref.WeakValueDictionary()
        self._weight_bytes: dict[int, int] = {}  # of the models that the runner holds
        self._key: int | None = None
        self._timeout_s = _HOUSEKEEPING_S
        self._buffers: dict[str, SharedBuffer] = {}

    @property
    def reference(self) -> Reference:
        assert self._key is not None
        return self._references[self._key]

    @property
    def weight_bytes(self) -> int:
        return sum(self._weight_bytes.values())

    def ask(self, method: str, *fds: int, **arguments: object) -> RunnerReply:
        self._give_way()
        return self.runner.ask(method, self._timeout_s, fds, **arguments)

    def select(self, reference: Reference) -> bool:
        """Turns to the model that goes with it. False if the runner holds none."""
        if reference.key not in self._weight_bytes:
            return False
        was = self._key
        keep = self._turn_to(reference)
        if was != reference.key:
            self.ask("select", key=reference.key, keep=keep)
        return True

    def load(self, reference: Reference, source: str | None, cast_all: bool = False) -> int:
        """A new model, with the reference rewound to match. Counts the buffers that were spared the cast."""
        keep = self._turn_to(reference)
        rules = reference.traits.weight_rules
        reference.rewind()
        spared = self.ask(
            "load",
            key=reference.key,
            keep=keep,
            problem=reference.problem.model_dump(),
            settings=dataclasses.asdict(reference.settings),
            source=source,
            known_names=None if cast_all else list(weights_of(reference.model)),
            trained=trained_shapes(reference.model),
            draws=str(weights_cache().path("")) if reference.weight_bytes >= MIN_CACHED_BYTES else None,
            weight_rules=rules.model_dump(),
        ).count
        self._weight_bytes[reference.key] = reference.weight_bytes
        return spared

    def unload(self) -> int:
        """Drops every model, and counts torch's global switches that they have changed."""
        self._weight_bytes, self._key = {}, None
        self.close()
        return self.ask("unload").count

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

    def reconstruct(
        self, constants: Sequence[Constant], buffers: Sequence[str], signed: bool, apart: bool
    ) -> list[str]:
        """A new model, in which weights that start as one of these constants are altered. Names those."""
        return self.ask("reconstruct", constants=constants, buffers=buffers, signed=signed, apart=apart).names

    def call(
        self, trial: Trial, method: str = "call", sized: bool = False, fenced: bool = False, **options: object
    ) -> CallResult:
        """After a `sized` call the runner can be asked for its peak. `options` are the method's."""
        (layout, blocks), traits = split_blocks(trial.inputs), self.reference.traits
        slots, size = lay_out(blocks)
        self._give_way()
        self._reserve("inputs", size)
        _, buffer_bytes = lay_out_leaves(list(traits.weight_rules.changing.values()))
        self._reserve("outputs", sum(traits.output_sizes) + 2048 * len(traits.output_sizes) + buffer_bytes)
        preparation: dict[str, Any] = {
            "arguments": packed(layout),
            "slots": [slot.model_dump() for slot in slots],
            "seed": trial.seed,
            "output_sizes": traits.output_sizes,
            "sized": sized,
            "fenced": fenced,
        }
        if method == "call":  # one request, and so one turn on the card
            first, arguments = "prepare_and_call", preparation
        else:  # a watched call must not see its inputs early
            self.ask("prepare", **preparation)
            first, arguments = method, options
        gaps = self._filled_gaps(slots, size)
        shared = self._write("inputs", slots, blocks)
        passes = {"forward": self._run_pass(first, arguments)}
        if self.reference.settings.with_backward:
            self.ask("prepare_backward", seed=trial.seed, layout=trial.gradient_layout)
            passes["backward"] = self._run_pass(method, options)
        if self.tight:
            self.ask("release")
        joined = _joined(passes, self.reference.settings.passes)
        written = written_inputs(layout.filled(shared) if traits.written else [], traits.written)
        answer = joined.answer | (written if self.tight else written.copy())
        return CallResult(joined.reply, answer, shared, overrun=bool((torch.cat(gaps) != _GAP_BYTE).any()))

    def rest(self) -> None:
        """It keeps its models, and gives all other memory back until the next call."""
        self.close()
        self.ask("rest")

    def close(self) -> None:
        self.clock.close()
        while self._buffers:
            self._buffers.popitem()[1].close()

    def _turn_to(self, reference: Reference) -> list[int]:
        """Returns the keys of the models that are still wanted. Each step has the whole time limit again."""
        self._key, self._references[reference.key] = reference.key, reference
        self.tight, self._timeout_s = self._is_tight(reference), reference.settings.timeout_s
        self._weight_bytes = {
            key: size for key, size in self._weight_bytes.items() if key in self._references
        }
        self.runner.renew()
        return list(self._weight_bytes)

    def _filled_gaps(self, slots: Sequence[Slot], size: int) -> list[torch.Tensor]:
        memory = self._buffers["inputs"].bytes_at(0, size)
        starts = [0, *(slot.offset + slot.nbytes for slot in slots)]
        ends = [*(slot.offset for slot in slots), size]
        return [memory[start:end].fill_(_GAP_BYTE) for start, end in zip(starts, ends, strict=True)]

    def _run_pass(self, method: str, options: Mapping[str, Any]) -> CallResult:
        reply = self.ask(method, **options)
        return CallResult(reply, self._fetch(reply))

    def _give_way(self) -> None:
        if self.tight:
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
            slot.write(self._buffers[role], self._device.torch_device, t.to(self._device.torch_device))
            for slot, t in zip(slots, tensors, strict=True)
        ]
        self._device.synchronize()
        return views

    def _fetch(self, reply: RunnerReply) -> Outputs:
        try:
            slots, size = lay_out_leaves(list(reply.leaves.values()))
        except (KeyError, RuntimeError, TypeError):
            raise self.runner.forgery(IMPOSSIBLE_OUTPUT) from None
        if size > self._buffers["outputs"].size:
            if size > _MOST_GROWTH * self._buffers["outputs"].size:
                return Outputs(reply.leaves, {})
            self._reserve("outputs", size)
            self.ask("deliver")
        views = (slot.view(self._buffers["outputs"], self._device.torch_device) for slot in slots)
        # A copy, where there is room for one, so that the runner cannot improve its answer later.
        in_place = self.tight and not self.reference.settings.with_backward
        tensors = {
            path: view if in_place else copy_of(view) for path, view in zip(reply.leaves, views, strict=True)
        }
        self._device.synchronize()  # or the runner's next pass could overwrite what is still to be copied
        return Outputs(reply.leaves, tensors)


def _joined(passes: dict[str, CallResult], timed: Sequence[str]) -> CallResult:
    """A forward call and its backward pass as one call. Only the timed passes give it launches."""
    if "backward" not in passes:
        return passes["forward"]
    traces = {name: trace for name in timed if (trace := passes[name].reply.trace)}
    reply = RunnerReply(
        nonce="",
        ran_own_code=passes["backward"].reply.ran_own_code,
        trace=joined_trace(traces) if len(traces) == len(timed) else None,
        torch_alone=all_known([passes[name].reply.torch_alone for name in timed]),
        overrun=passes["forward"].reply.overrun or passes["backward"].reply.overrun,
    )
    return CallResult(reply, passes["forward"].answer | passes["backward"].answer)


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


def packed(layout: Layout) -> str:
    try:
        return pack_layout(layout)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise BadProblem(
            f"get_inputs() returns something that cannot be sent to another process: {error}"
        ) from error
