"""Percentile intervals from resampling problems.

Samples of one problem are alike, so a problem is drawn with all its episodes. A resample is kept as how
often it drew each problem; its sums are then one matrix product, however many episodes there are.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

RESAMPLES = 1000
SEED = 0
_TAILS = (0.025, 0.975)
_CHUNK = 2_000_000  # numbers held at once
_MEDIAN_BLOCKS = 24


@dataclass(frozen=True)
class Estimate:
    value: float | None
    low: float | None
    high: float | None
    n: int  # the denominator


@dataclass(frozen=True)
class Mean:
    """sum(totals) / sum(weights), with one entry of each for each problem."""

    totals: np.ndarray
    weights: np.ndarray
    n: int
    geometric: bool = False  # the totals are of logarithms
    counted: np.ndarray | None = None  # for each episode, whether it is one that the figure stands for

    @property
    def problems(self) -> int:
        return int(np.count_nonzero(self.weights))

    def value(self) -> float:
        mean = self.totals.sum() / self.weights.sum()
        return math.exp(mean) if self.geometric else float(mean)

    def columns(self) -> np.ndarray:
        return np.column_stack([self.totals, self.weights])

    def resampled(self, sums: np.ndarray, draws: np.ndarray) -> np.ndarray:
        totals, weights = sums[sums[:, 1] > 0].T
        return np.exp(totals / weights) if self.geometric else totals / weights


class Median:
    def __init__(self, values: np.ndarray, problem: np.ndarray, problem_count: int) -> None:
        """Of the values that are not NaN."""
        self.counted = ~np.isnan(values)
        values, problem = values[self.counted], problem[self.counted]
        order = np.argsort(values, kind="stable")
        self._values, self._problem, self._problem_count = values[order], problem[order], problem_count
        self.n = len(values)
        self.problems = len(np.unique(problem))
        self._block = max(1, math.ceil(self.n / _MEDIAN_BLOCKS))

    def value(self) -> float:
        return float(self._values[(self.n - 1) // 2] + self._values[self.n // 2]) / 2

    def columns(self) -> np.ndarray:
        """How many of each problem's values lie in each block of the sorted values."""
        cells = self._problem * _MEDIAN_BLOCKS + np.arange(self.n) // self._block
        return np.bincount(cells, minlength=self._problem_count * _MEDIAN_BLOCKS).reshape(-1, _MEDIAN_BLOCKS)

    def resampled(self, sums: np.ndarray, draws: np.ndarray) -> np.ndarray:
        kept = np.flatnonzero(sums.any(axis=1))
        ends = np.cumsum(np.rint(sums[kept]).astype(np.int64), axis=1)
        size = ends[:, -1]
        medians, even = self._at_rank(size // 2, ends, draws, kept), size % 2 == 0
        medians[even] = (
            medians[even] + self._at_rank(size[even] // 2 - 1, ends[even], draws, kept[even])
        ) / 2
        return medians

    def _at_rank(self, rank: np.ndarray, ends: np.ndarray, draws: np.ndarray, kept: np.ndarray) -> np.ndarray:
        """Finds each resample's block from the sums, and counts one value at a time only inside it."""
        blocks = (ends <= rank[:, None]).sum(axis=1)
        found = np.empty(len(rank))
        for block in np.unique(blocks):
            rows = np.flatnonzero(blocks == block)
            inside = slice(block * self._block, (block + 1) * self._block)
            counted = np.cumsum(draws[kept[rows]].take(self._problem[inside], axis=1), axis=1, dtype=np.int32)
            left = rank[rows] - (ends[rows, block - 1] if block else 0)
            found[rows] = self._values[inside][(counted <= left[:, None]).sum(axis=1)]
        return found


Statistic = Mean | Median


def estimate(statistics: Sequence[Statistic]) -> list[Estimate]:
    """All of one group, over the same resamples. One problem has no spread, and so gets no interval."""
    varied = [each for each in statistics if each.problems > 1]
    intervals = dict(zip(map(id, varied), _intervals(varied), strict=True))
    estimates = []
    for each in statistics:
        low, high = intervals.get(id(each), (None, None))
        estimates.append(Estimate(each.value() if each.problems else None, low, high, each.n))
    return estimates


def _intervals(statistics: Sequence[Statistic]) -> list[tuple[float, float]]:
    if not statistics:
        return []
    columns = [each.columns() for each in statistics]
    matrix = np.hstack(columns, dtype=np.float64)
    draws = resamples(len(matrix))
    step = max(1, _CHUNK // len(matrix))
    sums = np.vstack(
        [draws[start : start + step].astype(np.float64) @ matrix for start in range(0, RESAMPLES, step)]
    )
    parts = np.split(sums, np.cumsum([each.shape[1] for each in columns])[:-1], axis=1)
    bounds = (_tails(each.resampled(part, draws)) for each, part in zip(statistics, parts, strict=True))
    return [(float(low), float(high)) for low, high in bounds]


def _tails(values: np.ndarray) -> np.ndarray:
    """np.quantile's figures, without its overhead."""
    return np.interp(np.multiply(_TAILS, len(values) - 1), np.arange(len(values)), np.sort(values))


@functools.lru_cache(maxsize=2)
def resamples(problems: int) -> np.ndarray:
    """How often each resample drew each problem. Seeded, so the same table always gives the same interval."""
    generator = np.random.default_rng(SEED)
    draws = np.empty((RESAMPLES, problems), np.uint8)
    for row in draws:
        row[:] = np.bincount(generator.integers(problems, size=problems), minlength=problems)
    return draws
