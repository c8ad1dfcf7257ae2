"""The judge's clock: times one batch of a runner's calls, and believes nothing that the runner says.

It starts before the secret inputs are written, and stops once the outputs can no longer be improved. So work
that starts early or ends late is counted, or else the outputs are wrong.
"""

import abc
import math
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from kernelsweep.evaluator.devices import Device
from kernelsweep.evaluator.devices.cuda_driver import set_flag, wait_for_flag
from kernelsweep.evaluator.devices.torch_internals import spin_gpu
from kernelsweep.evaluator.judge.evidence import Writes
from kernelsweep.evaluator.judge.freezer import Freezer
from kernelsweep.evaluator.judge.runners import IMPOSSIBLE_OUTPUT, OWN_REPLY, RunnerFailed, RunnerHandle
from kernelsweep.evaluator.transfer.arena import Arena, BatchPlan, Pass

_SAMPLED_BYTES = 4096  # of each pass's outputs
_LEAD_CYCLES = 400_000  # the card spins this long first, so that it never waits for the judge's launches
_PROBING_SWEEPS, _FULL_BANDWIDTH, _WIPING_S = 8, 1.025, 1.0
_WAITED_SHARE = 0.05  # of a batch's time on a CPU; waiting longer than this for a core disturbs it


class Written(NamedTuple):
    """An input of a picked call that the reference changes. It is secured as an output is."""

    start: int  # in the arena
    size: int
    sampled: torch.Tensor  # offsets into it, at which the reference changes it


class Order(NamedTuple):
    """One batch."""

    plan: BatchPlan
    staged: Mapping[Pass, torch.Tensor]  # the bytes of each region
    seed: int  # of the runner's random state
    picked: Sequence[int]  # the calls whose outputs are taken, which the runner must not know
    most_bytes: int  # of one call's outputs
    cold: bool
    patience_s: float  # for the runner to queue its calls
    timeout_s: float
    in_place: bool = False  # there is no room for a copy of the outputs
    written: Sequence[Written] = ()


@dataclass
class Reading:
    spans_us: dict[Pass, float] = field(default_factory=dict)  # with the judge's own steps
    # Without them, or any wait for a core. It is only to steer by, since a runner can shift work out of it.
    rough_us: dict[Pass, float] = field(default_factory=dict)
    # The bytes of each picked call's outputs, in order. None if they are far too many.
    outputs: dict[int, list[torch.Tensor] | None] = field(default_factory=dict)
    written: list[torch.Tensor] = field(default_factory=list)  # the bytes of each of the order's
    late: bool = False  # they were not all there when the clock stopped
    blocked: bool = False  # the runner could not queue its calls before their inputs came
    disturbed: bool = False  # by other programs
    writes: Writes = ()  # what the judge wrote on each card, if that is not the order's staged bytes


class Clock(abc.ABC):
    """For one runner."""

    def __init__(self, runner: RunnerHandle, device: Device, sweep: Callable[[], object]) -> None:
        self.runner, self._device, self._sweep = runner, device, sweep
        self._arena: Arena | None = None

    @property
    def arena(self) -> Arena:
        assert self._arena
        return self._arena

    def reserve(self, inputs_end: int, heap_bytes: int, timeout_s: float) -> Arena:
        old = self._arena
        if old and old.heap_start >= inputs_end and old.buffer.size - old.heap_start >= heap_bytes:
            return old
        self.give_back(timeout_s)
        buffer = self._device.create_buffer(inputs_end + heap_bytes)
        self._arena = Arena(buffer, inputs_end)
        self.runner.ask("attach_arena", timeout_s, [buffer.fd], size=buffer.size, heap_start=inputs_end)
        return self._arena

    def give_back(self, timeout_s: float) -> None:
        if self._arena:
            self.close()
            self.runner.ask("close_arena", timeout_s)

    def close(self) -> None:
        arena, self._arena = self._arena, None
        if arena:
            arena.buffer.close()

    @abc.abstractmethod
    def read(self, order: Order) -> Reading:
        """The runner must have been given the order's plan. Raises RunnerFailed."""

    def _take(
        self, order: Order, tables: Mapping[Pass, torch.Tensor], take: Callable[[int, int], torch.Tensor]
    ) -> dict[int, list[torch.Tensor] | None]:
        """Each table holds the picked calls' rows."""
        rows, outputs = [table.tolist() for table in tables.values()], {}
        for at, number in enumerate(order.picked):
            entries = [entry for table in rows for entry in table[at]]
            if any(size < 0 for _, size in entries):
                raise self.runner.forgery(IMPOSSIBLE_OUTPUT)
            fits = sum(size for _, size in entries) <= order.most_bytes
            outputs[number] = [take(*entry) for entry in entries] if fits else None
        return outputs


