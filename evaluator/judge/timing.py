"""How many batches a model gets, of how many calls, issued in which way. The same for both sides."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kernelsweep.evaluator.devices import Device
from kernelsweep.evaluator.judge.batches import Batches, Way, idle_batches
from kernelsweep.evaluator.judge.evidence import Readings, TimedBatch, Timing, Writes
from kernelsweep.evaluator.judge.reference import Trial
from kernelsweep.evaluator.judge.runners import RunnerFailed, RunnerKilled, RunnerOutOfMemory
from kernelsweep.evaluator.judge.state import JudgeState
from kernelsweep.evaluator.judge.verifier import Mismatch, Verifier
from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.transfer.arena import Pass


class Goal(NamedTuple):
    margin: float  # half the width of a 95% interval, as a share of the time, at which timing stops
    fewest: int  # batches
    checks: int  # calls of each batch whose outputs are compared; none for the reference
    loop_calls: int = 128  # the most in a batch that is timed end to end; none for no such time

    def for_one_of(self, count: int) -> "Goal":
        """What each of so many workloads needs, for their geometric mean to meet this goal."""
        root = math.sqrt(count)
        if count == 1:
            return self
        return Goal(self.margin * root, FEWEST, math.ceil(self.checks / root), self.loop_calls // 4)


FEWEST, _TRIES, _MOST = 3, 8, 25
FINAL, TOOL = Goal(0.005, 5, 8), Goal(0.01, FEWEST, 4)

# How long a batch should last. The clock is good to 2 us on a card, and a host takes 0.2 ms to get going.
_BATCH_US, _LOOP_BATCH_US, _LONG_ENOUGH = 1000, 6000, 0.7
_SLOW_CALL_US = 100_000  # three such calls are enough
_LONG_CALL_US = 10_000  # several of a scheduler's time slices
_FINEST_US = 0.02  # no interval for one call is asked to be narrower
_MOST_LONE_CALLS = 10
# What a call can take by itself beyond its time in a batch: for the card to get going, for a loop's host to
# do so, and on a CPU for a stopped process.
_IDLE_CARD_US, _COLD_HOST_US, _COLD_PROCESS_US = 4, 250, 1000
_MODEST_GB_S = 500  # for a card that does not tell its bandwidth
_HEAP_FACTORS = (1, 2, 8)
_RESAMPLES = 2000
_MOST_DISTURBED = 0.25  # of the batches; the median is safe from fewer
_HELD_UP = 1.1  # times the quickest
_RETRIES, _PATIENCE_S = 2, 3.0
_QUIET_LOOKS, _LOOK_EVERY_S = 5, 0.02
_LEAST_WRITE: Writes = (("forward", 4 << 20),)


def time_model(
    state: JudgeState,
    verifier_for: Callable[[], Verifier],
    drop_runner: Callable[[], None],
    goal: Goal,
    patient: bool = True,
) -> Readings:
    """In the best way that the model allows. Raises Mismatch or RunnerFailed only for plain calls.

    Graphs, queues, replicas and the arena's heap are our doing, and a sound model can be at odds with them,
    as when it counts its calls on the host. So a failure there only leads to the next way, unless it comes
    again in single calls.
    """
    reference = verifier_for().reference
    on_gpu, stateless = reference.device.kind.is_gpu, not reference.traits.stateful
    copies = [True] * (stateless and reference.weight_bytes > 0) + [False]
    if on_gpu:
        ways = [Way("graph", each) for each in copies if stateless] + [Way("queued", each) for each in copies]
    else:
        ways = [Way("loop", each) for each in copies if each]
    ways.append(Way("loop", replicated=False, plain=True))
    factors = list(_HEAP_FACTORS)
    while True:
        verifier = verifier_for()
        timer, evidence = _Timer(state, verifier, goal, ways[0], factors[0]), verifier.evidence
        try:
            return timer.time(patient)
        except (Mismatch, RunnerFailed) as failure:
            if isinstance(failure, RunnerKilled) or not timer.has_begun:
                raise
            if isinstance(failure, RunnerOutOfMemory) and len(factors) > 1:
                del factors[0]
            elif not (ways := ways[ways.index(timer.way) + 1 :]):
                raise
            evidence.stale = evidence.late = False
            failed_on = failure.trial if isinstance(failure, Mismatch) else None
        del timer
        drop_runner()
        calls, evidence.calls = evidence.calls, 0
        _call_singly(verifier_for(), calls, failed_on)
        del failed_on


def _call_singly(verifier: Verifier, calls: int, failed_on: Trial | None) -> None:
    """Takes a new runner as far as the old one came, since a fault may need that many calls to show."""
    for number in range(1, calls + 1):
        again = failed_on if number in (1, calls) else None
        trial = dataclasses.replace(again, gradients=None) if again else verifier.fresh()
        verifier.verify(trial, verifier.call(trial).answer)
        del trial


class _Timer:
    def __init__(self, state: JudgeState, verifier: Verifier, goal: Goal, way: Way, heap_factor: int) -> None:
        self._state, self._verifier, self._goal, self._heap_factor = state, verifier, goal, heap_factor
        self._settings, self._device = verifier.reference.settings, state.device
        self.way = way  # the one that was asked for, or the next if a capture has failed
        self._taken = self._planned = way
        self._turn_us = turn_us(state, self._settings)
        self.has_begun = False

    def time(self, patient: bool) -> Readings:
        info = self._state.info
        self._batches = Batches(
            self._verifier, self._goal.checks, self._heap_factor, info.memory_bytes, info.cache_bytes
        )
        self.has_begun = True
        readings = self._time_once()
        for _ in range(_RETRIES if patient else 0):
            if not (readings.busy and _falls_quiet(self._device)):
                break
            readings = self._time_once()
        self._batches.close()
        return readings

    def _time_once(self) -> Readings:
        neighbours, goal = self._state.watch_neighbours(), self._goal
        self._plan(self._taken, 1)
        lone = [self._run()]
        batches = self._series(lone[0])
        self._taken = self._planned
        readings = Readings(self._taken.timed_as, _undisturbed(batches), self._least_us(lone, batches))
        if goal.loop_calls and self._taken.timed_as != "loop":
            call_us = self._call_us(batches)
            count = min(_power_of_two(_LOOP_BATCH_US / call_us), goal.loop_calls, self._batches.most_calls)
            self._plan(self._taken._replace(timed_as="loop"), count)
            readings.in_a_loop = [
                self._run() for _ in range(1 if call_us > _SLOW_CALL_US else goal.fewest - 2)
            ]
        readings.shared = neighbours()
        disturbed = statistics.fmean(batch.disturbed for batch in batches) > _MOST_DISTURBED
        readings.busy = self._device.kind.is_gpu and readings.shared is not False and disturbed
        return readings

    def _plan(self, way: Way, count: int) -> None:
        self._planned = way
        self._planned = self._batches.plan(way, count)
        if self._planned != way:
            self.way = self._taken = self._planned
        # A loop's first batch finds out which outputs must be copied, and meets memory that is unmapped.
        if self._planned.timed_as == "loop" and count > 1:
            self._batches.run()

    def _run(self, cold: bool = True) -> TimedBatch:
        batch, blocked = self._batches.run(cold)
        # It waits for the card, or launches too much to queue.
        if blocked and self._planned.timed_as == "queued":
            self._plan(self._planned._replace(timed_as="loop"), batch.count)
            self._taken = self._planned
            return self._run(cold)
        return batch

    def _series(self, first: TimedBatch) -> list[TimedBatch]:
        """Batches that are too short for the clock are dropped, and longer ones begun."""
        batches, started = [first], time.perf_counter()
        while True:
            count, call_us = batches[0].count, self._call_us(batches)
            wanted_us = _LOOP_BATCH_US if self._planned.timed_as == "loop" else _BATCH_US
            if count < self._batches.most_calls and count * call_us < _LONG_ENOUGH * wanted_us:
                self._plan(self._planned, min(_power_of_two(wanted_us / call_us), self._batches.most_calls))
                batches = []
            else:
                times = [sum(batch.spans_us.values()) / count for batch in batches if not batch.disturbed]
                spent = (time.perf_counter() - started) / self._settings.timing_budget_s
                if is_known(times, len(batches), call_us, spent, self._goal):
                    return batches
            way, batch = self._planned, self._run()
            batches = [*batches, batch] if way == self._planned else [batch]

    def _least_us(self, lone: list[TimedBatch], batches: list[TimedBatch]) -> dict[Pass, float]:
        """A floor for a submission whose batches beat its lone calls, as by making many calls at once."""
        while self._goal.checks and batches[0].count > 1:
            alone = {
                name: min(each.rough_us[name] for each in lone) - self._turn_us for name in lone[0].rough_us
            }
            least = {name: time_us - self._lone_cost_us(time_us) for name, time_us in alone.items()}
            if all(least[name] <= self._call_us(batches, name) for name in least):
                break
            if len(lone) == _MOST_LONE_CALLS:
                return least
            if len(lone) == 1:
                self._plan(self._planned, 1)
            lone.append(self._run(cold=False))
        return {}

    def _lone_cost_us(self, time_us: float) -> float:
        """How much of a lone call's time an honest batch can save. A forger can gain as much."""
        if not self._device.kind.is_gpu:
            return _COLD_PROCESS_US
        host_us = min(0.75 * time_us, _COLD_HOST_US) if self._planned.timed_as == "loop" else 0.0
        # It finds the cache full of the judge's dirty lines, and those that it evicts are written back.
        bytes_per_us = 1000 * float(self._state.info.specs.get("peak_bandwidth_gb_s", _MODEST_GB_S))
        return _IDLE_CARD_US + self._batches.cached_bytes / bytes_per_us + host_us

    def _call_us(self, batches: Sequence[TimedBatch], only: Pass | None = None) -> float:
        """Good enough to steer by, while the judge's own steps may be still unmeasured."""
        times = (
            sum(time_us - self._turn_us for name, time_us in batch.rough_us.items() if only in (None, name))
            / batch.count
            for batch in _undisturbed(batches)
        )
        return max(statistics.median(times), _FINEST_US)


