"""One model's batches at one workload: their layout, their secret inputs and the check of their outputs."""

import math
import secrets
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from kernelsweep.evaluator.judge.clock import Clock, Order, Reading, Written
from kernelsweep.evaluator.judge.compare import Comparison, Errors, Outputs
from kernelsweep.evaluator.judge.evidence import TimedBatch, Writes
from kernelsweep.evaluator.judge.inputs import derive
from kernelsweep.evaluator.judge.reference import Trial
from kernelsweep.evaluator.judge.reference import returned as returned_parts
from kernelsweep.evaluator.judge.runners import IMPOSSIBLE_OUTPUT, MISSING_OUTPUT
from kernelsweep.evaluator.judge.session import packed
from kernelsweep.evaluator.judge.verifier import Mismatch, Verifier
from kernelsweep.evaluator.records.verdict import TimedAs
from kernelsweep.evaluator.transfer.arena import (
    INPUTS_START,
    MOST_SPREAD,
    MOST_TABLE_ENTRIES,
    BatchPlan,
    Pass,
    Region,
    span_bytes,
)
from kernelsweep.evaluator.transfer.backward import normal_like
from kernelsweep.evaluator.transfer.chunks import same_bits
from kernelsweep.evaluator.transfer.messages import PlacedOutput
from kernelsweep.evaluator.transfer.values import DTYPES, GRADIENT, INPUT, bytes_of, lay_out, storable
from kernelsweep.problems.tensors import split_blocks

_MB = 1 << 20
_SPARE_HEAP, _LEAST_INPUTS = 256 * _MB, 64 * _MB
_BATCH_SHARE, _LARGE_SHARE = 0.08, 0.05  # of the device's memory
_IN_ORDER_S = 0.25  # for the reference to follow all of one batch's calls
_CHECKING_S = 0.05  # for it to check a sample of them
_HANG_S, _HANG_CALLS = 3, 10
_IDLE_READINGS = 5
_WITH_VALUES = ("tensor", "scalar")
_LINE_BYTES, _SAMPLED_LINES = 128, 4


class Way(NamedTuple):
    timed_as: TimedAs
    replicated: bool  # copies of the model take the calls in turn
    plain: bool = False  # nothing is asked of the model that a caller would not ask