class HostClock(Clock):
    """The runner is stopped whenever the clock is, so the judge's own steps need not be taken off."""

    def __init__(self, runner: RunnerHandle, device: Device, sweep: Callable[[], object]) -> None:
        super().__init__(runner, device, sweep)
        self._freezer = Freezer(runner.pid)

    def read(self, order: Order) -> Reading:
        self.runner.tell("batch", token=0, seed=order.seed)
        self.runner.hear(order.timeout_s)
        try:
            reading = self._read_stopped(order)
        except TimeoutError:
            raise RunnerFailed("timeout", "run", f"It did not return within {order.timeout_s:g} s.") from None
        finally:
            self._freezer.resume()
        self.runner.nudge()
        self.runner.hear(order.timeout_s)
        return reading

    def _read_stopped(self, order: Order) -> Reading:
        freezer, reading = self._freezer, Reading()
        freezer.stop(order.timeout_s)
        freezer.stop_strays()
        stopped, strayed = time.perf_counter(), False
        for name in order.plan.regions:
            self.write_inputs(order, name)
            if order.cold:
                self._sweep()
            self.runner.nudge()
            waited_us, used_us = freezer.waited_us(), freezer.used_us
            started = stopped if strayed or freezer.has_run() else time.perf_counter()
            freezer.resume()
            if not self.runner.has_spoken(order.timeout_s):
                raise TimeoutError
            freezer.stop(order.timeout_s)
            stopped = time.perf_counter()
            reading.spans_us[name] = span_us = (stopped - started) * 1e6
            waited_us, used_us = freezer.waited_us() - waited_us, freezer.used_us - used_us
            reading.rough_us[name] = max(span_us - waited_us, min(used_us, span_us))
            reading.disturbed |= reading.rough_us[name] < (1 - _WAITED_SHARE) * span_us
            strayed = freezer.stop_strays()
            self.hear_while_stopped(order)
        self.take_results(order, reading)
        if strayed or freezer.has_run():
            reading.spans_us[name] += (time.perf_counter() - stopped) * 1e6
        return reading

    def write_inputs(self, order: Order, name: Pass) -> None:
        staged = order.staged[name]
        self.arena.memory[order.plan.regions[name].start :][: len(staged)].copy_(staged)

    def take_results(self, order: Order, reading: Reading) -> None:
        arena, plan = self.arena, order.plan
        tables = {
            name: arena.table(name, plan.count, plan.outputs[name])[list(order.picked)]
            for name in plan.regions
        }
        reading.outputs = self._take(order, tables, self._read_memory)
        reading.written = [arena.memory[each.start :][: each.size].clone() for each in order.written]

    def hear_while_stopped(self, order: Order) -> None:
        """Its "done" is short, and came whole. Only an error can be long, and it may go on to finish that."""
        try:
            self.runner.hear(0)
        except RunnerFailed as failure:
            if failure.failure.status != "timeout":
                raise
            self._freezer.resume()
            self.runner.hear(order.timeout_s)
            raise self.runner.forgery(OWN_REPLY) from None

    def _read_memory(self, address: int, size: int) -> torch.Tensor:
        taken = torch.empty(size, dtype=torch.uint8)
        self.runner.read_memory(address, taken.numpy().data)
        return taken


