"""Timed calls, and the statistics of their times. Both sides are timed by this one function."""

import dataclasses
import math
import secrets
import statistics
import time
from collections.abc import Iterator, Sequence

import numpy as np

from kernelsweep.evaluator.devices import Device
from kernelsweep.evaluator.judge.compare import Outputs
from kernelsweep.evaluator.judge.evidence import Series
from kernelsweep.evaluator.judge.examiner import Examiner
from kernelsweep.evaluator.judge.session import CallResult
from kernelsweep.evaluator.judge.state import JudgeState

_WARM_UPS = 2
_FEWEST, _ENOUGH, _FEWEST_STABLE, _MOST = 3, 10, 20, 400
_STABLE = 0.005  # half the width of the median's 95% interval, over the median
_COSTLY = 0.2  # of the budget: calls that have taken this long may stop as soon as they are stable
_CHEAP_REFERENCE_S = 0.02
_LEAST_CHECKED = 0.1
_SUSPICIOUS = 0.9
_RESAMPLES = 2000
# The calls that are timed end to end: how many, their share of the budget, and when three will do.
_FEWEST_WHOLE, _MOST_WHOLE, _WHOLE_SHARE, _SLOW_CALL_US = 5, 9, 0.1, 20_000
_MOST_DISTURBED = 0.25  # of the calls; the median is safe from fewer
_RETRIES, _PATIENCE_S = 2, 3.0
_QUIET_LOOKS, _LOOK_EVERY_S = 5, 0.02


def time_calls(state: JudgeState, examiner: Examiner, patient: bool = True) -> Series:
    """Raises Mismatch if a checked output is wrong. If the card was busy, it waits and times again."""
    examiner.prepared.inputs.learn_timed_shapes()
    for _ in range(_WARM_UPS):
        next(_checked_calls(examiner, "call"))
    series = _time_once(state, examiner)
    for _ in range(_RETRIES if patient else 0):
        if not (series.busy and _falls_quiet(state.device)):
            break
        series = _time_once(state, examiner)
    return series


def _time_once(state: JudgeState, examiner: Examiner) -> Series:
    neighbours, series, busy = state.watch_neighbours(), Series(), []
    budget_s, started = examiner.evidence.settings.timing_budget_s, time.perf_counter()
    for call in _checked_calls(examiner, "call"):
        series.times_us.append(call.reply.time_us)
        series.walls_us.append(call.wall_us)
        series.waits_us.append(call.waited_us)
        if call.backward_us is not None:
            series.backward_us.append(call.backward_us)
        series.strided |= call.reply.strided
        busy.append(state.device.is_busy())
        if _done(series.times_us, (time.perf_counter() - started) / budget_s):
            break
    series.whole_us = (
        _time_whole_calls(examiner, state.device) if state.device.kind.is_gpu else series.times_us
    )
    series.shared = neighbours()
    series.busy = series.shared is not False and statistics.fmean(busy) > _MOST_DISTURBED
    return series


def _time_whole_calls(examiner: Examiner, device: Device) -> list[float]:
    """They are too few for their median to be safe, so those that another program disturbed are dropped."""
    calls: list[tuple[float, bool]] = []
    deadline = time.perf_counter() + _WHOLE_SHARE * examiner.evidence.settings.timing_budget_s
    for call in _checked_calls(examiner, "whole_call"):
        calls.append((call.reply.time_us, device.is_busy()))
        if len(calls) == _MOST_WHOLE or (len(calls) >= _FEWEST_WHOLE and time.perf_counter() > deadline):
            break
        if len(calls) >= _FEWEST and call.reply.time_us > _SLOW_CALL_US:
            break
    return [time_us for time_us, busy in calls if not busy] or [time_us for time_us, _ in calls]


def _checked_calls(examiner: Examiner, method: str) -> Iterator[CallResult]:
    """Every output is handed over. If the reference is slow, a secret sample of them is checked, and also
    each one that came clearly faster than any checked so far: skipping work cannot pay."""
    traits, fastest_checked = examiner.reference.traits, math.inf
    chance = 1 if traits.stateful else max(_CHEAP_REFERENCE_S / traits.call_s, _LEAST_CHECKED)
    while True:
        call = examiner.call(trial := examiner.fresh(), method)
        if call.reply.time_us < _SUSPICIOUS * fastest_checked or secrets.SystemRandom().random() < chance:
            examiner.verify(trial, call)
            fastest_checked = min(call.reply.time_us, fastest_checked)
        # Without its tensors, which must be freed before the next call's are made.
        call = dataclasses.replace(call, answer=Outputs({}, {}))
        del trial
        yield call


def _falls_quiet(device: Device) -> bool:
    deadline, quiet = time.monotonic() + _PATIENCE_S, 0
    while quiet < _QUIET_LOOKS and time.monotonic() < deadline:
        time.sleep(_LOOK_EVERY_S)
        quiet = 0 if device.is_busy() else quiet + 1
    return quiet == _QUIET_LOOKS


def _done(times: Sequence[float], budgets_spent: float) -> bool:
    count = len(times)
    if count >= _MOST or (count >= _ENOUGH and budgets_spent > 1) or (count >= _FEWEST and budgets_spent > 5):
        return True
    if count < (_ENOUGH if budgets_spent > _COSTLY else _FEWEST_STABLE):
        return False
    # The median's interval by ranks, which assumes nothing about the distribution.
    ordered, reach = sorted(times), math.ceil(0.98 * math.sqrt(count))
    return ordered[count // 2 + reach] - ordered[count // 2 - reach] <= 2 * _STABLE * statistics.median(
        ordered
    )


def overhead_us(series: Series, less_waits: bool = False) -> float:
    """The least that the judge's clock showed beyond the runner's, in the calls that decide the median."""
    median = statistics.median(series.times_us)
    calls = zip(series.times_us, series.walls_us, series.waits_us, strict=True)
    return min(wall - own - (wait if less_waits else 0) for own, wall, wait in calls if own <= median)


def speedup_interval(reference: Sequence[float], kernel: Sequence[float]) -> tuple[float, float]:
    """A 95% bootstrap interval for the ratio of the medians."""
    generator = np.random.default_rng(0)
    above, below = (np.median(generator.choice(t, (_RESAMPLES, len(t))), axis=1) for t in (reference, kernel))
    low, high = np.quantile(above / below, (0.025, 0.975))
    return float(low), float(high)