def is_known(times_us: Sequence[float], made: int, call_us: float, spent: float, goal: Goal) -> bool:
    """Whether timing may stop. `times_us` are the undisturbed batches', and `spent` a share of the budget."""
    # A short batch that waited for a core says nothing of the kernel, so a few more of those are tried.
    enough = len(times_us) >= FEWEST or made >= (FEWEST if call_us > _LONG_CALL_US else _TRIES)
    if made >= _MOST or (enough and (spent > 1 or call_us > _SLOW_CALL_US)):
        return True
    return len(times_us) >= goal.fewest and _half_interval(times_us) <= max(goal.margin * call_us, _FINEST_US)


def _power_of_two(at_least: float) -> int:
    return 1 << max(math.ceil(math.log2(at_least)), 0)


def _half_interval(times: Sequence[float]) -> float:
    """Of the median, by ranks, which assumes nothing about the distribution."""
    ordered, count = sorted(times), len(times)
    outside = max(math.floor((count - 1) / 2 - 0.98 * math.sqrt(count)), 0)
    return (ordered[count - 1 - outside] - ordered[outside]) / 2


def _undisturbed(batches: Sequence[TimedBatch]) -> list[TimedBatch]:
    """Or the quickest, if those are too few: other programs only ever add time."""
    quiet = [batch for batch in batches if not batch.disturbed]
    return (
        quiet
        if len(quiet) >= FEWEST
        else sorted(batches, key=lambda each: sum(each.spans_us.values()))[:FEWEST]
    )