class _Sample:
    """Secret bytes of the picked calls' outputs, copied on the card with no help from the host."""

    def __init__(self, arena: Arena, name: Pass, order: Order) -> None:
        plan, device = order.plan, arena.memory.device
        self._memory, self._table = arena.memory, arena.table(name, plan.count, plan.outputs[name])
        self._picked = torch.tensor(order.picked, device=device)
        each = max(_SAMPLED_BYTES // max(len(order.picked) * plan.outputs[name], 1), 8)
        shape = (len(order.picked), plan.outputs[name], each)
        secret = torch.Generator(device).manual_seed(secrets.randbits(63))
        self._shares = torch.rand(shape, generator=secret, dtype=torch.float64, device=device)
        # One gather serves both, so that the judge's own steps are the same with written inputs and without.
        outputs = torch.zeros(math.prod(shape), dtype=torch.int64, device=device)
        self._addresses = torch.cat([outputs, *(each.start + each.sampled for each in order.written)])
        self._of_outputs = self._addresses[: len(outputs)].view(shape)
        self.take()  # CUDA loads a kernel at its first launch, and would wait for the gate to do that

    def take(self) -> None:
        self.rows = self._table[self._picked]
        self.offsets = (self._shares * self.rows[..., 1:]).long()
        torch.clamp(self.offsets + self.rows[..., :1], 0, len(self._memory) - 1, out=self._of_outputs)
        taken, count = self._memory[self._addresses], self._of_outputs.numel()
        self.bytes, self.written_bytes = taken[:count].view_as(self._of_outputs), taken[count:]

    def differences(self, at: int, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        pairs = zip(outputs, self.offsets[at], self.bytes[at], strict=True)
        return [(output[offsets] != sampled).any() for output, offsets, sampled in pairs if len(output)]


class DeviceClock(Clock):
    """The judge's steps wait in its own stream, between events, so its host's speed does not matter.

    Contexts take turns on a card, and a runner's work can only add to the time of those steps.
    """

    _quickest_s = math.inf  # of the sweeps that probe the card's bandwidth, for all of a judge's clocks

    def __init__(self, runner: RunnerHandle, device: Device, sweep: Callable[[], object]) -> None:
        super().__init__(runner, device, sweep)
        self._other_stream = torch.cuda.Stream(priority=-1)  # so it shares no queue with the default one

    def read(self, order: Order) -> Reading:
        arena, token, reading = self.arena, secrets.randbits(31) + 1, Reading()
        samples = {name: _Sample(arena, name, order) for name in order.plan.regions}
        self._await_full_bandwidth()
        self.runner.tell("batch", token=token, seed=order.seed)
        reading.blocked = not self.runner.has_spoken(order.patience_s)
        events = self._queue(arena, order, token, samples)
        try:
            for _ in ("armed", "finished"):
                self.runner.hear(order.timeout_s)
        except BaseException:
            self.runner.kill()
            raise
        finally:
            self._wait_for(events[-1], arena, order, token)
        for at, name in enumerate(samples):
            start, gate, done, stop = events[3 * at : 3 * at + 4]
            reading.spans_us[name] = start.elapsed_time(stop) * 1000
            reading.rough_us[name] = gate.elapsed_time(done) * 1000
        tables = {name: sample.rows for name, sample in samples.items()}
        reading.outputs = self._take(order, tables, lambda start, size: self._copy(arena, start, size, order))
        reading.late = _differs(reading.outputs, samples, order.plan)
        if order.written:
            reading.written = [self._copy(arena, each.start, each.size, order) for each in order.written]
            now = [taken[each.sampled] for taken, each in zip(reading.written, order.written, strict=True)]
            reading.late |= not torch.equal(torch.cat(now), samples["forward"].written_bytes)
        reading.disturbed = self._device.is_busy()
        return reading

    def _await_full_bandwidth(self) -> None:
        """The driver wipes freed memory in the background, and meanwhile all else gets a tenth less."""

        def sweeps() -> None:
            for _ in range(_PROBING_SWEEPS):
                self._sweep()

        deadline = time.monotonic() + _WIPING_S
        while (took_s := self._device.time_s(sweeps)) > _FULL_BANDWIDTH * DeviceClock._quickest_s:
            if time.monotonic() > deadline:  # it is slow for another reason, so this is its pace now
                DeviceClock._quickest_s = took_s
        DeviceClock._quickest_s = min(DeviceClock._quickest_s, took_s)

    def _queue(
        self, arena: Arena, order: Order, token: int, samples: Mapping[Pass, _Sample]
    ) -> list[torch.cuda.Event]:
        """One pass's clock starts where the last one's stops, so no moment between them goes uncounted."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(1 + 3 * len(samples))]
        spans = [(s.view(torch.int64), order.plan.regions[name].start) for name, s in order.staged.items()]
        writes = [
            (source, arena.memory[start:][: source.nbytes].view(torch.int64)) for source, start in spans
        ]
        marks = iter(events)
        spin_gpu(_LEAD_CYCLES)
        next(marks).record()
        for (name, sample), (source, target) in zip(samples.items(), writes, strict=True):
            torch.bitwise_or(source, 0, out=target)  # a copy engine would run beside the runner's kernels
            if order.cold:
                self._sweep()
            next(marks).record()
            set_flag(arena.gate(name), token)
            wait_for_flag(arena.done(name), token)
            next(marks).record()
            sample.take()
            next(marks).record()
        return events

    def _wait_for(self, last: torch.cuda.Event, arena: Arena, order: Order, token: int) -> None:
        """A runner that has failed never says "done", so the judge says it, from another stream."""
        patience = time.monotonic() + 0.01
        while not last.query():
            if time.monotonic() > patience:
                for name in order.plan.regions:
                    set_flag(arena.done(name), token, self._other_stream.cuda_stream)
                time.sleep(0.001)
            if time.monotonic() > patience + order.timeout_s:  # it keeps clearing the flag
                self.runner.kill()

    def _copy(self, arena: Arena, start: int, size: int, order: Order) -> torch.Tensor:
        if size and not 0 <= start <= arena.buffer.size - size:
            raise self.runner.forgery(IMPOSSIBLE_OUTPUT)
        found = arena.memory[start : start + size] if size else arena.memory[:0]
        return found if order.in_place and start % 16 == 0 else found.clone()


def _differs(
    outputs: Mapping[int, list[torch.Tensor] | None], samples: Mapping[Pass, _Sample], plan: BatchPlan
) -> bool:
    """Whether the very bytes that will be compared are not those that were sampled."""
    found = []
    for at, taken in enumerate(outputs.values()):
        first = 0
        for name, sample in samples.items() if taken is not None else ():
            found += sample.differences(at, (taken or [])[first : first + plan.outputs[name]])
            first += plan.outputs[name]
    return bool(found) and bool(torch.stack(found).any())
