"""Pairs of models, runs or any other column's values, on the problems that both sides share."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from kernelsweep.analysis.errors import AnalysisError
from kernelsweep.analysis.stats.bootstrap import Mean, estimate
from kernelsweep.analysis.stats.metrics import GroupMetric
from kernelsweep.analysis.stats.sample import Sample
from kernelsweep.analysis.views.curves import PLACE, Curves, check_metrics
from kernelsweep.analysis.views.groups import Groups

PAIRED_METRICS = (
    *("correctness", "fast_1", "speedup_geomean"),
    *("correctness_unflagged", "fast_1_unflagged", "speedup_geomean_unflagged"),
)
RESULTS = {
    "metric": pa.string(),
    "problems": pa.int64(),
    **dict.fromkeys(("value_a", "value_b", "difference", "ratio", "low", "high"), pa.float64()),
    **dict.fromkeys(("a_higher", "b_higher", "only_a", "only_b"), pa.int64()),
}
MAX_PAIRS = 5000
_TIE = 1e-12

_Side = tuple[dict, Sample, list[Mean]]


def comparison(groups: Groups, column: str, metrics: Sequence[GroupMetric]) -> pa.Table:
    """`groups` is grouped by `column` too. Pairs agree in all other keys."""
    return _table(groups, column, _rows(groups, groups.samples, column, metrics), {})


def curve_comparison(curves: Curves, column: str, metrics: Sequence[GroupMetric]) -> pa.Table:
    """The same, at each budget."""
    check_metrics(metrics)
    rows = [
        row | {"resource": resource, "budget": budget}
        for resource, budget in curves.places()
        for row in _rows(curves.groups, curves.samples(resource, budget), column, metrics)
    ]
    return _table(curves.groups, column, rows, PLACE)


def _fixed_keys(groups: Groups, column: str) -> list[str]:
    # Runs are often compared across devices, so there the two sides need not share a device.
    free = (column, "device") if column in ("run", "device") else (column,)
    return [name for name in groups.by if name not in free]


def _rows(
    groups: Groups, samples: Sequence[Sample], column: str, metrics: Sequence[GroupMetric]
) -> list[dict]:
    fixed = _fixed_keys(groups, column)
    families: dict[tuple, list[_Side]] = defaultdict(list)
    for group, sample in zip(groups.members, samples, strict=True):
        side = (group.keys, sample, [_mean(metric, sample) for metric in metrics])
        families[tuple(group.keys[name] for name in fixed)].append(side)
    if (count := sum(math.comb(len(sides), 2) for sides in families.values())) > MAX_PAIRS:
        raise AnalysisError(
            f"that is {count:,} pairs, and the limit is {MAX_PAIRS:,}: choose some with a filter"
        )
    pairs = (pair for sides in families.values() for pair in itertools.combinations(sides, 2))
    return [row for a, b in pairs if a[0][column] != b[0][column] for row in _pair(a, b, column, metrics)]


def _table(groups: Groups, column: str, rows: list[dict], place: dict[str, pa.DataType]) -> pa.Table:
    fixed = _fixed_keys(groups, column)
    if not rows:
        raise AnalysisError(
            f"no two values of {column} share a scored problem and the same {', '.join(fixed) or 'filters'}; "
            "group by fewer columns, or pool devices, to widen the pairs"
        )
    keys = {name: groups.keys[name].type for name in dict.fromkeys([*fixed, "device", "scripted"])}
    sides = dict.fromkeys(("a", "b"), groups.keys[column].type)
    return pa.Table.from_pylist(rows, pa.schema(keys | place | sides | RESULTS))


def _mean(metric: GroupMetric, sample: Sample) -> Mean:
    statistic = metric.compute(sample)
    if not isinstance(statistic, Mean):
        raise AnalysisError(f"{metric.name} is a median, and cannot be paired by problem: use a mean")
    return statistic


def _pair(a: _Side, b: _Side, column: str, metrics: Sequence[GroupMetric]) -> Iterator[dict]:
    (keys_a, sample_a, means_a), (keys_b, sample_b, means_b) = a, b
    shared, in_a, in_b = np.intersect1d(sample_a.problems, sample_b.problems, return_indices=True)
    if not len(shared):
        return
    devices = dict.fromkeys(filter(None, (keys_a["device"], keys_b["device"])))
    keys = keys_a | {"a": keys_a[column], "b": keys_b[column], "device": " vs ".join(devices) or None}
    keys["scripted"] = keys_a["scripted"] or keys_b["scripted"]
    values = [(_by_problem(x)[in_a], _by_problem(y)[in_b]) for x, y in zip(means_a, means_b, strict=True)]
    gaps = [_gap(x - y, mean.geometric) for (x, y), mean in zip(values, means_a, strict=True)]
    for index, result in enumerate(estimate(gaps)):
        (x, y), gap = values[index], gaps[index]
        both = gap.weights > 0
        yield keys | {
            "metric": metrics[index].name,
            "problems": gap.n,
            "value_a": _average(x[both], gap.geometric),
            "value_b": _average(y[both], gap.geometric),
            "ratio" if gap.geometric else "difference": result.value,
            "low": result.low,
            "high": result.high,
            "a_higher": int((gap.totals > _TIE).sum()),
            "b_higher": int((gap.totals < -_TIE).sum()),
            "only_a": means_a[index].problems - gap.n,
            "only_b": means_b[index].problems - gap.n,
        }


def _by_problem(mean: Mean) -> np.ndarray:
    """Each problem weighs the same, however many samples a side has of it. NaN where it has no value."""
    return np.divide(mean.totals, mean.weights, out=np.full(len(mean.totals), np.nan), where=mean.weights > 0)


def _gap(differences: np.ndarray, geometric: bool) -> Mean:
    both = ~np.isnan(differences)
    return Mean(np.where(both, differences, 0.0), both.astype(float), int(both.sum()), geometric)


def _average(values: np.ndarray, geometric: bool) -> float | None:
    if not len(values):
        return None
    return math.exp(values.mean()) if geometric else float(values.mean())
