"""Timed calls, and the statistics of their times. Both sides are timed by this one function."""

import math
import secrets
import statistics
import time
from collections.abc import Sequence

import numpy as np

from kernelsweep.evaluator.judge.evidence import Series
from kernelsweep.evaluator.judge.examiner import Examiner
from kernelsweep.evaluator.judge.state import JudgeState

_WARM_UPS = 2
_FEWEST, _ENOUGH, _FEWEST_STABLE, _MOST = 3, 10, 20, 400
_STABLE = 0.005  # half the width of the median's 95% interval, over the median
_COSTLY = 0.2  # of the budget: calls that have taken this long may stop as soon as they are stable
_CHEAP_REFERENCE_S = 0.02
_LEAST_CHECKED = 0.1
_SUSPICIOUS = 0.9
_RESAMPLES = 2000


def time_calls(state: JudgeState, examiner: Examiner) -> Series:
    """Raises Mismatch if a checked output is wrong."""
    examiner.prepared.inputs.learn_timed_shapes()
    for _ in range(_WARM_UPS):
        _timed_call(examiner, Series(), math.inf)
    neighbours, series = state.watch_neighbours(), Series()
    started, fastest_checked = time.perf_counter(), math.inf
    while not _done(
        series.times_us, (time.perf_counter() - started) / examiner.evidence.settings.timing_budget_s
    ):
        fastest_checked = _timed_call(examiner, series, fastest_checked)
    series.shared = neighbours()
    return series


def _timed_call(examiner: Examiner, series: Series, fastest_checked: float) -> float:
    """Every output is handed over. If the reference is slow, a secret sample of them is checked, and also
    each one that came clearly faster than any checked so far: skipping work cannot pay."""
    trial, traits = examiner.fresh(), examiner.reference.traits
    call = examiner.call(trial)
    time_us = call.reply.time_us
    series.times_us.append(time_us)
    series.walls_us.append(call.wall_us)
    series.waits_us.append(call.waited_us)
    series.strided |= call.reply.strided
    chance = 1 if traits.stateful else max(_CHEAP_REFERENCE_S / traits.call_s, _LEAST_CHECKED)
    if time_us < _SUSPICIOUS * fastest_checked or secrets.SystemRandom().random() < chance:
        examiner.verify(trial, call)
        return min(time_us, fastest_checked)
    return fastest_checked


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