class Batches:
    """It starts with one plain call, which shows what a call returns and how much memory it takes."""

    def __init__(self, verifier: Verifier, checks: int, heap_factor: int, memory: int, cache: int) -> None:
        """With no `checks`, the model is the reference: only the first batch of a plan gets new inputs."""
        self._verifier, self._session, self._checks = verifier, verifier.session, checks
        self._reference, self._heap_factor, self._cache = verifier.reference, heap_factor, cache
        traits, device = self._reference.traits, self._reference.device
        trial = verifier.fresh()
        started = time.perf_counter()
        call = verifier.call(trial, sized=True)
        self._call_s, started = time.perf_counter() - started, time.perf_counter()
        verifier.verify(trial, call.answer)
        self._check_s = min(time.perf_counter() - started, traits.call_s)  # either may have had a first use
        self._peak = min(self._session.ask("peak").count, memory)
        self._layout, blocks = split_blocks(trial.inputs)
        answer = returned_parts(call.answer)
        returned = {p: _meta(t) for p, t in answer.tensors.items() if answer.leaves[p].kind in _WITH_VALUES}
        self._output_bytes = sum(each.nbytes for each in returned.values())
        forward = {path: each for path, each in returned.items() if not path.startswith(GRADIENT)}
        self._outputs: dict[Pass, int] = {"forward": len(forward)}
        self._given: dict[Pass, list[torch.Tensor]] = {"forward": list(map(_meta, blocks))}
        self._gradient_paths: list[str] = []
        if self._reference.settings.with_backward:
            self._gradient_paths = [
                p for p, each in forward.items() if each.is_floating_point() or each.is_complex()
            ]
            self._outputs["backward"] = len(returned) - len(forward)
            self._given["backward"] = [forward[path] for path in self._gradient_paths]
        # A forward call leaves only its outputs behind, unless a backward pass is still to come.
        self._kept = max(self._output_bytes, self._peak if self._gradient_paths else 0)
        self._call_bytes = self._kept + sum(lay_out(each)[1] for each in self._given.values())
        self._in_order = traits.stateful or traits.draws_random
        self._is_large = traits.peak_bytes > _LARGE_SHARE * memory
        most = (
            device.most_calls,
            min(device.most_batch_bytes, _BATCH_SHARE * memory) / max(self._call_bytes, 1),
            MOST_TABLE_ENTRIES / max(len(returned), 1),
            _IN_ORDER_S / self._check_s if self._in_order else math.inf,
            # The reference's ranks start each call from one random state, and real ones only their first.
            1 if traits.draws_random and self._reference.ranks > 1 else math.inf,
        )
        self.most_calls = 1 << max(int(min(most)).bit_length() - 1, 0)

    @property
    def cached_bytes(self) -> int:
        """How much of the last-level cache one call's data fills."""
        return min(self._call_bytes + self._reference.weight_bytes, self._cache)

    def plan(self, way: Way, count: int) -> Way:
        """Returns the way that the runner has taken: a model that cannot be captured is queued."""
        reference, session = self._reference, self._session
        self.close()
        regions, start = {}, INPUTS_START
        for name, tensors in self._given.items():
            slots, size = lay_out(tensors)
            regions[name] = Region(start=start, stride=size, slots=slots)
            start += padded(size * count)
        # Other calls' inputs and outputs pass through the cache too, before a replica's turn comes again.
        enough = math.ceil(2 * self._cache / (reference.weight_bytes + self._call_bytes or 1))
        replicas = min(count, enough) if way.replicated else 1
        self._plan = BatchPlan(
            timed_as=way.timed_as,
            count=count,
            replicas=replicas,
            from_heap=not way.plain,
            rehearse=not reference.traits.stateful and (way.timed_as == "graph" or replicas > 1),
            arguments=packed(self._layout),
            regions=regions,
            gradient_paths=self._gradient_paths,
            outputs=self._outputs,
        )
        heap = self._heap_factor * int(1.1 * self._peak + 1.5 * (count - 1) * self._kept + _SPARE_HEAP)
        on_gpu, timeout_s = reference.device.kind.is_gpu, reference.settings.timeout_s
        arena = session.clock.reserve(_rounded(max(start, _LEAST_INPUTS)), heap * on_gpu, timeout_s)
        if self._plan.rehearse:
            self._verifier.evidence.calls += replicas + count * (way.timed_as == "graph")
            columns = regions["forward"].columns(arena.memory[INPUTS_START:], replicas)
            for column, tensor in zip(columns, split_blocks(self._verifier.fresh().inputs)[1], strict=True):
                storable(column).copy_(storable(tensor))
            reference.device.synchronize()
        started = time.perf_counter()
        taken = session.ask("plan", plan=self._plan.model_dump(), idle=False).timed_as
        self._patience_s = min(0.1 + 4 * (time.perf_counter() - started), 1.0)
        # A kernel that is at odds with a graph may hang, and the next way should not wait long for that.
        self._timeout_s = (
            timeout_s if way.plain else min(timeout_s, _HANG_S + _HANG_CALLS * count * self._call_s)
        )
        if self._is_large:
            session.ask("release")
        self._batches_made = 0
        return way._replace(timed_as="queued") if way.timed_as == "graph" and taken != "graph" else way

    def run(self, cold: bool = True) -> tuple[TimedBatch, bool]:
        """Also says whether the runner was blocked. Raises Mismatch."""
        plan, reference, seed = self._plan, self._reference, self._verifier.fresh_seed()
        traits = reference.traits
        checked = self._checks or traits.stateful or not self._batches_made
        if checked:
            self._stage(seed)
        wanted = max(min(self._checks, int(_CHECKING_S / self._check_s)), 1)
        picked = secrets.SystemRandom().sample(range(plan.count), min(wanted, plan.count))
        forward_seed = derive(seed, "forward")
        # What is written in place may be a few bytes of a cache, which only the reference can point out.
        ahead = self._expected(picked, forward_seed) if checked and traits.written else None
        order = Order(
            plan,
            self._staged,
            forward_seed,
            picked,
            most_bytes=2 * MOST_SPREAD * self._output_bytes + 16 * _MB,
            cold=cold,
            patience_s=self._patience_s,
            timeout_s=self._timeout_s,
            in_place=self._session.tight,
            written=[each for number in picked for each in self._written(number, ahead[number])]
            if ahead
            else (),
        )
        self._verifier.evidence.calls += plan.count
        reading = self._session.clock.read(order)
        self._batches_made += 1
        if checked:
            self._check(order, reading, ahead)
        return _summary(order, reading), reading.blocked

    def close(self) -> None:
        """A large problem has no room for one plan's memory beside another's, or beside a plain call's."""
        self._staged: dict[Pass, torch.Tensor] = {}
        self._columns: dict[Pass, list[torch.Tensor]] = {}
        if self._is_large:
            self._session.rest()
            self._reference.device.release()

    def _stage(self, seed: int) -> None:
        """In the judge's own memory. Padding is zeroed, since freed memory may hold expected answers."""
        plan, device = self._plan, self._reference.device.torch_device
        for name, region in plan.regions.items():
            if name not in self._staged:
                self._staged[name] = torch.zeros(
                    padded(region.stride * plan.count), dtype=torch.uint8, device=device
                )
        self._columns = {
            name: plan.regions[name].columns(each, plan.count) for name, each in self._staged.items()
        }
        self._verifier.prepared.inputs.write_timed(self._columns["forward"], plan.count, seed)
        for at, column in enumerate(self._columns.get("backward", ())):
            column.copy_(normal_like(column, derive(seed, "gradient", at)))

    def _trial(self, number: int, seed: int | None) -> Trial:
        inputs = self._layout.filled(self._plan.regions["forward"].blocks(self._staged["forward"], 0, number))
        given = (column[number] for column in self._columns.get("backward", ()))
        gradients = (
            dict(zip(self._gradient_paths, given, strict=True)) if "backward" in self._columns else None
        )
        return Trial(inputs, seed, gradients=gradients, with_buffers=False)

    def _expected(self, picked: Sequence[int], seed: int) -> dict[int, Outputs]:
        """A reference with state or random numbers makes every call, in order."""
        expected = {}
        for number in range(self._plan.count) if self._in_order else picked:
            answer = self._reference.answer(self._trial(number, None if number and self._in_order else seed))
            if number in picked:
                expected[number] = answer.copy() if self._in_order else answer
        return expected

    def _written(self, number: int, expected: Outputs) -> list[Written]:
        region, found = self._plan.regions["forward"], []
        for position in self._reference.traits.written:
            at = self._layout.owners[position]
            before, after = self._columns["forward"][at][number], expected.tensors[f"{INPUT}{position}"]
            start = region.start + number * region.stride + region.slots[at].offset
            found.append(Written(start, before.nbytes, _some_changes(bytes_of(before), bytes_of(after))))
        return found

    def _check(self, order: Order, reading: Reading, expected: dict[int, Outputs] | None) -> None:
        verifier = self._verifier
        if reading.late:
            verifier.evidence.late = True
            raise Mismatch(Comparison(Errors(), "Its output was not all there when the clock stopped."))
        described = self._session.ask("describe", numbers=order.picked).described
        if len(described) != len(order.picked):
            raise self._session.runner.forgery(MISSING_OUTPUT)
        if expected is None:
            expected = self._expected(order.picked, order.seed) if self._in_order else {}
        memory, count = self._session.clock.arena.memory, order.plan.count
        given = {name: each.columns(memory[each.start :], count) for name, each in order.plan.regions.items()}
        verifier.note_changes(self._layout, self._columns["forward"], given["forward"])
        if not all(map(same_bits, self._columns.get("backward", ()), given.get("backward", ()))):
            verifier.evidence.changed.add("an incoming gradient")
        for number, parts in zip(order.picked, described, strict=True):
            answer = self._assembled(parts, reading.outputs.pop(number))
            for position in self._reference.traits.written:
                like = expected[number].tensors[path := f"{INPUT}{position}"]
                block = reading.written.pop(0).view(like.dtype).as_strided(like.shape, like.stride())
                answer |= Outputs({path: expected[number].leaves[path]}, {path: block})
            verifier.verify(self._trial(number, order.seed), answer, expected.pop(number, None))

    def _assembled(self, parts: Mapping[str, PlacedOutput], taken: Sequence[torch.Tensor] | None) -> Outputs:
        """The runner says what the bytes are only after they were taken, so it cannot change them."""
        leaves = {path: part.leaf for path, part in parts.items()}
        strides = {path: part.strides for path, part in parts.items() if part.strides is not None}
        if taken is None or len(strides) != len(taken):
            said = "It returned far more, or other parts, than in its earlier calls."
            raise Mismatch(Comparison(Errors(), said, "wrong shape or type"))
        tensors = {}
        for (path, steps), data in zip(strides.items(), taken, strict=True):
            leaf = leaves[path]
            try:
                dtype = DTYPES[leaf.dtype]
                dense = math.prod(leaf.shape) * dtype.itemsize
                if (
                    len(data) != span_bytes(leaf.shape, steps, dtype.itemsize)
                    or len(data) > MOST_SPREAD * dense
                ):
                    raise ValueError
                tensors[path] = (
                    data.view(dtype).as_strided(leaf.shape, steps)
                    if dense
                    else data.new_empty(leaf.shape, dtype=dtype)
                )
            except (KeyError, RuntimeError, TypeError, ValueError):
                raise self._session.runner.forgery(IMPOSSIBLE_OUTPUT) from None
        if any(leaf.kind in _WITH_VALUES and path not in tensors for path, leaf in leaves.items()):
            raise self._session.runner.forgery(MISSING_OUTPUT)
        return Outputs(leaves, tensors)


