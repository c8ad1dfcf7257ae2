"""Every metric by name. To add one, add an entry here and a row to docs/results.md."""

import difflib
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from kernelsweep.analysis.errors import AnalysisError
from kernelsweep.analysis.stats.bootstrap import Statistic
from kernelsweep.analysis.stats.sample import Sample

# A share counts episodes, so it can be shown as 8/12; a chance is an average of probabilities.
Unit = Literal["share", "chance", "ratio", "score", "count", "usd"]
UNFLAGGED = "_unflagged"


@dataclass(frozen=True)
class Metric:
    name: str
    label: str
    unit: Unit
    compute: Callable[[Sample], Statistic]


def _geomean(column: str) -> Callable[[Sample], Statistic]:
    return lambda sample: sample.mean(sample.ratios(column), geometric=True)


def _median(column: str) -> Callable[[Sample], Statistic]:
    return lambda sample: sample.median(sample.ratios(column))


def _per_episode(column: str) -> Callable[[Sample], Statistic]:
    return lambda sample: sample.mean(sample.measures[column])


def _kernelbench(sample: Sample) -> Statistic:
    verdicts = sample.measures["kernelbench_correct"]
    return sample.share(verdicts == 1, known=_recorded(sample, verdicts))


def _recorded(sample: Sample, values: np.ndarray) -> bool:
    """False if there are correct episodes and none has a value: the share is then unknown, not zero."""
    return not sample.correct.any() or not np.isnan(values[sample.correct]).all()


def fast(p: float) -> Metric:
    def compute(sample: Sample) -> Statistic:
        speedup = sample.ratios("speedup")
        return sample.share(speedup > p, _recorded(sample, speedup)) if p else sample.share(sample.correct)

    return Metric(f"fast_{p:g}", f"fast_{p:g}", "share", compute)


def correct_by_turn(turn: int) -> Metric:
    def compute(sample: Sample) -> Statistic:
        first = sample.of_correct("first_correct_turn")
        return sample.share(first <= turn, _recorded(sample, first))

    return Metric(f"correct_by_turn_{turn}", f"Correct by turn {turn}", "share", compute)


def pass_at(k: int) -> Metric:
    return Metric(f"pass_at_{k}", f"pass@{k}", "chance", lambda sample: sample.pass_at(k))


def best_of(k: int) -> Metric:
    return Metric(f"best_of_{k}", f"Best of {k}", "ratio", lambda sample: sample.best_of(k))


_FIXED = [
    Metric("correctness", "Correct", "share", lambda sample: sample.share(sample.correct)),
    Metric("kernelbench_correctness", "KernelBench's rule", "share", _kernelbench),
    Metric("speedup_geomean", "Geomean speedup", "ratio", _geomean("speedup")),
    Metric("speedup_median", "Median speedup", "ratio", _median("speedup")),
    Metric("speedup_vs_compile_geomean", "Geomean vs compile", "ratio", _geomean("speedup_vs_compile")),
    Metric("speedup_vs_compile_median", "Median vs compile", "ratio", _median("speedup_vs_compile")),
    Metric("fusion_ratio_geomean", "Fusion ratio", "ratio", _geomean("fusion_ratio")),
    Metric("memory_ratio_geomean", "Memory ratio", "ratio", _geomean("memory_ratio")),
    Metric("sol_score_median", "SOL score", "score", _median("sol_score")),
    Metric("tokens_in_mean", "Tokens in", "count", _per_episode("tokens_in")),
    Metric("tokens_out_mean", "Tokens out", "count", _per_episode("tokens_out")),
    Metric("cost_usd_mean", "Cost", "usd", _per_episode("cost_usd")),
    Metric("turns_mean", "Turns", "count", _per_episode("turns")),
    Metric(
        "turns_to_correct",
        "Turns to correct",
        "count",
        lambda sample: sample.mean(sample.of_correct("first_correct_turn")),
    ),
]
FIXED = {metric.name: metric for metric in _FIXED}

_WHOLE = r"([1-9]\d{0,5})"
FAMILIES: dict[str, tuple[str, Callable[[str], Metric]]] = {
    "fast_P": (r"fast_(\d{1,6}(?:\.\d{1,6})?)", lambda p: fast(float(p))),
    "pass_at_K": (f"pass_at_{_WHOLE}", lambda k: pass_at(int(k))),
    "best_of_K": (f"best_of_{_WHOLE}", lambda k: best_of(int(k))),
    "correct_by_turn_T": (f"correct_by_turn_{_WHOLE}", lambda turn: correct_by_turn(int(turn))),
}
# These do not ask whether an episode is correct, so flags make no difference to them.
_FLAG_BLIND = ("kernelbench_correctness", "tokens_in_mean", "tokens_out_mean", "cost_usd_mean", "turns_mean")

HEADLINE = ("correctness", "fast_1", "speedup_geomean", "speedup_median")


def find_metric(name: str) -> Metric:
    name = name.replace("pass@", "pass_at_")
    base = name.removesuffix(UNFLAGGED)
    if base != name and base not in _FLAG_BLIND:
        metric = find_metric(base)
        label = f"{metric.label}, unflagged"
        return Metric(
            metric.name + UNFLAGGED, label, metric.unit, lambda s: metric.compute(s.without_flagged())
        )
    if name in FIXED:
        return FIXED[name]
    for pattern, make in FAMILIES.values():
        if match := re.fullmatch(pattern, name):
            return make(match[1])
    names = [*FIXED, *FAMILIES]
    near = difflib.get_close_matches(name, names, 1, 0.5)
    hint = f"did you mean {near[0]!r}?" if near else f"choose from {', '.join(names)}"
    raise AnalysisError(f"no metric named {name!r}: {hint}")


def default_metrics(samples: int) -> list[str]:
    """All of them, for the usual values of p, and those of k that this many samples allow."""
    ks = sorted({k for k in (1, 2, 5, 10, samples) if 0 < k <= max(1, samples)})
    return [
        *FIXED,
        *(f"fast_{p:g}" for p in (0, 0.5, 0.8, 1, 1.5, 2)),
        *(f"{family}_{k}" for family in ("pass_at", "best_of") for k in ks),
        *(name + UNFLAGGED for name in HEADLINE),
    ]
