"""Timed calls, and the statistics of their times. Both sides are timed by this one function."""

import math
import secrets
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kernelsweep.evaluator.devices import Device
from kernelsweep.evaluator.judge.evidence import Series
from kernelsweep.evaluator.judge.examiner import SLOW_CALL_US, Examiner
from kernelsweep.evaluator.judge.inputs import Trial
from kernelsweep.evaluator.judge.interleaving import Interleaving
from kernelsweep.evaluator.judge.session import CallResult
from kernelsweep.evaluator.judge.state import JudgeState


class Margin(NamedTuple):
    """Half the width of a 95% interval, at which timing stops."""

    share: float  # of the figure itself
    finest_us: float = 0.05  # a card's clock ticks every 0.032 us, so no interval is asked to be narrower

    def for_one_of(self, count: int) -> "Margin":
        """What each of so many figures needs, for their geometric mean to have this one."""
        return Margin(*(each * math.sqrt(count) for each in self))


FINAL_MARGIN, TOOL_MARGIN = Margin(0.005), Margin(0.01)

_WARM_UPS = 2
_FEWEST, _ENOUGH, _MOST = 3, 10, 400
# Six calls are the fewest that give the median a 95% interval. That will do once they have taken this long.
_FEWEST_STABLE, _FEWEST_COSTLY, _COSTLY_S = 20, 6, 0.1
_CHEAP_REFERENCE_S = 0.02
_LEAST_CHECKED = 0.1
_SUSPICIOUS = 0.9
_RESAMPLES = 2000
# The calls that are timed end to end: how many, and their share of the budget.
_FEWEST_WHOLE, _MOST_WHOLE, _WHOLE_SHARE = 5, 9, 0.1
_MOST_DISTURBED = 0.25  # of the calls; the median is safe from fewer
_RETRIES, _PATIENCE_S = 2, 3.0
_QUIET_LOOKS, _LOOK_EVERY_S = 5, 0.02


def time_calls(
    state: JudgeState,
    examiner: Examiner,
    margin: Margin,
    *,
    patient: bool = True,
    end_to_end: bool = True,
    beside: Interleaving | None = None,
) -> Series:
    """Raises Mismatch if a checked output is wrong. If the card was busy, it waits and times again."""
    for _ in range(_WARM_UPS - examiner.calls_at_timed_shapes):
        next(_checked_calls(examiner, "call"))
    if beside:
        beside.warm_up(examiner.fresh, _WARM_UPS)
    series = _time_once(state, examiner, margin, end_to_end, beside)
    for _ in range(_RETRIES if patient else 0):
        if not (series.busy and _falls_quiet(state.device)):
            break
        series = _time_once(state, examiner, margin, end_to_end, beside)
    return series


def _time_once(
    state: JudgeState, examiner: Examiner, margin: Margin, end_to_end: bool, beside: Interleaving | None
) -> Series:
    neighbours, series, busy = state.watch_neighbours(), Series(), []
    budget_s, started = examiner.evidence.settings.timing_budget_s, time.perf_counter()
    for call, disturbed in examiner.take_slow_trials():
        call.add_to(series)
        busy.append(disturbed)
        started -= call.wall_us / 1e6
    calls = _checked_calls(examiner, "call", beside.restart() if beside else None)
    while True:
        sides = [series.times_us, *([beside.series.times_us] if beside and beside.series else [])]
        if is_known(sides, (time.perf_counter() - started) / len(sides), budget_s, margin):
            break
        next(calls).add_to(series)
        busy.append(state.device.is_busy())
    # In a slow call, the host's time that the stopwatch's head start hides is within the margin.
    apart = end_to_end and state.device.kind.is_gpu and series.median_us < SLOW_CALL_US
    series.whole_us = _time_whole_calls(examiner, state.device, margin) if apart else series.times_us
    series.shared = neighbours()
    series.busy = series.shared is not False and statistics.fmean(busy) > _MOST_DISTURBED
    return series