def idle_batches(clock: Clock, writes: Writes, device: torch.device, timeout_s: float) -> list[TimedBatch]:
    """With a trusted runner that does next to nothing, so that they show the judge's own steps alone."""
    regions, start = {}, INPUTS_START
    for name, size in writes:
        regions[name] = Region(start=start, stride=size, slots=[])
        start += size
    plan = BatchPlan(
        timed_as="queued",
        count=1,
        replicas=1,
        from_heap=False,
        rehearse=False,
        arguments="",
        regions=regions,
        gradient_paths=[],
        outputs=dict.fromkeys(regions, 1),
    )
    arena = clock.reserve(_rounded(max(start, _LEAST_INPUTS)), 0, timeout_s)
    for name in regions:
        arena.table(name, 1, 1).zero_()
    clock.runner.ask("plan", timeout_s, plan=plan.model_dump(), idle=True)
    staged = {name: torch.empty(size, dtype=torch.uint8, device=device).random_() for name, size in writes}
    order = Order(plan, staged, 0, [0], most_bytes=0, cold=True, patience_s=timeout_s, timeout_s=timeout_s)
    batches = [_summary(order, clock.read(order)) for _ in range(_IDLE_READINGS)]
    clock.give_back(timeout_s)
    return batches


def _some_changes(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    """Offsets into a few secret lines of memory in which the two differ, and into the last one."""
    whole = len(before) // _LINE_BYTES * _LINE_BYTES
    words = [side[:whole].view(torch.int64).view(-1, _LINE_BYTES // 8) for side in (before, after)]
    changed = (words[0] != words[1]).any(1).nonzero().flatten()
    chosen = secrets.SystemRandom().sample(range(len(changed)), min(len(changed), _SAMPLED_LINES))
    lines = changed[chosen, None] * _LINE_BYTES + torch.arange(_LINE_BYTES, device=before.device)
    return torch.cat((lines.flatten(), torch.arange(whole, len(before), device=before.device)))


def _summary(order: Order, reading: Reading) -> TimedBatch:
    writes = reading.writes or tuple((name, len(staged)) for name, staged in order.staged.items())
    return TimedBatch(order.plan.count, reading.spans_us, reading.rough_us, writes, reading.disturbed)


def padded(size: int) -> int:
    """To one of a few sizes, since the cost of writing each has to be measured."""
    return max(1 << (size - 1).bit_length(), 4 * _MB) if size <= _LEAST_INPUTS else _rounded(size)


def _rounded(size: int) -> int:
    return math.ceil(size / _LEAST_INPUTS) * _LEAST_INPUTS


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor, device="meta")