def _falls_quiet(device: Device) -> bool:
    deadline, quiet = time.monotonic() + _PATIENCE_S, 0
    while quiet < _QUIET_LOOKS and time.monotonic() < deadline:
        time.sleep(_LOOK_EVERY_S)
        quiet = 0 if device.is_busy() else quiet + 1
    return quiet == _QUIET_LOOKS


def turn_us(state: JudgeState, settings: EvalSettings) -> float:
    """How long the card takes to turn to a runner and back. It is measured before any submission starts."""
    if not state.device.kind.is_gpu:
        return 0.0
    if "turn" not in state.measured.own:
        batches = _undisturbed(_idle(state, settings, _LEAST_WRITE))
        # Not the least: one turn that is quick by chance would be added to every later lone call.
        turn = statistics.median(batch.rough_us["forward"] for batch in batches)
        state.measured.put("turn", turn, lasting=False)
    return float(state.measured.own["turn"])


def settle(state: JudgeState, readings: Readings, settings: EvalSettings, recent: bool) -> Timing:
    """Takes the judge's own steps off. No submission may be alive, since it could make them seem longer."""
    timing = Timing(readings.timed_as, readings.batches[0].count, shared=readings.shared, busy=readings.busy)

    def per_call(batches: Sequence[TimedBatch]) -> dict[Pass, list[float]]:
        own, disturbed = _own_steps_us(state, settings, batches[0].writes, recent)
        # Only another program, then or now, can make a whole batch seem shorter than the judge's own steps.
        impossible = any(batch.spans_us[name] <= own[name] for batch in batches for name in own)
        timing.busy |= disturbed or (impossible and readings.shared is True)
        return {
            name: [max((batch.spans_us[name] - own[name]) / batch.count, _FINEST_US) for batch in batches]
            for name in own
        }

    def timed(passes: dict[Pass, list[float]]) -> list[float]:
        return list(
            map(sum, zip(*(times for name, times in passes.items() if name in settings.passes), strict=True))
        )

    for name, times in per_call(readings.batches).items():
        timing.passes_us[name] = [max(time_us, readings.least_us.get(name, 0.0)) for time_us in times]
    timing.times_us = timed(timing.passes_us)
    in_a_loop = timed(per_call(readings.in_a_loop)) if readings.in_a_loop else timing.times_us
    timing.e2e_us = max(statistics.median(in_a_loop), timing.median_us)
    return timing