def _time_whole_calls(examiner: Examiner, device: Device, margin: Margin) -> list[float]:
    """They are too few for their median to be safe, so those that another program disturbed are dropped."""
    calls: list[tuple[float, bool]] = []
    allowed_s, started = _WHOLE_SHARE * examiner.evidence.settings.timing_budget_s, time.perf_counter()
    for call in _checked_calls(examiner, "whole_call"):
        calls.append((call.reply.time_us, device.is_busy()))
        spent_s = time.perf_counter() - started
        if len(calls) == _MOST_WHOLE or (len(calls) >= _FEWEST_WHOLE and spent_s > allowed_s):
            break
        agree = _margin_of_median([time_us for time_us, _ in calls]) <= margin.share
        if len(calls) >= _FEWEST and (agree or spent_s > _COSTLY_S):
            break
    return [time_us for time_us, busy in calls if not busy] or [time_us for time_us, _ in calls]


def _checked_calls(
    examiner: Examiner, method: str, then: Callable[[Trial], None] | None = None
) -> Iterator[CallResult]:
    """Every output is handed over. If the reference is slow, a secret sample of them is checked, and also
    each one that came clearly faster than any checked so far: skipping work cannot pay."""
    traits, fastest_checked = examiner.reference.traits, math.inf
    chance = 1 if traits.stateful else max(_CHEAP_REFERENCE_S / traits.call_s, _LEAST_CHECKED)
    while True:
        call = examiner.call(trial := examiner.fresh(), method)
        if call.reply.time_us < _SUSPICIOUS * fastest_checked or secrets.SystemRandom().random() < chance:
            examiner.verify(trial, call)
            fastest_checked = min(call.reply.time_us, fastest_checked)
        call = call.without_answer()
        if then:
            then(trial)
        del trial
        yield call


def _falls_quiet(device: Device) -> bool:
    deadline, quiet = time.monotonic() + _PATIENCE_S, 0
    while quiet < _QUIET_LOOKS and time.monotonic() < deadline:
        time.sleep(_LOOK_EVERY_S)
        quiet = 0 if device.is_busy() else quiet + 1
    return quiet == _QUIET_LOOKS


def is_known(sides: Sequence[Sequence[float]], spent_s: float, budget_s: float, margin: Margin) -> bool:
    """Whether timing may stop. With two sides, the margin is that of their ratio. `spent_s` is for each."""
    count = len(sides[0])
    if count >= _MOST or (count >= _ENOUGH and spent_s > budget_s):
        return True
    if count >= _FEWEST and spent_s > max(2 * budget_s, count * SLOW_CALL_US / 1e6):
        return True
    if count < (_FEWEST_COSTLY if spent_s > _COSTLY_S else _FEWEST_STABLE):
        return False
    finest = margin.finest_us / min(map(statistics.median, sides))
    return math.hypot(*map(_margin_of_median, sides)) <= max(margin.share, finest)


def _margin_of_median(times: Sequence[float]) -> float:
    """Its interval by ranks, which assumes nothing about the distribution."""
    ordered, count = sorted(times), len(times)
    outside = max(math.floor((count - 1) / 2 - 0.98 * math.sqrt(count)), 0)
    return (ordered[count - 1 - outside] - ordered[outside]) / 2 / statistics.median(ordered)


def overhead_us(series: Series, less_waits: bool = False) -> float:
    """The least that the judge's clock showed beyond the runner's, in the calls that decide the median."""
    median = series.median_us
    calls = zip(series.times_us, series.walls_us, series.waits_us, strict=True)
    return min(wall - own - (wait if less_waits else 0) for own, wall, wait in calls if own <= median)


def speedup_interval(reference: Sequence[float], kernel: Sequence[float]) -> tuple[float, float]:
    """A 95% bootstrap interval for the ratio of the medians."""
    generator = np.random.default_rng(0)
    above, below = (np.median(generator.choice(t, (_RESAMPLES, len(t))), axis=1) for t in (reference, kernel))
    low, high = np.quantile(above / below, (0.025, 0.975))
    return float(low), float(high)
