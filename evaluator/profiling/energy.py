"""Energy for one call, from the card's own counter."""

import threading
import time
from collections.abc import Callable

import pynvml

from kernelsweep.evaluator.devices.gpu import nvml_card

# The counter advances only about ten times a second, so one call cannot be read from it.
WINDOW_S = 0.7
_FEWEST_TICKS = 4
_POLL_S = 0.002


def energy_per_call_j(repeat: Callable[[float], tuple[int, float]]) -> float | None:
    """`repeat(seconds)` makes calls back to back for that long, and returns their count and the time taken.

    It is the whole card's energy, idle power included. None where the card has no counter.
    """
    try:
        card = nvml_card()
        pynvml.nvmlDeviceGetTotalEnergyConsumption(card)
    except pynvml.NVMLError:
        return None
    ticks: list[tuple[float, int]] = []
    done = threading.Event()
    watcher = threading.Thread(target=_watch, args=(card, ticks, done), daemon=True)
    watcher.start()
    try:
        calls, seconds = repeat(WINDOW_S)
    finally:
        ended = time.monotonic()
        done.set()
        watcher.join()
    watts = mean_power_w([tick for tick in ticks if ended - seconds <= tick[0] <= ended])
    return watts * seconds / calls if watts and calls > 0 else None


def mean_power_w(ticks: list[tuple[float, int]]) -> float | None:
    """From the moments, in seconds, at which the counter took each new value, in millijoules."""
    if len(ticks) < _FEWEST_TICKS:
        return None
    (start_s, start_mj), (end_s, end_mj) = ticks[0], ticks[-1]
    return (end_mj - start_mj) / 1000 / (end_s - start_s) if end_mj > start_mj else None


def _watch(card: object, ticks: list[tuple[float, int]], done: threading.Event) -> None:
    try:
        last = pynvml.nvmlDeviceGetTotalEnergyConsumption(card)
        while not done.wait(_POLL_S):
            if (now := pynvml.nvmlDeviceGetTotalEnergyConsumption(card)) != last:
                ticks.append((time.monotonic(), now))
                last = now
    except pynvml.NVMLError:
        ticks.clear()