def _own_steps_us(
    state: JudgeState, settings: EvalSettings, writes: Writes, recent: bool
) -> tuple[dict[Pass, float], bool]:
    """Also says whether other programs kept the card too busy to tell."""
    if not state.device.kind.is_gpu:
        return {name: 0.0 for name, _ in writes}, False
    key = ("own steps", writes)
    if known := state.measured.recent(key) if recent else state.measured.own.get(key):
        return known, False
    batches = _idle(state, settings, writes)
    own = {
        name: statistics.median(batch.spans_us[name] for batch in _undisturbed(batches)) for name, _ in writes
    }
    busy = (
        statistics.fmean(batch.disturbed for batch in batches) > _MOST_DISTURBED
        and state.is_shared() is not False
    )
    if not busy:
        state.measured.put(key, own, lasting=False)
    return own, busy


def marking_slow_ones(batches: Sequence[TimedBatch]) -> list[TimedBatch]:
    """Of batches that all do the same fixed work. This shows a program that comes and goes within one."""
    spans = [sum(batch.spans_us.values()) for batch in batches]
    return [
        dataclasses.replace(batch, disturbed=batch.disturbed or span > _HELD_UP * min(spans))
        for batch, span in zip(batches, spans, strict=True)
    ]


def _idle(state: JudgeState, settings: EvalSettings, writes: Writes) -> list[TimedBatch]:
    try:
        clock = state.reference_runner.idle_clock(settings)
        state.watch_neighbours()  # which waits for our own processes to leave the card alone
        batches = idle_batches(clock, writes, state.device.torch_device, max(settings.timeout_s, 60))
    except RunnerFailed as error:
        state.reference_runner.drop()
        raise HarnessError(f"the reference's runner failed with no model in it: {error}") from error
    return marking_slow_ones(batches)


def speedup_interval(reference: Sequence[float], kernel: Sequence[float]) -> tuple[float, float]:
    """A 95% bootstrap interval for the ratio of the medians."""
    generator = np.random.default_rng(0)
    above, below = (np.median(generator.choice(t, (_RESAMPLES, len(t))), axis=1) for t in (reference, kernel))
    low, high = np.quantile(above / below, (0.025, 0.975))
    return float(low), float(high)
